"""Paged attention for any number of new tokens per sequence: a piece of a prompt, or a token and its drafts.

All lengths are read on the device, and none is compiled in.
"""

import torch
import triton
import triton.language as tl

from hotlap.kernels.paged import Heads, Pages, Split, cache_pointers, entry_offsets, merge_splits, rotate
from hotlap.kernels.pdl import wait_for_inputs

STORED_TOKENS = 16  # by one program


@triton.jit
def _load_rotated(heads, rotation, live, GAIN, eps, d, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    turned = live & (d < 2 * PAIRS)
    partner = tl.where(d < PAIRS, d + PAIRS, d - PAIRS)
    rotation += tl.where(d < PAIRS, d, d - PAIRS)
    x = tl.load(heads + d, live & (d < SIZE), 0.0)
    other = tl.load(heads + partner, turned, 0.0)
    cos = tl.load(rotation, turned, 1.0)
    sin = tl.load(rotation + PAIRS, turned, 0.0)
    return rotate(x, other, cos, sin, GAIN, eps, d, partner, SIZE, PAIRS)


@triton.jit(do_not_specialize=["first_seq"])
def _store_varlen(
    QKV, ROTATION, GAIN, ADDRESSES, TABLES, TABLE_START, SEQ_LENS, QUERY_START, first_seq, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr, PAIRS: tl.constexpr,
    PAGE: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    sequence = first_seq + tl.program_id(0) // KV_HEADS
    head = tl.program_id(0) % KV_HEADS
    start = tl.load(QUERY_START + sequence)
    count = tl.load(QUERY_START + sequence + 1) - start
    past = tl.load(SEQ_LENS + sequence) - count
    table = TABLES + tl.load(TABLE_START + sequence)
    keys, values = cache_pointers(ADDRESSES, QKV)
    wait_for_inputs(PDL)
    if tl.program_id(1) * TOKENS < count:
        token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
        d = tl.arange(0, BLOCK_D)[None, :]
        row = (start + token).to(tl.int64)
        live = token < count
        at = entry_offsets(table, past + token, live, head, KV_HEADS, SIZE, PAGE) + d
        new = QKV + (row * (GROUP + 2) * KV_HEADS + GROUP * KV_HEADS + head) * SIZE
        value = tl.load(new + KV_HEADS * SIZE + d, live & (d < SIZE), 0.0)
        key = _load_rotated(new, ROTATION + row * 2 * PAIRS, live, GAIN, eps, d, SIZE, PAIRS)
        tl.store(keys + at, key, live & (d < SIZE))
        tl.store(values + at, value, live & (d < SIZE))


@triton.jit(do_not_specialize=["first_seq", "window"])
def _varlen_attention(
    QKV, ROTATION, GAIN, ADDRESSES, TABLES, TABLE_START, SEQ_LENS, QUERY_START, OUT, first_seq, window, scale, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr, PAIRS: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    sequence = first_seq + tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(2)
    start = tl.load(QUERY_START + sequence)
    count = tl.load(QUERY_START + sequence + 1) - start
    past = tl.load(SEQ_LENS + sequence) - count
    table = TABLES + tl.load(TABLE_START + sequence)
    keys, values = cache_pointers(ADDRESSES, QKV)
    wait_for_inputs(PDL)
    # The heads of a group share their keys, so they share a program. The last queries take longest, and start first.
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M
    if first < count * GROUP:
        packed = first + tl.arange(0, BLOCK_M)[:, None]
        d = tl.arange(0, BLOCK_D)[None, :]
        token = packed // GROUP
        head = kv_head * GROUP + packed % GROUP
        row = (start + token).to(tl.int64)
        live = token < count
        queries = QKV + (row * (GROUP + 2) * KV_HEADS + head) * SIZE
        query = _load_rotated(queries, ROTATION + row * 2 * PAIRS, live, GAIN, eps, d, SIZE, PAIRS)

        oldest = tl.maximum(past + first // GROUP + 1 - window, 0)
        newest = past + tl.minimum((first + BLOCK_M - 1) // GROUP + 1, count)
        share = tl.cdiv(newest - oldest, SPLITS)
        begin = oldest + split * share
        end = tl.minimum(begin + share, newest)
        latest = tl.minimum(past + token, end - 1)
        seen_from = newest - window  # Every query sees the keys between these two, which need no mask.
        seen_to = tl.minimum(past + first // GROUP + 1, end)

        # A query may see no key of a tile, so the running maximum starts finite. Scores are in base 2.
        m = tl.full((BLOCK_M,), -1e30, tl.float32)
        l = tl.zeros((BLOCK_M,), tl.float32)
        acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        for tile in range(begin, end, BLOCK_N):
            t = tile + tl.arange(0, BLOCK_N)
            at = entry_offsets(table, t, t < end, kv_head, KV_HEADS, SIZE, PAGE)[:, None] + d
            held = (t < end)[:, None] & (d < SIZE)
            key = tl.load(keys + at, held, 0.0)
            score = tl.dot(query, tl.trans(key), input_precision="ieee") * (scale * 1.44269504)
            if (tile < seen_from) | (tile + BLOCK_N > seen_to):
                score = tl.where((t[None, :] <= latest) & (t[None, :] > past + token - window), score, float("-inf"))
            new_m = tl.maximum(m, tl.max(score, 1))
            p = tl.exp2(score - new_m[:, None])
            alpha = tl.exp2(m - new_m)
            value = tl.load(values + at, held, 0.0)
            acc = tl.dot(p.to(value.dtype), value, acc * alpha[:, None], input_precision="ieee")
            l = l * alpha + tl.sum(p, 1)
            m = new_m

        place = row * GROUP * KV_HEADS + head
        if SPLITS == 1:
            tl.store(OUT + place * SIZE + d, acc / tl.maximum(l, 1e-30)[:, None], live & (d < SIZE))
        else:
            mine = OUT + (place * SPLITS + split) * (SIZE + 16)
            tl.store(mine + d, acc, live & (d < SIZE))
            tl.store(mine + SIZE, m[:, None] * 0.69314718, live)
            tl.store(mine + SIZE + 1, l[:, None], live)


@triton.jit
def _merge_varlen(
    PARTIAL, QUERY_START, OUT, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr, SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(0)
    count = tl.load(QUERY_START + 1)
    wait_for_inputs(PDL)
    if place < count * HEADS:
        merge_splits(PARTIAL + place * SPLITS * (SIZE + 16), OUT + place * SIZE, 1, 1, SIZE, BLOCK_D, SPLITS)


def varlen_attention(
    qkv: torch.Tensor,
    rotation: torch.Tensor,
    pages: Pages,
    heads: Heads,
    out: torch.Tensor,
    split: Split,
    *,
    query_start: torch.Tensor,
    sequences: range,
    max_query_len: int,
    pdl: bool,
) -> None:
    """As `decode_attention`, for `sequences`, of which the i-th has the tokens from `query_start[i]` to the next's.

    The rows of `out` that belong to none of them are left as they are. Only a lone sequence can be split.
    """
    assert qkv.shape[1] == (heads.num_heads + 2 * heads.kv_heads) * heads.head_dim
    assert qkv.is_contiguous() and rotation.is_contiguous() and out.is_contiguous()
    assert split.num_splits == 1 or sequences == range(1)
    units = len(sequences) * heads.kv_heads
    where = pages.addresses, pages.block_tables, pages.table_start, pages.seq_lens, query_start
    constants = heads.constants(pages, rotation)
    launch = {"PDL": pdl, "launch_pdl": pdl}
    query_gain, key_gain = heads.gains
    window, scale, eps = heads.scalars

    _store_varlen[units, triton.cdiv(max_query_len, STORED_TOKENS)](
        qkv, rotation, key_gain, *where, sequences.start, eps, **constants, TOKENS=STORED_TOKENS, **launch
    )
    places = len(out) * heads.num_heads
    partial = out if split.num_splits == 1 else rotation.new_empty(places, split.num_splits, heads.head_dim + 16)
    _varlen_attention[units, triton.cdiv(max_query_len * heads.group, split.block_m), split.num_splits](
        qkv, rotation, query_gain, *where, partial, sequences.start, window, scale, eps, **constants,
        BLOCK_M=split.block_m, BLOCK_N=split.block_n, SPLITS=split.num_splits,
        num_warps=split.num_warps, num_stages=split.num_stages, **launch,
    )  # fmt: skip
    if split.num_splits > 1:
        _merge_varlen[(places,)](
            partial, query_start, out, heads.num_heads, heads.head_dim, constants["BLOCK_D"], split.num_splits, **launch
        )

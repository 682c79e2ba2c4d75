"""Paged attention for any number of new tokens per sequence: a piece of a prompt, or a token and its drafts.

All lengths are read on the device, and none is compiled in.
"""

import torch
import triton
import triton.language as tl

from hotlap.kernels.activation import soft_cap
from hotlap.kernels.paged import (
    Heads,
    Layout,
    Pages,
    Split,
    cache_pointers,
    entry_offsets,
    gated,
    head_gains,
    inverse_rms,
    merge_splits,
    pairing,
    query_growth,
    rotate,
)
from hotlap.kernels.pdl import wait_for_inputs

STORED_TOKENS = 16  # by one program


@triton.jit
def _load_rotated(
    heads, rotation, live, GAIN, eps, d, SIZE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    OFFSET: tl.constexpr,
):  # fmt: skip
    turned = live & (d < 2 * PAIRS)
    partner, pair, is_first = pairing(d, PAIRS, INTERLEAVED)
    x = tl.load(heads + d, live & (d < SIZE), 0.0)
    other = tl.load(heads + partner, turned, 0.0)
    cos = tl.load(rotation + pair, turned, 1.0)
    sin = tl.load(rotation + pair + PAIRS, turned, 0.0)
    return rotate(x, other, cos, sin, head_gains(GAIN, d, partner, SIZE, PAIRS, OFFSET), eps, is_first, SIZE)


@triton.jit(do_not_specialize=["first_seq"])
def _store_varlen(
    QKV, ROTATION, GAIN, ADDRESSES, TABLES, TABLE_START, SEQ_LENS, QUERY_START, first_seq, eps,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr,
    STRIDE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, OFFSET: tl.constexpr,
    KEY_AT: tl.constexpr, VALUE_AT: tl.constexpr, KV_STRIDE: tl.constexpr, NORMS_VALUES: tl.constexpr,
    TOKENS: tl.constexpr, PDL: tl.constexpr,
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
        new = QKV + row * WIDTH + head * KV_STRIDE
        rotation = ROTATION + row * 2 * PAIRS
        value = tl.load(new + VALUE_AT + d, live & (d < SIZE), 0.0)
        key = _load_rotated(new + KEY_AT, rotation, live, GAIN, eps, d, SIZE, PAIRS, INTERLEAVED, OFFSET)
        if NORMS_VALUES:
            value = (value * inverse_rms(value, eps, SIZE)).to(value.dtype)
        tl.store(keys + at, key, live & (d < SIZE))
        tl.store(values + at, value, live & (d < SIZE))


@triton.jit(do_not_specialize=["first_seq", "window"])
def _varlen_attention(
    QKV, GATES, ROTATION, GAIN, SINKS, ADDRESSES, TABLES, TABLE_START, SEQ_LENS, QUERY_START, OUT,
    first_seq, window, scale, eps,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr,
    STRIDE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, OFFSET: tl.constexpr,
    GROUP: tl.constexpr, SOFT_CAP: tl.constexpr, BETA: tl.constexpr, GROWTH_LENGTH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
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
        queries = QKV + row * WIDTH + head * STRIDE
        query = _load_rotated(queries, ROTATION + row * 2 * PAIRS, live, GAIN, eps, d, SIZE, PAIRS, INTERLEAVED, OFFSET)
        row_scale = scale * 1.44269504 * query_growth(past + token, BETA, GROWTH_LENGTH)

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
        if SINKS is not None:
            sinks = SINKS + kv_head * GROUP + (first + tl.arange(0, BLOCK_M)) % GROUP
            m = tl.maximum(m, tl.load(sinks).to(tl.float32) * 1.44269504)
            l += tl.where(split == 0, 1.0, 0.0)
        for tile in range(begin, end, BLOCK_N):
            t = tile + tl.arange(0, BLOCK_N)
            at = entry_offsets(table, t, t < end, kv_head, KV_HEADS, SIZE, PAGE)[:, None] + d
            held = (t < end)[:, None] & (d < SIZE)
            key = tl.load(keys + at, held, 0.0)
            score = tl.dot(query, tl.trans(key), input_precision="ieee") * row_scale
            if SOFT_CAP != 0.0:
                score = soft_cap(score, SOFT_CAP * 1.44269504)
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
            result = acc / tl.maximum(l, 1e-30)[:, None]
            result = gated(result, GATES, row * WIDTH + head * STRIDE + d, live & (d < SIZE))
            tl.store(OUT + place * SIZE + d, result, live & (d < SIZE))
        else:
            mine = OUT + (place * SPLITS + split) * (SIZE + 16)
            tl.store(mine + d, acc, live & (d < SIZE))
            tl.store(mine + SIZE, m[:, None] * 0.69314718, live)
            tl.store(mine + SIZE + 1, l[:, None], live)


@triton.jit
def _merge_varlen(
    PARTIAL, GATES, QUERY_START, OUT, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(0)
    count = tl.load(QUERY_START + 1)
    wait_for_inputs(PDL)
    if place < count * HEADS:
        partial = PARTIAL + place * SPLITS * (SIZE + 16)
        first_gate = place // HEADS * WIDTH + place % HEADS * 2 * SIZE
        merge_splits(partial, OUT + place * SIZE, GATES, first_gate, 1, SIZE, SPLITS, BLOCK_D)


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
    assert qkv.shape[1] == heads.width
    assert qkv.is_contiguous() and rotation.is_contiguous() and out.is_contiguous()
    assert split.num_splits == 1 or sequences == range(1)
    units = len(sequences) * heads.kv_heads
    where = pages.addresses, pages.block_tables, pages.table_start, pages.seq_lens, query_start
    constants = heads.constants(pages, rotation)
    block_d = triton.next_power_of_2(heads.head_dim)
    launch = {"PDL": pdl, "launch_pdl": pdl}
    query_gain, key_gain = heads.gains
    gates = heads.gates_in(qkv)
    window, scale, eps = heads.scalars

    if heads.layout is not Layout.QUERIES:
        _store_varlen[units, triton.cdiv(max_query_len, STORED_TOKENS)](
            qkv, rotation, key_gain, *where, sequences.start, eps,
            **constants, **heads.store_constants, TOKENS=STORED_TOKENS, num_warps=max(4, block_d // 64), **launch,
        )  # fmt: skip
    places = len(out) * heads.num_heads
    partial = out if split.num_splits == 1 else rotation.new_empty(places, split.num_splits, heads.head_dim + 16)
    _varlen_attention[units, triton.cdiv(max_query_len * heads.group, split.block_m), split.num_splits](
        qkv, gates, rotation, query_gain, heads.sinks, *where, partial, sequences.start, window, scale, eps,
        **constants, **heads.score_constants, BLOCK_M=split.block_m, BLOCK_N=split.block_n, SPLITS=split.num_splits,
        num_warps=split.num_warps, num_stages=split.num_stages, **launch,
    )  # fmt: skip
    if split.num_splits > 1:
        _merge_varlen[(places,)](
            partial, gates, query_start, out, heads.num_heads, heads.head_dim, block_d, heads.width, split.num_splits,
            **launch,
        )  # fmt: skip

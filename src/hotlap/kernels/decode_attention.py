"""Paged attention for one new token per sequence: rotary embedding, the cache write, and the softmax.

Each key-value head's entries are split among several programs. The last of them to finish merges their results,
which saves a kernel launch per layer.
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


@triton.jit
def _load_entries(keys, values, table, t, end, head, d, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr):
    at = entry_offsets(table, t, t < end, head, KV_HEADS, SIZE, PAGE)[:, None] + d
    live = (t < end)[:, None] & (d < SIZE)
    key = tl.load(keys + at, live, 0.0, eviction_policy="evict_first")
    return key, tl.load(values + at, live, 0.0, eviction_policy="evict_first")


@triton.jit
def _absorb(m, l, acc, query, key, value, live, scale, SOFT_CAP: tl.constexpr):
    """One step of an online softmax: the running maximum, the sum of the weights, and the weighted values."""
    score = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
    if SOFT_CAP != 0.0:
        score = soft_cap(score, SOFT_CAP)
    score = tl.where(live[None, :], score, float("-inf"))
    new_m = tl.maximum(m, tl.max(score, 1))
    p = tl.exp(score - new_m[:, None])
    alpha = tl.exp(m - new_m)
    acc = tl.dot(p.to(value.dtype), value, acc * alpha[:, None], input_precision="ieee")
    return new_m, l * alpha + tl.sum(p, 1), acc


@triton.jit(do_not_specialize=["window"])
def _decode_attention(
    QKV, GATES, ROTATION, Q_GAIN, K_GAIN, SINKS, ADDRESSES, TABLES, TABLE_START, SEQ_LENS, PARTIAL, ARRIVED, OUT,
    window, scale, eps,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr,
    STRIDE: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, OFFSET: tl.constexpr,
    STORES: tl.constexpr, KEY_AT: tl.constexpr, VALUE_AT: tl.constexpr, KV_STRIDE: tl.constexpr,
    NORMS_VALUES: tl.constexpr, GROUP: tl.constexpr, SOFT_CAP: tl.constexpr, BETA: tl.constexpr,
    GROWTH_LENGTH: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_N: tl.constexpr, MERGED: tl.constexpr,
    SPLITS: tl.constexpr, PREFETCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    unit = tl.program_id(0)
    split = tl.program_id(1)
    sequence = unit // KV_HEADS
    head = unit % KV_HEADS
    position = tl.load(SEQ_LENS + sequence) - 1
    table = TABLES + tl.load(TABLE_START + sequence)
    keys, values = cache_pointers(ADDRESSES, QKV)
    oldest = tl.maximum(position + 1 - window, 0)
    share = tl.cdiv(tl.maximum(position - oldest, 0), SPLITS)
    begin = oldest + split * share
    end = tl.minimum(begin + share, position)
    g = tl.arange(0, BLOCK_G)[:, None]
    column = tl.arange(0, BLOCK_D)[None, :]
    # Each query gets its own copy of the new key and of the rotation, so that they need not pass between threads.
    d = tl.broadcast_to(column, (BLOCK_G, BLOCK_D))
    partner, pair, is_first = pairing(d, PAIRS, INTERLEAVED)
    t = begin + tl.arange(0, BLOCK_N)
    stores = (split == 0) & (position >= 0)
    slot = entry_offsets(table, position, stores if STORES else position >= 0, head, KV_HEADS, SIZE, PAGE)
    if PREFETCH:
        first_keys, first_values = _load_entries(keys, values, table, t, end, head, column, KV_HEADS, SIZE, PAGE)
    query_gains = head_gains(Q_GAIN, d, partner, SIZE, PAIRS, OFFSET)
    key_gains = head_gains(K_GAIN, d, partner, SIZE, PAIRS, OFFSET)
    if SINKS is not None:
        member = tl.arange(0, BLOCK_G)
        sink = tl.load(SINKS + head * GROUP + member, member < GROUP, 0.0).to(tl.float32)
    wait_for_inputs(PDL)

    # All loads come before their first use, so that they share one trip to memory.
    first_query = sequence * WIDTH + head * GROUP * STRIDE
    queries = QKV + first_query + g * STRIDE
    turned = d < 2 * PAIRS
    rotation = ROTATION + sequence * 2 * PAIRS + pair
    query = tl.load(queries + d, (g < GROUP) & (d < SIZE), 0.0)
    query_partner = tl.load(queries + partner, (g < GROUP) & turned, 0.0)
    if STORES:
        new = QKV + sequence * WIDTH + head * KV_STRIDE
        new_key = tl.load(new + KEY_AT + d, d < SIZE, 0.0)
        key_partner = tl.load(new + KEY_AT + partner, turned, 0.0)
        new_value = tl.load(new + VALUE_AT + d, d < SIZE, 0.0)
    else:
        new_key = tl.load(keys + slot + d, d < tl.where(position >= 0, SIZE, 0), 0.0)
        new_value = tl.load(values + slot + d, d < tl.where(position >= 0, SIZE, 0), 0.0)
    cos = tl.load(rotation, turned, 1.0)
    sin = tl.load(rotation + PAIRS, turned, 0.0)
    query = rotate(query, query_partner, cos, sin, query_gains, eps, is_first, SIZE)
    if STORES:
        new_key = rotate(new_key, key_partner, cos, sin, key_gains, eps, is_first, SIZE)
        if NORMS_VALUES:
            new_value = (new_value * inverse_rms(new_value, eps, SIZE)).to(new_value.dtype)
        tl.store(keys + slot + d, new_key, stores & (g == 0) & (d < SIZE))
        tl.store(values + slot + d, new_value, stores & (g == 0) & (d < SIZE))

    # Every split starts from the new token's score, which keeps its maximum finite; only the first counts its weight.
    scale *= query_growth(position, BETA, GROWTH_LENGTH)
    m = tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1) * scale
    if SOFT_CAP != 0.0:
        m = soft_cap(m, SOFT_CAP)
    l = tl.zeros((BLOCK_G,), tl.float32) + tl.where(split == 0, 1.0, 0.0)
    acc = l[:, None] * new_value.to(tl.float32)
    if SINKS is not None:
        with_sink = tl.maximum(m, sink)
        acc *= tl.exp(m - with_sink)[:, None]
        l *= tl.exp(m - with_sink) + tl.exp(sink - with_sink)
        m = with_sink
    if PREFETCH:
        m, l, acc = _absorb(m, l, acc, query, first_keys, first_values, t < end, scale, SOFT_CAP)
    if end - begin > BLOCK_N * PREFETCH:  # Even a loop of no turns would take the time to fill its pipeline.
        for start in range(BLOCK_N * PREFETCH, end - begin, BLOCK_N):
            key, value = _load_entries(keys, values, table, start + t, end, head, column, KV_HEADS, SIZE, PAGE)
            m, l, acc = _absorb(m, l, acc, query, key, value, start + t < end, scale, SOFT_CAP)

    out = OUT + unit * GROUP * SIZE
    if SPLITS == 1:
        live = (g < GROUP) & (d < SIZE)
        tl.store(out + g * SIZE + d, gated(acc / l[:, None], GATES, first_query + g * STRIDE + d, live), live)
    else:
        partial = PARTIAL + unit * GROUP * SPLITS * (SIZE + 16)
        mine = partial + (g * SPLITS + split) * (SIZE + 16)
        tl.store(mine + d, acc, (g < GROUP) & (d < SIZE))
        tl.store(mine + SIZE, m[:, None], g < GROUP)
        tl.store(mine + SIZE + 1, l[:, None], g < GROUP)
        tl.debug_barrier()  # One thread announces the split, so all must have written theirs.
        if tl.atomic_add(ARRIVED + unit, 1, sem="acq_rel") == SPLITS - 1:
            merge_splits(partial, out, GATES, first_query, GROUP, SIZE, SPLITS, MERGED)
            tl.store(ARRIVED + unit, 0)


PREFETCH_UP_TO = 1024  # programs
MERGED_BY_WARP = 32 * 128  # values at once, which have to fit in its registers


def decode_attention(
    qkv: torch.Tensor,
    rotation: torch.Tensor,
    pages: Pages,
    heads: Heads,
    out: torch.Tensor,
    split: Split,
    *,
    num_seqs: int,
    arrived: torch.Tensor,
    pdl: bool,
) -> None:
    """For the first `num_seqs` sequences, which have one token each: store its key and value, and attend.

    qkv [tokens, heads.width]; rotation [tokens, 2, pairs]; out [tokens, heads * head_dim].
    `arrived` has a counter for each sequence's each key-value head, which is zero before and after.
    """
    units = num_seqs * heads.kv_heads
    assert qkv.shape[1] == heads.width and len(arrived) >= units
    assert qkv.is_contiguous() and rotation.is_contiguous() and out.is_contiguous()
    partial = rotation
    if split.num_splits > 1:
        partial = rotation.new_empty(units, heads.group, split.num_splits, heads.head_dim + 16)
    constants = heads.constants(pages, rotation)
    merged = min(heads.group * heads.head_dim, MERGED_BY_WARP * split.num_warps // split.num_splits)
    _decode_attention[units, split.num_splits](
        qkv, heads.gates_in(qkv), rotation, *heads.gains, heads.sinks, pages.addresses, pages.block_tables,
        pages.table_start, pages.seq_lens, partial, arrived, out, *heads.scalars,
        **constants, **heads.store_constants, **heads.score_constants, STORES=heads.layout is not Layout.QUERIES,
        BLOCK_G=triton.next_power_of_2(heads.group), BLOCK_N=split.block_n, MERGED=triton.next_power_of_2(merged),
        SPLITS=split.num_splits, PREFETCH=int(units * split.num_splits <= PREFETCH_UP_TO),
        num_warps=split.num_warps, num_stages=split.num_stages, PDL=pdl, launch_pdl=pdl,
    )  # fmt: skip

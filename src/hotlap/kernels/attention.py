"""Attention for one new token per row: rotary embedding, the cache write, and a softmax over the live entries.

Each key-value head's entries are split among several programs. The last of them to finish merges their results,
which saves a kernel launch per layer.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from hotlap.kernels.norm import Norm
from hotlap.kernels.overlap import wait_for_inputs


@dataclass(frozen=True)
class Split:
    """How one head's cache entries are shared out."""

    parts: int  # a power of two
    tokens: int  # entries that a program takes at a time
    warps: int
    depth: int  # tiles in flight
    queries: int = 16  # of a span, that one program takes


@triton.jit
def rotate(x, other, cos, sin, GAIN, eps, d, partner, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    """Rotate heads `x`, whose elements are paired with those of `other`. With a gain, normalise them first."""
    wide, other = x.to(tl.float32), other.to(tl.float32)
    if GAIN is not None:
        scale = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / SIZE + eps)
        wide *= scale * tl.load(GAIN + d, d < SIZE, 0.0).to(tl.float32)
        other *= scale * tl.load(GAIN + partner, d < 2 * PAIRS, 0.0).to(tl.float32)
    return (wide * cos + tl.where(d < PAIRS, -other, other) * sin).to(x.dtype)


@triton.jit
def _load_entries(keys, values, t, end, d, SIZE: tl.constexpr):
    at, live = t[:, None] * SIZE + d, (t < end)[:, None] & (d < SIZE)
    key = tl.load(keys + at, live, 0.0, eviction_policy="evict_first")
    return key, tl.load(values + at, live, 0.0, eviction_policy="evict_first")


@triton.jit
def _absorb(top, total, mixed, query, key, value, live, scale):
    """One step of an online softmax: the running maximum, the sum of the weights, and the weighted values."""
    score = tl.where(live[None, :], tl.dot(query, tl.trans(key), input_precision="ieee") * scale, float("-inf"))
    new_top = tl.maximum(top, tl.max(score, 1))
    weight, fade = tl.exp(score - new_top[:, None]), tl.exp(top - new_top)
    mixed = tl.dot(weight.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weight, 1), mixed


@triton.jit(do_not_specialize=["capacity", "window"])
def _attend(
    QKV, ROTATION, Q_GAIN, K_GAIN, KEYS, VALUES, SLOT, PADS, PARTIAL, ARRIVED, OUT, capacity, window, scale, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, GROUP_BLOCK: tl.constexpr, QUERIES: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr, PARTS: tl.constexpr, TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    unit, part = tl.program_id(0), tl.program_id(1)
    sample, head = unit // KV_HEADS, unit % KV_HEADS
    slot = tl.load(SLOT).to(tl.int32)
    oldest = tl.maximum(tl.load(PADS + sample).to(tl.int32), slot + 1 - window)
    share = tl.cdiv(slot - oldest, PARTS)
    begin = oldest + part * share
    end = tl.minimum(begin + share, slot)
    keys, values = KEYS + unit.to(tl.int64) * capacity * SIZE, VALUES + unit.to(tl.int64) * capacity * SIZE
    # The matrix unit wants 16 queries, so a smaller group is padded with zeros.
    g, d, t = tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :], begin + tl.arange(0, TOKENS)
    first_keys, first_values = _load_entries(keys, values, t, end, d, SIZE)
    wait_for_inputs(OVERLAP)

    # All loads come before their first use, so that they share one trip to memory.
    qkv = QKV + sample * (GROUP + 2) * KV_HEADS * SIZE
    queries, new = qkv + (head * GROUP + g) * SIZE, qkv + (GROUP * KV_HEADS + head) * SIZE
    turned, partner = d < 2 * PAIRS, tl.where(d < PAIRS, d + PAIRS, d - PAIRS)
    rotation = ROTATION + sample * 2 * PAIRS + tl.where(d < PAIRS, d, d - PAIRS)
    query = tl.load(queries + d, (g < GROUP) & (d < SIZE), 0.0)
    query_partner = tl.load(queries + partner, (g < GROUP) & turned, 0.0)
    new_key, key_partner = tl.load(new + d, d < SIZE, 0.0), tl.load(new + partner, turned, 0.0)
    new_value = tl.load(new + KV_HEADS * SIZE + d, d < SIZE, 0.0)
    cos, sin = tl.load(rotation, turned, 1.0), tl.load(rotation + PAIRS, turned, 0.0)
    query = rotate(query, query_partner, cos, sin, Q_GAIN, eps, d, partner, SIZE, PAIRS)
    new_key = rotate(new_key, key_partner, cos, sin, K_GAIN, eps, d, partner, SIZE, PAIRS)
    tl.store(keys + slot * SIZE + d, new_key, d < tl.where(part == 0, SIZE, 0))
    tl.store(values + slot * SIZE + d, new_value, d < tl.where(part == 0, SIZE, 0))

    # Every part starts from the new token's score, which keeps its maximum finite; only the first counts its weight.
    top = tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1) * scale
    total = tl.zeros((QUERIES,), tl.float32) + tl.where(part == 0, 1.0, 0.0)
    mixed = total[:, None] * new_value.to(tl.float32)
    top, total, mixed = _absorb(top, total, mixed, query, first_keys, first_values, t < end, scale)
    for start in range(TOKENS, end - begin, TOKENS):
        key, value = _load_entries(keys, values, start + t, end, d, SIZE)
        top, total, mixed = _absorb(top, total, mixed, query, key, value, start + t < end, scale)

    out = OUT + unit * GROUP * SIZE
    if PARTS == 1:
        tl.store(out + g * SIZE + d, mixed / total[:, None], (g < GROUP) & (d < SIZE))
    else:
        partial = PARTIAL + unit * GROUP * PARTS * (SIZE + 16)
        mine = partial + (g * PARTS + part) * (SIZE + 16)
        tl.store(mine + d, mixed, (g < GROUP) & (d < SIZE))
        tl.store(mine + SIZE, top[:, None], g < GROUP)
        tl.store(mine + SIZE + 1, total[:, None], g < GROUP)
        tl.debug_barrier()  # One thread announces the part, so all must have written theirs.
        if tl.atomic_add(ARRIVED + unit, 1, sem="acq_rel") == PARTS - 1:
            merge(partial, out, GROUP, GROUP_BLOCK, SIZE, BLOCK, PARTS)
            tl.store(ARRIVED + unit, 0)


@triton.jit
def merge(
    partial, out, GROUP: tl.constexpr, GROUP_BLOCK: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
):  # fmt: skip
    g = tl.arange(0, GROUP_BLOCK)[:, None, None]
    d = tl.arange(0, BLOCK)[None, None, :]
    rows = partial + (tl.minimum(g, GROUP - 1) * PARTS + tl.arange(0, PARTS)[None, :, None]) * (SIZE + 16)
    # Other processors wrote these, so they are read past this one's own cache.
    mixed = tl.load(rows + d, d < SIZE, 0.0, cache_modifier=".cg")
    top, total = tl.load(rows + SIZE, cache_modifier=".cg"), tl.load(rows + SIZE + 1, cache_modifier=".cg")
    fade = tl.exp(top - tl.max(top, 1, keep_dims=True))
    result = tl.sum(mixed * fade, 1, keep_dims=True) / tl.maximum(tl.sum(total * fade, 1, keep_dims=True), 1e-30)
    tl.store(out + g * SIZE + d, result, (g < GROUP) & (d < SIZE))


def attend(
    qkv: torch.Tensor,
    rotation: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slot: torch.Tensor,
    pads: torch.Tensor,
    arrived: torch.Tensor,
    out: torch.Tensor,
    split: Split,
    *,
    scale: float,
    overlap: bool,
    window: int | None = None,
    norms: tuple[Norm, Norm] | None = None,
) -> None:
    """Store each row's new key and value at `slot`, and write to `out` its attention over slots `pads` to `slot`.

    qkv [batch, (heads + 2 * kv_heads) * size]; rotation [batch, 2, pairs]; keys and values
    [batch, kv_heads, capacity, size]; out [batch, heads * size]. `arrived` [batch * kv_heads] is zero before and
    after. A query sees `window` keys, its own included. `norms` are per head, for the query and the key.
    """
    batch, kv_heads, capacity, size = keys.shape
    group = out.shape[1] // (kv_heads * size)
    assert qkv.shape == (batch, (group + 2) * kv_heads * size) and values.shape == keys.shape
    assert all(tensor.is_contiguous() for tensor in (qkv, rotation, keys, values, out))
    assert len(arrived) == batch * kv_heads and (norms is None or norms[0].eps == norms[1].eps)
    gains, eps = ((norms[0].gain, norms[1].gain), norms[0].eps) if norms else ((None, None), 0.0)
    partial = rotation.new_empty(batch * kv_heads, group, split.parts, size + 16)
    group_block = triton.next_power_of_2(group)
    _attend[batch * kv_heads, split.parts](
        qkv, rotation, *gains, keys, values, slot, pads, partial, arrived, out,
        capacity, window or capacity, scale, eps,
        KV_HEADS=kv_heads, GROUP=group, GROUP_BLOCK=group_block, QUERIES=max(16, group_block),
        SIZE=size, BLOCK=max(16, triton.next_power_of_2(size)), PAIRS=rotation.shape[2],
        PARTS=split.parts, TOKENS=split.tokens, num_warps=split.warps, num_stages=split.depth,
        OVERLAP=overlap, launch_pdl=overlap,
    )  # fmt: skip

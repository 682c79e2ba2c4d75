"""Attention for a span of new tokens per row: a prompt, or a token and the drafts after it.

Where the span starts and how much of it counts are read on the device, and no length is compiled in.
"""

import torch
import triton
import triton.language as tl

from hotlap.kernels.attention import Split, merge, rotate
from hotlap.kernels.norm import Norm
from hotlap.kernels.overlap import wait_for_inputs

STORED_TOKENS = 16  # by one program


@triton.jit
def _load_rotated(heads, rotation, live, GAIN, eps, d, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    turned, partner = live & (d < 2 * PAIRS), tl.where(d < PAIRS, d + PAIRS, d - PAIRS)
    rotation += tl.where(d < PAIRS, d, d - PAIRS)
    x, other = tl.load(heads + d, live & (d < SIZE), 0.0), tl.load(heads + partner, turned, 0.0)
    cos, sin = tl.load(rotation, turned, 1.0), tl.load(rotation + PAIRS, turned, 0.0)
    return rotate(x, other, cos, sin, GAIN, eps, d, partner, SIZE, PAIRS)


@triton.jit(do_not_specialize=["width", "capacity"])
def _store_span(
    QKV, ROTATION, GAIN, KEYS, VALUES, SLOT, COUNT, width, capacity, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr,
    TOKENS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    unit = tl.program_id(0).to(tl.int64)
    token, d = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK)[None, :]
    row = unit // KV_HEADS * width + token
    new = QKV + (row * (GROUP + 2) * KV_HEADS + GROUP * KV_HEADS + unit % KV_HEADS) * SIZE
    value = tl.load(new + KV_HEADS * SIZE + d, (token < width) & (d < SIZE), 0.0)
    key = _load_rotated(new, ROTATION + row * 2 * PAIRS, token < width, GAIN, eps, d, SIZE, PAIRS)
    at, live = (unit * capacity + tl.load(SLOT) + token) * SIZE + d, (token < tl.load(COUNT)) & (d < SIZE)
    tl.store(KEYS + at, key, live)
    tl.store(VALUES + at, value, live)


@triton.jit(do_not_specialize=["width", "capacity", "window"])
def _attend_span(
    QKV, ROTATION, GAIN, KEYS, VALUES, SLOT, COUNT, PADS, OUT, width, capacity, window, scale, eps,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr,
    QUERIES: tl.constexpr, PARTS: tl.constexpr, TOKENS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(OVERLAP)
    unit, part = tl.program_id(0).to(tl.int64), tl.program_id(2)
    # The heads of a group share their keys, so they share a program. The last queries take longest, and start first.
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * QUERIES
    packed, d = first + tl.arange(0, QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    token, head = packed // GROUP, unit % KV_HEADS * GROUP + packed % GROUP
    row, live = unit // KV_HEADS * width + token, token < width
    slot, count = tl.load(SLOT).to(tl.int32), tl.load(COUNT).to(tl.int32)
    pads = tl.load(PADS + unit // KV_HEADS).to(tl.int32)
    queries = QKV + (row * (GROUP + 2) * KV_HEADS + head) * SIZE
    query = _load_rotated(queries, ROTATION + row * 2 * PAIRS, live, GAIN, eps, d, SIZE, PAIRS)

    oldest = tl.maximum(pads, slot + first // GROUP + 1 - window)
    newest = slot + tl.minimum((first + QUERIES - 1) // GROUP + 1, count)
    share = tl.cdiv(tl.maximum(newest - oldest, 0), PARTS)
    begin = oldest + part * share
    end = tl.minimum(begin + share, newest)
    latest = tl.minimum(slot + token, end - 1)
    keys, values = KEYS + unit * capacity * SIZE, VALUES + unit * capacity * SIZE

    # A padding token sees no key at all, so the running maximum starts finite. Scores are in base 2.
    top = tl.full((QUERIES,), -1e30, tl.float32)
    total, mixed = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, BLOCK), tl.float32)
    for start in range(begin, end, TOKENS):
        t = start + tl.arange(0, TOKENS)
        at, held = t[:, None] * SIZE + d, (t < end)[:, None] & (d < SIZE)
        score = tl.dot(query, tl.trans(tl.load(keys + at, held, 0.0)), input_precision="ieee") * (scale * 1.44269504)
        score = tl.where((t[None, :] <= latest) & (t[None, :] > slot + token - window), score, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1))
        weight, fade = tl.exp2(score - new_top[:, None]), tl.exp2(top - new_top)
        value = tl.load(values + at, held, 0.0)
        mixed = tl.dot(weight.to(value.dtype), value, mixed * fade[:, None], input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weight, 1)

    place = row * GROUP * KV_HEADS + head
    if PARTS == 1:
        tl.store(OUT + place * SIZE + d, mixed / tl.maximum(total, 1e-30)[:, None], live & (d < SIZE))
    else:
        mine = OUT + (place * PARTS + part) * (SIZE + 16)
        tl.store(mine + d, mixed, live & (d < SIZE))
        tl.store(mine + SIZE, top[:, None] * 0.69314718, live)
        tl.store(mine + SIZE + 1, total[:, None], live)


@triton.jit
def _merge_span(PARTIAL, OUT, SIZE: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr):
    wait_for_inputs(OVERLAP)
    place = tl.program_id(0)
    merge(PARTIAL + place * PARTS * (SIZE + 16), OUT + place * SIZE, 1, 1, SIZE, BLOCK, PARTS)


def attend_span(
    qkv: torch.Tensor,
    rotation: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slot: torch.Tensor,
    pads: torch.Tensor,
    count: torch.Tensor,
    out: torch.Tensor,
    split: Split,
    *,
    scale: float,
    overlap: bool,
    window: int | None = None,
    norms: tuple[Norm, Norm] | None = None,
) -> None:
    """As `attend`, but qkv, rotation and out hold `width` tokens for each row, of which the first `count` are real.

    The outputs of the others, and of those before `pads`, are finite and mean nothing.
    """
    batch, kv_heads, capacity, size = keys.shape
    width, group = len(qkv) // batch, out.shape[1] // (kv_heads * size)
    assert qkv.shape == (batch * width, (group + 2) * kv_heads * size) and values.shape == keys.shape
    assert all(tensor.is_contiguous() for tensor in (qkv, rotation, keys, values, out))
    assert len(rotation) == len(out) == len(qkv) and (norms is None or norms[0].eps == norms[1].eps)
    gains, eps = ((norms[0].gain, norms[1].gain), norms[0].eps) if norms else ((None, None), 0.0)
    block, launch = max(16, triton.next_power_of_2(size)), {"OVERLAP": overlap, "launch_pdl": overlap}
    shape = kv_heads, group, size, block, rotation.shape[2]

    _store_span[batch * kv_heads, triton.cdiv(width, STORED_TOKENS)](
        qkv, rotation, gains[1], keys, values, slot, count, width, capacity, eps, *shape, STORED_TOKENS, **launch
    )
    heads = len(out) * kv_heads * group
    partial = out if split.parts == 1 else rotation.new_empty(heads, split.parts, size + 16)
    _attend_span[batch * kv_heads, triton.cdiv(width * group, split.queries), split.parts](
        qkv, rotation, gains[0], keys, values, slot, count, pads, partial, width, capacity, window or capacity,
        scale, eps, *shape, split.queries, split.parts, split.tokens,
        num_warps=split.warps, num_stages=split.depth, **launch,
    )  # fmt: skip
    if split.parts > 1:
        _merge_span[(heads,)](partial, out, size, block, split.parts, **launch)

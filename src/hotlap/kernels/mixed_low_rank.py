"""Low-rank adapters where each token has its own. The kernels find an adapter's weights by their addresses."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.low_rank import LowRank
from hotlap.kernels.pdl import wait_for_inputs

RANKS, COLUMNS, ROWS = 4, 1024, 128  # that one program takes
WIDEST_LOAD = 16  # bytes


class MixedLowRank(NamedTuple):
    """Of up to three projections side by side."""

    choice: torch.Tensor  # [tokens or more], each token's adapter
    table: torch.Tensor  # [adapters, projections, 3]: the addresses of `down` and `up`, and the rank, which may be 0
    scales: torch.Tensor  # [adapters, projections]
    firsts: torch.Tensor  # [projections + 1], where each one's outputs start
    sizes: tuple[int, ...]  # of their outputs
    held: list[LowRank]  # It keeps the addresses valid.
    alignment: int  # in elements, of all addresses and ranks. The kernels load so many at once.

    @classmethod
    def of(cls, choice: torch.Tensor, adapters: Sequence[Sequence[LowRank | None]], sizes: list[int]) -> "MixedLowRank":
        """`adapters` is [adapters][projections]. All their weights have one dtype."""
        held = [one for each in adapters for one in each if one]
        assert len({weight.dtype for one in held for weight in one[:2]}) == 1
        assert all(weight.is_contiguous() for one in held for weight in one[:2])
        table = [
            [(one.down.data_ptr(), one.up.data_ptr(), len(one.down)) if one else (0, 0, 0) for one in each]
            for each in adapters
        ]
        scales = [[one.scale if one else 0.0 for one in each] for each in adapters]
        device = choice.device
        size = held[0].down.element_size()
        offsets = [weight.data_ptr() // size for one in held for weight in one[:2]]
        return cls(
            choice,
            torch.tensor(table, dtype=torch.int64, device=device),
            torch.tensor(scales, dtype=torch.float32, device=device),
            torch.tensor([0, *sizes], device=device).cumsum(0, dtype=torch.int32),
            tuple(sizes),
            held,
            math.gcd(WIDEST_LOAD // size, *offsets, *(len(one.down) for one in held)),
        )


@triton.jit
def _entry(CHOICE, PROJECTIONS: tl.constexpr):
    return tl.load(CHOICE + tl.program_id(0)) * PROJECTIONS + tl.program_id(2)


@triton.jit
def _weights_and_rank(TABLE, entry, WHICH: tl.constexpr, LIKE, ALIGNMENT: tl.constexpr):
    dtype: tl.constexpr = LIKE.dtype.element_ty
    weights = tl.load(TABLE + entry * 3 + WHICH).to(tl.pointer_type(dtype))
    rank = tl.load(TABLE + entry * 3 + 2).to(tl.int32)
    return tl.multiple_of(weights, ALIGNMENT * dtype.primitive_bitwidth // 8), tl.multiple_of(rank, ALIGNMENT)


@triton.jit
def _shrink_mixed(
    X, CHOICE, TABLE, SCALES, LOW, LIKE, K: tl.constexpr, PROJECTIONS: tl.constexpr, MOST_RANK: tl.constexpr,
    ALIGNMENT: tl.constexpr, RANKS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    entry = _entry(CHOICE, PROJECTIONS)
    down, rank = _weights_and_rank(TABLE, entry, 0, LIKE, ALIGNMENT)
    scale = tl.load(SCALES + entry)
    r = tl.program_id(1) * RANKS + tl.arange(0, RANKS)
    wait_for_inputs(PDL)
    total = tl.zeros((RANKS, COLUMNS), tl.float32)
    for start in tl.range(0, K, COLUMNS, loop_unroll_factor=4):
        k = start + tl.arange(0, COLUMNS)[None, :]
        weights = tl.load(down + r[:, None] * K + k, (r < rank)[:, None] & (k < K), 0.0)
        total += weights.to(tl.float32) * tl.load(X + token * K + k, k < K, 0.0).to(tl.float32)
    tl.store(LOW + (token * PROJECTIONS + tl.program_id(2)) * MOST_RANK + r, tl.sum(total, 1) * scale, r < rank)


@triton.jit
def _expand_mixed(
    LOW, CHOICE, TABLE, FIRSTS, OUT, LIKE, WIDTH: tl.constexpr, PROJECTIONS: tl.constexpr, MOST_RANK: tl.constexpr,
    ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    entry = _entry(CHOICE, PROJECTIONS)
    up, rank = _weights_and_rank(TABLE, entry, 1, LIKE, ALIGNMENT)
    first = tl.load(FIRSTS + tl.program_id(2))
    outputs = tl.load(FIRSTS + tl.program_id(2) + 1) - first
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    wait_for_inputs(PDL)
    low = LOW + (token * PROJECTIONS + tl.program_id(2)) * MOST_RANK
    total = tl.zeros((ROWS, 16), tl.float32)
    for start in range(0, MOST_RANK, 16):
        r = start + tl.arange(0, 16)[None, :]
        weights = tl.load(up + row[:, None] * rank + r, (row < outputs)[:, None] & (r < rank), 0.0)
        total += weights.to(tl.float32) * tl.load(low + r, r < rank, 0.0)
    tl.store(OUT + token * WIDTH + first + row, tl.sum(total, 1), row < outputs)


def mixed_low_rank(x: torch.Tensor, mixed: MixedLowRank, *, pdl: bool) -> torch.Tensor:
    """What the adapters add to the projections of `x` [tokens, inputs], in float32."""
    tokens, inputs = x.shape
    assert x.is_contiguous() and tokens <= len(mixed.choice)
    count, width = len(mixed.sizes), sum(mixed.sizes)
    rank = max(len(one.down) for one in mixed.held)
    like = mixed.held[0].down
    low = x.new_empty(tokens, count, rank, dtype=torch.float32)
    out = x.new_empty(tokens, width, dtype=torch.float32)
    columns = min(COLUMNS, triton.next_power_of_2(inputs))
    _shrink_mixed[tokens, triton.cdiv(rank, RANKS), count](
        x, mixed.choice, mixed.table, mixed.scales, low, like,
        inputs, count, rank, mixed.alignment, RANKS, columns, pdl, launch_pdl=pdl,
    )  # fmt: skip
    _expand_mixed[tokens, triton.cdiv(max(mixed.sizes), ROWS), count](
        low, mixed.choice, mixed.table, mixed.firsts, out, like,
        width, count, rank, mixed.alignment, ROWS, pdl, launch_pdl=pdl,
    )  # fmt: skip
    return out

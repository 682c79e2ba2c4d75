"""Low-rank adapters where each token has its own. The kernels find an adapter's weights by their addresses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.low_rank import LowRank
from hotlap.kernels.pdl import wait_for_inputs

RANKS, COLUMNS, ROWS = 4, 1024, 128  # that one program takes


class MixedLowRank(NamedTuple):
    """Of up to three projections side by side."""

    choice: torch.Tensor  # [tokens or more], each token's adapter
    table: torch.Tensor  # [adapters, projections, 3]: the addresses of `down` and `up`, and the rank, which may be 0
    scales: torch.Tensor  # [adapters, projections]
    firsts: torch.Tensor  # [projections + 1], where each one's outputs start
    sizes: tuple[int, ...]  # of their outputs
    held: list[LowRank]  # It keeps the addresses valid.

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
        return cls(
            choice,
            torch.tensor(table, dtype=torch.int64, device=device),
            torch.tensor(scales, dtype=torch.float32, device=device),
            torch.tensor([0, *sizes], device=device).cumsum(0, dtype=torch.int32),
            tuple(sizes),
            held,
        )


@triton.jit
def _entry(CHOICE, PROJECTIONS: tl.constexpr):
    return tl.load(CHOICE + tl.program_id(0)) * PROJECTIONS + tl.program_id(2)


@triton.jit
def _shrink_mixed(
    X, CHOICE, TABLE, SCALES, LOW, LIKE, K: tl.constexpr, PROJECTIONS: tl.constexpr, MOST_RANK: tl.constexpr,
    RANKS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    entry = _entry(CHOICE, PROJECTIONS)
    down = tl.load(TABLE + entry * 3).to(tl.pointer_type(LIKE.dtype.element_ty))
    rank = tl.load(TABLE + entry * 3 + 2).to(tl.int32)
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
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    entry = _entry(CHOICE, PROJECTIONS)
    up = tl.load(TABLE + entry * 3 + 1).to(tl.pointer_type(LIKE.dtype.element_ty))
    rank = tl.load(TABLE + entry * 3 + 2).to(tl.int32)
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
        x, mixed.choice, mixed.table, mixed.scales, low, like, inputs, count, rank, RANKS, columns, pdl, launch_pdl=pdl
    )
    _expand_mixed[tokens, triton.cdiv(max(mixed.sizes), ROWS), count](
        low, mixed.choice, mixed.table, mixed.firsts, out, like, width, count, rank, ROWS, pdl, launch_pdl=pdl
    )
    return out

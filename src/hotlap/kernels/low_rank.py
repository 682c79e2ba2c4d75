"""The second half of low-rank adapters: from each one's few values up to the outputs of the layer that it adapts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.pdl import wait_for_inputs

ROWS = 128


class LowRank(NamedTuple):
    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank]
    scale: float


@triton.jit
def _add_one(total, row, low, UP, scale, FIRST: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr):
    # A thread keeps its row to itself, so nothing goes through shared memory.
    own = row - FIRST
    for r in tl.range(RANK, loop_unroll_factor=16):
        up = tl.load(UP + own * RANK + r, (own >= 0) & (own < OUTPUTS), 0.0)
        total += up.to(tl.float32) * (tl.load(low + r) * scale)
    return total


@triton.jit
def _expand(
    LOW, OUT, UP0, UP1, UP2, scale0, scale1, scale2,
    F0: tl.constexpr, F1: tl.constexpr, F2: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr,
    R0: tl.constexpr, R1: tl.constexpr, R2: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, sample = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    low = LOW + sample * (R0 + R1 + R2)
    wait_for_inputs(PDL)
    total = _add_one(tl.zeros((ROWS,), tl.float32), row, low, UP0, scale0, F0, N0, R0)
    total = _add_one(total, row, low + R0, UP1, scale1, F1, N1, R1)
    total = _add_one(total, row, low + R0 + R1, UP2, scale2, F2, N2, R2)
    tl.store(OUT + sample.to(tl.int64) * WIDTH + row, total, row < WIDTH)


def expand(low: torch.Tensor, adapters: Sequence[tuple[int, LowRank]], width: int, *, pdl: bool) -> torch.Tensor:
    """Return [batch, width], where each adapter's outputs start at the column that it is paired with.

    `low` [batch, sum of ranks] holds the results of their `down` weights, side by side.
    """
    ranks = [len(adapter.down) for _, adapter in adapters]
    assert 1 <= len(adapters) <= 3 and low.shape[1] == sum(ranks) and low.dtype == torch.float32
    assert all(adapter.up.is_contiguous() for _, adapter in adapters)
    out = low.new_empty(len(low), width)
    firsts, three = zip(*(list(adapters) * 3)[:3], strict=True)
    _expand[triton.cdiv(width, ROWS), len(low)](
        low, out, *(one.up for one in three), *(one.scale for one in three),
        *firsts, *(len(one.up) for one in three), *[*ranks, 0, 0][:3],
        width, ROWS, pdl, launch_pdl=pdl,
    )  # fmt: skip
    return out

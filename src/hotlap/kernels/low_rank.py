"""The second half of low-rank adapters: from each one's few values up to the outputs of the layer that it adapts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.pdl import wait_for_inputs

ROWS, TOKENS = 128, 16  # that one program takes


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
def _add_many(
    total, row, low, UP, scale,
    FIRST: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr, PART_SIZE: tl.constexpr,
):  # fmt: skip
    """`total` is [tokens, rows], and `low` points at each token's first part."""
    own = row[None, :] - FIRST
    first_row = tl.program_id(0) * row.shape[0]
    if (first_row < FIRST + OUTPUTS) & (first_row + row.shape[0] > FIRST):
        for start in range(0, RANK, 16):
            r = start + tl.arange(0, 16)
            up = tl.load(UP + own * RANK + r[:, None], (own >= 0) & (own < OUTPUTS) & (r < RANK)[:, None], 0.0)
            values = tl.zeros((low.shape[0], 16), tl.float32)
            for part in tl.static_range(PARTS):
                values += tl.load(low + part * PART_SIZE + r[None, :], (r < RANK)[None, :], 0.0)
            total = tl.dot(values * scale, up.to(tl.float32), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["batch"])
def _expand(
    LOW, OUT, UP0, UP1, UP2, scale0, scale1, scale2, batch,
    F0: tl.constexpr, F1: tl.constexpr, F2: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr,
    R0: tl.constexpr, R1: tl.constexpr, R2: tl.constexpr,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    wait_for_inputs(PDL)
    if TOKENS == 1:
        total = _add_one(tl.zeros((ROWS,), tl.float32), row, LOW, UP0, scale0, F0, N0, R0)
        total = _add_one(total, row, LOW + R0, UP1, scale1, F1, N1, R1)
        total = _add_one(total, row, LOW + R0 + R1, UP2, scale2, F2, N2, R2)
        tl.store(OUT + row, total, row < WIDTH)
    else:
        SIZE: tl.constexpr = R0 + R1 + R2
        token = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]
        low = LOW + tl.minimum(token, batch - 1) * PARTS * SIZE
        total = _add_many(tl.zeros((TOKENS, ROWS), tl.float32), row, low, UP0, scale0, F0, N0, R0, PARTS, SIZE)
        total = _add_many(total, row, low + R0, UP1, scale1, F1, N1, R1, PARTS, SIZE)
        total = _add_many(total, row, low + R0 + R1, UP2, scale2, F2, N2, R2, PARTS, SIZE)
        tl.store(OUT + token.to(tl.int64) * WIDTH + row[None, :], total, (token < batch) & (row < WIDTH)[None, :])


def expand(low: torch.Tensor, adapters: Sequence[tuple[int, LowRank]], width: int, *, pdl: bool) -> torch.Tensor:
    """Return [batch, width], where each adapter's outputs start at the column that it is paired with.

    `low` [batch, parts, sum of ranks] holds the results of their `down` weights, side by side, in parts to be summed.
    """
    ranks = [len(adapter.down) for _, adapter in adapters]
    batch, parts, size = low.shape
    assert 1 <= len(adapters) <= 3 and size == sum(ranks) and low.dtype == torch.float32
    assert batch > 1 or parts == 1
    assert all(adapter.up.is_contiguous() for _, adapter in adapters)
    out = low.new_empty(batch, width)
    firsts, three = zip(*(list(adapters) * 3)[:3], strict=True)
    _expand[triton.cdiv(width, ROWS), triton.cdiv(batch, TOKENS)](
        low, out, *(one.up for one in three), *(one.scale for one in three), batch,
        *firsts, *(len(one.up) for one in three), *[*ranks, 0, 0][:3],
        parts, width, ROWS, 1 if batch == 1 else TOKENS, pdl, launch_pdl=pdl,
    )  # fmt: skip
    return out

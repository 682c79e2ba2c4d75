"""Packed experts for a single token. A tensor core would need its input dealt first, and be mostly idle."""

import torch
import triton
import triton.language as tl

from hotlap.kernels import unpack
from hotlap.kernels.activation import IDENTITY, Activation, gate
from hotlap.kernels.linear import Tile
from hotlap.kernels.packed import Packed
from hotlap.kernels.pdl import wait_for_inputs
from hotlap.kernels.routing import Chosen
from hotlap.kernels.unpack import lane_sums, load_lane_inputs, load_lanes, load_table


@triton.jit
def _rows_times(
    X, W, BIAS, table, first, end, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
    FORMAT: tl.constexpr, PER_WORD: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """All experts are one tall matrix."""
    tiles = ()
    for i in tl.static_range(STAGES):
        tiles += (load_lanes(W, first, end, i * COLUMNS, K, ROWS, COLUMNS, FORMAT, PER_WORD, GROUP, BLOCK_ROWS),)
    bias = 0.0
    if BIAS is not None:
        bias = tl.load(BIAS + tl.minimum(first + tl.arange(0, ROWS), end - 1)).to(tl.float32)
    total = tl.zeros((ROWS, COLUMNS // (4 * PER_WORD)), tl.float32)
    for i in tl.static_range((K + COLUMNS - 1) // COLUMNS):
        if (i + STAGES) * COLUMNS < K:
            tile = load_lanes(
                W, first, end, (i + STAGES) * COLUMNS, K, ROWS, COLUMNS, FORMAT, PER_WORD, GROUP, BLOCK_ROWS
            )
            tiles += (tile,)
        inputs, _ = load_lane_inputs(X, None, 0.0, i * COLUMNS, K, COLUMNS, PER_WORD)
        total += lane_sums(W, tiles[i], inputs, table, FORMAT, PER_WORD)
    return tl.sum(total, 1) + bias


@triton.jit
def _expert_gemv(
    X, W, BIAS, Y, EXPERTS, WEIGHTS, N: tl.constexpr, K: tl.constexpr,
    FORMAT: tl.constexpr, PER_WORD: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    GATED: tl.constexpr, INTERLEAVED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """GATED takes the one row of X. Otherwise X has a row for each slot, and the results are weighted."""
    block = tl.program_id(0)
    slot = tl.program_id(1)
    table = load_table(W, FORMAT)
    wait_for_inputs(PDL)

    IN_HALVES: tl.constexpr = GATED and not INTERLEAVED
    SIZE: tl.constexpr = N // 2 if IN_HALVES else N
    start = tl.load(EXPERTS + slot) * N
    first, end = start + block * ROWS, start + SIZE
    x = X if GATED else X + slot * K
    y = _rows_times(x, W, BIAS, table, first, end, K, ROWS, COLUMNS, STAGES, FORMAT, PER_WORD, GROUP, BLOCK_ROWS)
    if IN_HALVES:
        up = _rows_times(
            x, W, BIAS, table, first + SIZE, end + SIZE, K, ROWS, COLUMNS, STAGES, FORMAT, PER_WORD, GROUP, BLOCK_ROWS
        )
    elif GATED:
        y, up = tl.split(tl.reshape(y, (ROWS // 2, 2)))
    y = gate(y, up, ACTIVATION, LIMIT, SLOPE) if GATED else y * tl.load(WEIGHTS + slot)
    OUTPUTS: tl.constexpr = N // 2 if GATED else N
    output = block * y.shape[0] + tl.arange(0, y.shape[0])
    tl.store(Y + slot * OUTPUTS + output, y, output < OUTPUTS)


def expert_gemv(
    x: torch.Tensor,
    weight: Packed,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    chosen: Chosen,
    tile: Tile,
    pdl: bool,
    activation: Activation | None,
    interleaved: bool,
) -> None:
    """`out` has a row for each chosen expert. With an activation, the projection is gated."""
    _, outputs, inputs = weight.shape
    rows = outputs // 2 if activation and not interleaved else outputs
    columns = min(tile.columns, triton.next_power_of_2(inputs))
    _expert_gemv[triton.cdiv(rows, tile.rows), len(chosen.experts)](
        x, unpack.pointers(weight), bias, out, *chosen, N=outputs, K=inputs, **unpack.constants(weight),
        GATED=activation is not None, INTERLEAVED=interleaved, **(activation or IDENTITY).constants,
        ROWS=tile.rows, COLUMNS=columns, STAGES=min(tile.num_stages, triton.cdiv(inputs, columns)),
        num_warps=tile.num_warps, PDL=pdl, launch_pdl=pdl,
    )  # fmt: skip

"""Linear layers for a few rows of input, with the norm, the gate and the residual around them fused in."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.low_rank import LowRank, expand
from hotlap.kernels.norm import Norm, rms_norm
from hotlap.kernels.overlap import wait_for_inputs


class Projection(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs], contiguous
    bias: torch.Tensor | None = None
    adapter: LowRank | None = None


@dataclass(frozen=True)
class Tile:
    """The part of a weight that one program takes at a time."""

    rows: int
    columns: int
    warps: int
    depth: int  # tiles in flight


@triton.jit
def _locate(W0, W1, W2, B0, B1, B2, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, ROWS: tl.constexpr):
    """Which of up to three stacked weights this program reads: weight, bias, first row, rows, output offset."""
    block = tl.program_id(0)
    weight, bias, rows, offset = W0, B0, N0 + block * 0, block * 0
    if N1 > 0:
        if block >= (N0 + ROWS - 1) // ROWS:
            block -= (N0 + ROWS - 1) // ROWS
            weight, bias, rows, offset = W1, B1, N1 + block * 0, offset + N0
            if N2 > 0:
                if block >= (N1 + ROWS - 1) // ROWS:
                    block -= (N1 + ROWS - 1) // ROWS
                    weight, bias, rows, offset = W2, B2, N2 + block * 0, offset + N1
    return weight, bias, block * ROWS, rows, offset


@triton.jit
def _load_weights(pointers, column, START: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr):
    if START + COLUMNS <= K:
        tile = tl.load(pointers + START, eviction_policy="evict_first")
    else:
        tile = tl.load(pointers + START, START + column < K, 0.0, eviction_policy="evict_first")
    return tile


@triton.jit
def _gemv(
    X, GAIN, W0, W1, W2, B0, B1, B2, EXTRA, Y, eps,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr,
    BIAS: tl.constexpr, GATED: tl.constexpr, RESIDUAL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    weight, bias, first, rows, offset = _locate(W0, W1, W2, B0, B1, B2, N0, N1, N2, ROWS)
    row = first + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    at = tl.minimum(row, rows - 1).to(tl.int64)[:, None] * K + column

    tiles, up_tiles = (), ()
    for i in tl.static_range(DEPTH):
        tiles += (_load_weights(weight + at, column, i * COLUMNS, K, COLUMNS),)
        if GATED:
            up_tiles += (_load_weights(W1 + at, column, i * COLUMNS, K, COLUMNS),)
    wait_for_inputs(OVERLAP)

    if RESIDUAL:
        residual = tl.load(Y + offset + row, row < rows)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    up_total = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    for i in tl.static_range((K + COLUMNS - 1) // COLUMNS):
        if (i + DEPTH) * COLUMNS < K:
            tiles += (_load_weights(weight + at, column, (i + DEPTH) * COLUMNS, K, COLUMNS),)
            if GATED:
                up_tiles += (_load_weights(W1 + at, column, (i + DEPTH) * COLUMNS, K, COLUMNS),)
        k = i * COLUMNS + column
        x = tl.load(X + k, k < K, 0.0).to(tl.float32)
        if GAIN is not None:
            squares += x * x
            x *= tl.load(GAIN + k, k < K, 0.0).to(tl.float32)
        total += tiles[i].to(tl.float32) * x
        if GATED:
            up_total += up_tiles[i].to(tl.float32) * x

    # The norm's scale is the same for every column, so it can wait until the sums are done.
    scale = 1.0
    if GAIN is not None:
        scale = tl.rsqrt(tl.sum(squares, 1) / K + eps)
    y = tl.sum(total, 1) * scale
    if BIAS:
        y += tl.load(bias + row, row < rows).to(tl.float32)
    if EXTRA is not None:
        y += tl.load(EXTRA + offset + row, row < rows)
    if GATED:
        up = tl.sum(up_total, 1) * scale
        if BIAS:
            up += tl.load(B1 + row, row < rows).to(tl.float32)
        if EXTRA is not None:
            up += tl.load(EXTRA + N0 + row, row < rows)
        y *= tl.sigmoid(y) * up
    if RESIDUAL:
        y += residual.to(tl.float32)
        tl.debug_barrier()  # Several threads hold each residual; all have read it before one overwrites it.
    tl.store(Y + offset + row, y, row < rows)


@triton.jit(do_not_specialize=["batch"])
def _gemm(
    X, W0, W1, W2, B0, B1, B2, EXTRA, Y, batch,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr,
    BIAS: tl.constexpr, GATED: tl.constexpr, RESIDUAL: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BATCH: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    weight, bias, first, rows, offset = _locate(W0, W1, W2, B0, B1, B2, N0, N1, N2, ROWS)
    row = first + tl.arange(0, ROWS)
    sample = tl.program_id(1) * BATCH + tl.arange(0, BATCH)
    column = tl.arange(0, COLUMNS)
    at = tl.minimum(row, rows - 1).to(tl.int64)[:, None] * K + column[None, :]
    inputs = X + sample[None, :] * K + column[:, None]

    wait_for_inputs(OVERLAP)

    y = tl.zeros((ROWS, BATCH), tl.float32)
    up = tl.zeros((ROWS, BATCH), tl.float32)
    for start in range(0, K, COLUMNS):
        inside = (start + column < K) | (K % COLUMNS == 0)
        x = tl.load(inputs + start, inside[:, None] & (sample < batch)[None, :], 0.0)
        tile = tl.load(weight + at + start, inside[None, :], 0.0, eviction_policy="evict_first")
        y = tl.dot(tile.to(x.dtype), x, y, input_precision="ieee")
        if GATED:
            tile = tl.load(W1 + at + start, inside[None, :], 0.0, eviction_policy="evict_first")
            up = tl.dot(tile, x, up, input_precision="ieee")

    line, place = sample[None, :].to(tl.int64) * (N0 + N1 + N2), offset + row[:, None]
    wanted = (row < rows)[:, None] & (sample < batch)[None, :]
    if BIAS:
        y += tl.load(bias + row, row < rows).to(tl.float32)[:, None]
    if EXTRA is not None:
        y += tl.load(EXTRA + line * (1 + GATED) + place, wanted)
    if GATED:
        if BIAS:
            up += tl.load(B1 + row, row < rows).to(tl.float32)[:, None]
        if EXTRA is not None:
            up += tl.load(EXTRA + line * 2 + N0 + place, wanted)
        y *= tl.sigmoid(y) * up
    outputs = Y + line + place
    if RESIDUAL:
        y += tl.load(outputs, wanted).to(tl.float32)
        tl.debug_barrier()
    tl.store(outputs, y, wanted)


def batch_block(batch: int) -> int:
    """How many rows of the batch one program of the matrix kernel takes."""
    return min(max(16, triton.next_power_of_2(batch)), 64)


def linear(
    x: torch.Tensor,
    projections: Sequence[Projection],
    out: torch.Tensor,
    tile: Tile,
    *,
    overlap: bool,
    norm: Norm | None = None,
    gated: bool = False,
    residual: bool = False,
) -> None:
    """Write the projections of `x` [batch, inputs], side by side, to `out`.

    `norm` applies to `x` first. `gated` writes silu(first half) * second half, where the halves are two
    projections or one. `residual` adds to what `out` holds.
    """
    batch, inputs = x.shape
    if batch > 1 and norm is not None:
        x, norm = rms_norm(x, norm, overlap=overlap), None
    extra = _adapted(x, projections, norm, overlap)

    parts = 2 if gated and len(projections) == 1 else 1
    weights = [part for one in projections for part in one.weight.chunk(parts)]
    biases = [part for one in projections if one.bias is not None for part in one.bias.chunk(parts)]
    sizes = [len(weights[0])] if gated else [len(weight) for weight in weights]
    assert len(weights) == 2 if gated else len(weights) <= 3
    assert len(biases) in (0, len(weights)) and out.shape == (batch, sum(sizes))
    assert all(tensor.is_contiguous() for tensor in (x, out, *weights, *biases))
    assert all(weight.shape[1] == inputs and weight.dtype == weights[0].dtype for weight in weights)

    pointers = (*(weights * 3)[:3], *((biases or weights) * 3)[:3], extra, out)
    blocks = sum(triton.cdiv(size, tile.rows) for size in sizes)
    columns = min(tile.columns, max(16, triton.next_power_of_2(inputs)))
    settings = {
        **dict(zip(("N0", "N1", "N2"), [*sizes, 0, 0], strict=False)),
        "K": inputs, "BIAS": bool(biases), "GATED": gated, "RESIDUAL": residual,
        "ROWS": tile.rows, "COLUMNS": columns, "num_warps": tile.warps, "OVERLAP": overlap, "launch_pdl": overlap,
    }  # fmt: skip
    if batch == 1:
        gain, eps = norm or (None, 0.0)
        _gemv[(blocks,)](x, gain, *pointers, eps, DEPTH=min(tile.depth, triton.cdiv(inputs, columns)), **settings)
    else:
        block = batch_block(batch)
        _gemm[blocks, triton.cdiv(batch, block)](x, *pointers, batch, BATCH=block, num_stages=tile.depth, **settings)


def _adapted(
    x: torch.Tensor, projections: Sequence[Projection], norm: Norm | None, overlap: bool
) -> torch.Tensor | None:
    """What the adapters add to the projections' outputs."""
    *firsts, width = itertools.accumulate((len(one.weight) for one in projections), initial=0)
    adapters = [(first, one.adapter) for first, one in zip(firsts, projections, strict=True) if one.adapter]
    if not adapters:
        return None
    low = x.new_empty(len(x), sum(len(adapter.down) for _, adapter in adapters), dtype=torch.float32)
    tile = Tile(1, 1024, warps=4, depth=4) if len(x) == 1 else Tile(16, 64, warps=4, depth=4)
    linear(x, [Projection(adapter.down) for _, adapter in adapters], low, tile, overlap=overlap, norm=norm)
    return expand(low, adapters, width, overlap=overlap)

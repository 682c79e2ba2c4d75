"""Linear layers for many rows of input. Arithmetic bounds them, so they go to the GPU's own BLAS."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from hotlap.kernels.activation import IDENTITY, activate, gate
from hotlap.kernels.linear import Epilogue, Projection
from hotlap.kernels.packed import Packed
from hotlap.kernels.unpack import unpack_rows

ROWS, COLUMNS = 8, 512
SCRATCH_WEIGHTS = 2**25  # so many are dequantised at a time
SCRATCH_ROW_STEP = 128


@triton.jit(do_not_specialize=["rows"])
def _activate(
    X, Y, rows, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < SIZE)
    at = X + row * (1 + GATED) * SIZE + column
    x = tl.load(at, inside, 0.0).to(tl.float32)
    if GATED:
        y = gate(x, tl.load(at + SIZE, inside, 0.0).to(tl.float32), ACTIVATION, LIMIT, SLOPE)
    else:
        y = activate(x, ACTIVATION, LIMIT)
    tl.store(Y + row * SIZE + column, y, inside)


def blas_linear(
    x: torch.Tensor,
    projections: Sequence[Projection],
    out: torch.Tensor,
    epilogue: Epilogue,
    *,
    residual: bool = False,
    extra: torch.Tensor | None = None,
) -> None:
    """As `fused_linear`, for outputs of `x`'s dtype."""
    rows, size = out.shape
    scale, activation, gated = epilogue
    assert out.is_contiguous() and (epilogue.is_linear or not residual)
    both = out.new_empty(rows, 2 * size) if gated else out
    parts = both.split([len(one.weight) for one in projections], 1) if len(projections) > 1 else [both]
    for projection, part in zip(projections, parts, strict=True):
        weight, bias, adapter, row_scale = projection
        if bias is not None:
            part.add_(bias, alpha=scale) if residual else part.copy_(bias)
        beta = 1 if residual else 0 if bias is None else scale
        if isinstance(weight, Packed) or weight.dtype != x.dtype:
            for first, dense in _dequantized(projection, x):
                part[:, first : first + len(dense)].addmm_(x, dense.T, beta=beta, alpha=scale)
        elif row_scale is None:
            part.addmm_(x, weight.T, beta=beta, alpha=scale)
        else:
            (part.mul_(beta) if beta else part.zero_()).addcmul_(F.linear(x, weight), row_scale, value=scale)
        if adapter is not None:
            low = F.linear(x.to(adapter.down.dtype), adapter.down)
            part.add_(F.linear(low, adapter.up), alpha=adapter.scale * scale)
    if extra is not None:
        both.add_(extra, alpha=scale)
    if gated or activation != IDENTITY:
        _activate[triton.cdiv(rows, ROWS), triton.cdiv(size, COLUMNS)](
            both, out, rows, size, ROWS, COLUMNS, gated, **activation.constants, num_warps=8
        )


def _dequantized(projection: Projection, like: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Each share of the rows, after the number of its first. They take turns in one scratch."""
    weight = projection.weight
    outputs, inputs = weight.shape
    step = max(1, SCRATCH_WEIGHTS // inputs // SCRATCH_ROW_STEP) * SCRATCH_ROW_STEP
    scratch = like.new_empty(min(step, outputs), inputs)
    for first in range(0, outputs, step):
        dense = scratch[: outputs - first]
        if isinstance(weight, Packed):
            unpack_rows(weight, first, dense)
        else:
            dense.copy_(weight[first : first + step])
        if projection.scale is not None:
            dense.mul_(projection.scale[first : first + step, None])
        yield first, dense

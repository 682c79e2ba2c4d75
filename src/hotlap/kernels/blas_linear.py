"""Linear layers for many rows of input. Arithmetic bounds them, so they go to the GPU's own BLAS."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from hotlap.kernels.activation import IDENTITY, activate, gate
from hotlap.kernels.linear import Epilogue, Projection

ROWS, COLUMNS = 8, 512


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
    """As `fused_linear`, for weights and outputs of `x`'s dtype."""
    rows, size = out.shape
    scale, activation, gated = epilogue
    assert out.is_contiguous() and (epilogue.is_linear or not residual)
    both = out.new_empty(rows, 2 * size) if gated else out
    parts = both.split([len(one.weight) for one in projections], 1) if len(projections) > 1 else [both]
    for (weight, bias, adapter, row_scale), part in zip(projections, parts, strict=True):
        if bias is not None:
            part.add_(bias, alpha=scale) if residual else part.copy_(bias)
        beta = 1 if residual else 0 if bias is None else scale
        if row_scale is None:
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

"""Linear layers for many rows of input. Arithmetic bounds them, so they go to the GPU's own BLAS."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from hotlap.kernels.linear import Projection
from hotlap.kernels.norm import Norm, rms_norm

ROWS, COLUMNS = 8, 512


@triton.jit(do_not_specialize=["rows"])
def _gate(X, Y, rows, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < SIZE)
    gate = tl.load(X + row * 2 * SIZE + column, inside, 0.0).to(tl.float32)
    up = tl.load(X + row * 2 * SIZE + SIZE + column, inside, 0.0).to(tl.float32)
    tl.store(Y + row * SIZE + column, gate * tl.sigmoid(gate) * up, inside)


def blas_linear(
    x: torch.Tensor,
    projections: Sequence[Projection],
    out: torch.Tensor,
    *,
    pdl: bool,
    norm: Norm | None = None,
    gated: bool = False,
    residual: bool = False,
    plus: torch.Tensor | None = None,
) -> None:
    """As `fused_linear`, for weights and outputs of `x`'s dtype."""
    rows, size = out.shape
    assert out.is_contiguous() and not (gated and residual)
    if norm is not None:
        x = rms_norm(x, norm, pdl=pdl, plus=plus)
    both = out.new_empty(rows, 2 * size) if gated else out
    parts = both.split([len(one.weight) for one in projections], 1) if len(projections) > 1 else [both]
    for (weight, bias, adapter, _), part in zip(projections, parts, strict=True):
        if bias is not None:
            part.add_(bias) if residual else part.copy_(bias)
        part.addmm_(x, weight.T, beta=int(residual or bias is not None))
        if adapter is not None:
            part.add_(F.linear(F.linear(x.to(adapter.down.dtype), adapter.down), adapter.up), alpha=adapter.scale)
    if gated:
        _gate[triton.cdiv(rows, ROWS), triton.cdiv(size, COLUMNS)](both, out, rows, size, ROWS, COLUMNS, num_warps=8)

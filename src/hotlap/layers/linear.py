"""Linear layers: dense, quantised or with LoRA. The number of rows picks the kernel: gemv, gemm or cuBLAS."""

from dataclasses import dataclass

import torch

from hotlap.kernels.blas_linear import blas_linear
from hotlap.kernels.linear import Projection, fused_linear
from hotlap.kernels.norm import Norm
from hotlap.kernels.settings import Settings
from hotlap.layers.base import Residual


@dataclass(frozen=True)
class Linear:
    """Up to three projections of one input, side by side. Without a tile for its role in the settings, cuBLAS runs."""

    role: str
    projections: list[Projection]
    gated: bool = False  # silu(first half) * second half

    @property
    def out_features(self) -> int:
        return sum(len(one.weight) for one in self.projections) // (2 if self.gated else 1)

    def __call__(self, x: Residual, norm: Norm | None, settings: Settings, pdl: bool) -> torch.Tensor:
        tile = settings.get(self.role)
        dtype = torch.float32 if tile and self.role == "head" else x.hidden.dtype
        out = x.hidden.new_empty(len(x.hidden), self.out_features, dtype=dtype)
        if tile:
            fused_linear(x.hidden, self.projections, out, tile, pdl=pdl, norm=norm, gated=self.gated, plus=x.parts)
        else:
            blas_linear(x.hidden, self.projections, out, pdl=pdl, norm=norm, gated=self.gated, plus=x.parts)
        return out

    def add_to(self, hidden: torch.Tensor, x: torch.Tensor, settings: Settings, pdl: bool) -> Residual:
        if tile := settings.get(self.role):
            return Residual(hidden, fused_linear(x, self.projections, hidden, tile, pdl=pdl, residual=True))
        blas_linear(x, self.projections, hidden, pdl=pdl, residual=True)
        return Residual(hidden)

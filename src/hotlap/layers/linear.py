"""Linear layers: dense, quantised or with LoRA. The number of rows picks the kernel: gemv, gemm or cuBLAS."""

from dataclasses import dataclass, field

import torch

from hotlap.kernels.blas_linear import blas_linear
from hotlap.kernels.embed import Rows
from hotlap.kernels.linear import Epilogue, Projection, Tile, fused_linear, takes_gemv
from hotlap.kernels.mixed_low_rank import MixedLowRank, mixed_low_rank
from hotlap.kernels.norm import Norm, Update
from hotlap.kernels.packed import Weight
from hotlap.kernels.settings import Card, Options, Settings, tiles_for
from hotlap.layers.base import Residual
from hotlap.layers.dora import Dora

MOST_GEMM_ROWS = 64  # From here on cuBLAS is faster.
MOST_QUANTIZED_GEMM_ROWS = 512  # For cuBLAS, such weights first have to be dequantised into memory.
SMALL_PRODUCT = 2**30  # rows times weights. Up to here, one launch in place of several gains more than cuBLAS would.
PLAIN = Epilogue()


@dataclass(frozen=True)
class Linear:
    """Up to three projections of one input, side by side. Without a tile for its role in the settings, cuBLAS runs."""

    role: str
    projections: list[Projection]
    epilogue: Epilogue = PLAIN
    sources: tuple[object, ...] = ()  # the modules that the projections were read from
    doras: list[Dora] = field(default_factory=list)  # behind some of the projections
    mixed: MixedLowRank | None = None  # in place of the projections' own adapters
    replaced: Rows | None = None  # of a head's weight

    @property
    def out_features(self) -> int:
        return sum(map(len, self.weights)) // (2 if self.epilogue.gated else 1)

    @property
    def weights(self) -> list[Weight]:
        return [one.weight for one in self.projections]

    def options(self, card: Card, rows: int, dtype: torch.dtype) -> Options:
        is_small = rows * sum(weight.numel() for weight in self.weights) <= SMALL_PRODUCT
        saves_launches = self.epilogue.gated or len(self.projections) > 1
        most_rows = MOST_GEMM_ROWS if self.weights[0].dtype == dtype else MOST_QUANTIZED_GEMM_ROWS
        if rows <= most_rows or (is_small and saves_launches):
            return {self.role: tiles_for(card, rows, self.role, self.weights[0], dtype)}
        return {}

    def __call__(self, x: Residual, norm: Norm | None, settings: Settings, pdl: bool) -> torch.Tensor:
        tile = settings.get(self.role)
        dtype = torch.float32 if tile and self.role in ("head", "router") else x.hidden.dtype
        out = x.hidden.new_empty(len(x.hidden), self.out_features, dtype=dtype)
        is_plain = x.update is None and not (self.mixed or self.replaced)
        if tile and norm and norm.is_rms and is_plain and takes_gemv(len(out), self.projections):
            fused_linear(x.hidden, self.projections, out, tile, self.epilogue, pdl=pdl, norm=norm)
        else:
            inputs = x.normed(norm, pdl)
            self._run(inputs, out, tile, pdl)
            if self.replaced:
                out[:, self.replaced.indices] = self._of_replaced_rows(inputs, self.replaced, settings)
        return out

    def parts(self, x: torch.Tensor, settings: Settings, pdl: bool) -> torch.Tensor:
        """[tokens, parts, outputs], whose sum is the result."""
        if not (tile := settings.get(self.role)):
            return self._run(x, x.new_empty(len(x), self.out_features), None, pdl)[:, None]
        count = 1 if takes_gemv(len(x), self.projections) else tile.split_k
        return self._run(x, x.new_empty(len(x), count, self.out_features, dtype=torch.float32), tile, pdl)

    def add_to(
        self, hidden: torch.Tensor, x: torch.Tensor, post_norm: Norm | None, settings: Settings, pdl: bool
    ) -> Residual:
        tile = settings.get(self.role)
        if post_norm or (tile and not takes_gemv(len(x), self.projections)):
            return Residual(hidden, Update(self.parts(x, settings, pdl), post_norm))
        return Residual(self._run(x, hidden, tile, pdl, residual=True))

    def _run(
        self, x: torch.Tensor, out: torch.Tensor, tile: Tile | None, pdl: bool, residual: bool = False
    ) -> torch.Tensor:
        extra = mixed_low_rank(x, self.mixed, pdl=pdl) if self.mixed else None
        if tile:
            fused_linear(x, self.projections, out, tile, self.epilogue, pdl=pdl, residual=residual, extra=extra)
        else:
            blas_linear(x, self.projections, out, self.epilogue, residual=residual, extra=extra)
        return out

    def _of_replaced_rows(self, x: torch.Tensor, rows: Rows, settings: Settings) -> torch.Tensor:
        """Without PDL, because these weights are made just before they are read."""
        bias = self.projections[0].bias
        projection = Projection(rows.values.to(x.dtype), None if bias is None else bias[rows.indices])
        return Linear(self.role, [projection], self.epilogue)(Residual(x), None, settings, pdl=False)

"""DoRA: LoRA whose weight gets a length of its own in each row."""

from dataclasses import dataclass

import torch

from hotlap.kernels.linear import Projection
from hotlap.kernels.low_rank import LowRank

CHUNK_ROWS = 4096


@dataclass(frozen=True)
class Dora:
    """The kernels run it as plain LoRA with a scale for each row, which depends on all the weights."""

    weight: torch.Tensor
    adapter: LowRank
    magnitude: torch.Tensor  # [outputs]
    scale: torch.Tensor
    scaled_up: torch.Tensor

    @classmethod
    def of(cls, weight: torch.Tensor, adapter: LowRank, magnitude: torch.Tensor) -> "Dora":
        scale = weight.new_ones(len(weight), dtype=torch.float32)
        return cls(weight, adapter, magnitude, scale, torch.zeros_like(adapter.up))

    def projection(self, bias: torch.Tensor | None) -> Projection:
        return Projection(self.weight, bias, self.adapter._replace(up=self.scaled_up), self.scale)

    def refresh(self) -> None:
        down, up = self.adapter.down.float(), self.adapter.up.float()
        for start in range(0, len(up), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            merged = torch.addmm(self.weight[rows].float(), up[rows], down, alpha=self.adapter.scale)
            self.scale[rows] = self.magnitude[rows] / merged.norm(dim=1)
        self.scaled_up.copy_(up * self.scale[:, None])

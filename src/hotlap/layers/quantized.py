"""A linear layer that holds one byte per weight.

Both formats are torchao's weight-only ones: symmetric, with one scale for each output.
"""

import torch
from torch import nn

FORMATS = {"int8": (torch.int8, 127.5), "fp8": (torch.float8_e4m3fn, 448.0)}  # with what the largest weight maps to
CHUNK_ROWS = 4096


def quantize(weight: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes, and a scale for each row."""
    dtype, largest = FORMATS[name]
    wide = weight.detach().float()
    scale = (wide.abs().amax(-1) / largest).clamp(min=torch.finfo(torch.float32).tiny)
    scaled = wide / scale[..., None]
    codes = scaled.clamp(-largest, largest) if dtype.is_floating_point else scaled.round().clamp(-128, 127)
    return codes.to(dtype), scale


class QuantizedLinear(nn.Module):
    like: torch.Tensor

    def __init__(self, weight: torch.Tensor, bias: nn.Parameter | None, name: str) -> None:
        super().__init__()
        codes = weight.new_empty(weight.shape, dtype=FORMATS[name][0])
        scale = weight.new_empty(len(weight), dtype=torch.float32)
        for start in range(0, len(weight), CHUNK_ROWS):
            rows = slice(start, start + CHUNK_ROWS)
            codes[rows], scale[rows] = quantize(weight[rows], name)
        self.codes, self.scale = nn.Parameter(codes, requires_grad=False), nn.Parameter(scale, requires_grad=False)
        self.bias, self.training = bias, False
        self.out_features, self.in_features = weight.shape
        self.register_buffer("like", weight.new_empty(0))  # It follows the layer into a higher precision.

    @property
    def weight(self) -> torch.Tensor:
        return (self.codes.float() * self.scale[:, None]).to(self.like.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x, self.weight, self.bias)

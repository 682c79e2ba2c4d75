"""The formats of `quantize`, and a linear layer that holds its weight in one of them.

"int8" and "fp8" are torchao's weight-only formats: symmetric, with one scale for each output.
"int4" is compressed-tensors' W4A16: symmetric, eight weights to a word, with one scale for each GROUP inputs.
"""

from collections.abc import Sequence

import torch
from torch import nn

from hotlap.kernels.packed import CHUNK_WEIGHTS, Packed
from hotlap.torch_compat import KeepsCodes

FORMATS = ("int8", "fp8", "int4")
GROUP = 32
MOST_DEQUANTIZED = 2**26  # weights at once. A whole output layer would take gigabytes in float32.
_BYTES = {"int8": (torch.int8, 127.5), "fp8": (torch.float8_e4m3fn, 448.0)}  # with what the largest weight maps to
_INT4_LARGEST = (8.0, 6.6, 7.0, 7.3, 7.6, 8.3, 8.6, 9.0)  # the same, to be tried for each group
_MOST_UNUSUAL = 32  # times the median column's sum of squares


def head_format(name: str) -> str:
    """Four bits in the output layer would cost more accuracy than in all the others together."""
    return "int8" if name == "int4" else name


def fitting_format(name: str, inputs: int) -> str:
    """A row that is no whole number of groups takes a byte for each weight."""
    return "int8" if name == "int4" and inputs % GROUP else name


def quantize(weight: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and the scales of a matrix, with little memory on top."""
    chunks = weight.detach().split(max(1, CHUNK_WEIGHTS // weight.shape[1]))
    if name == "int4":
        importance = _importance(chunks)
        codes, scales = zip(*(_to_int4(chunk.float(), importance) for chunk in chunks), strict=True)
    else:
        codes, scales = zip(*(_to_bytes(chunk.float(), name) for chunk in chunks), strict=True)
    return torch.cat(codes).contiguous(), torch.cat(scales).contiguous()


def _to_bytes(weight: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    dtype, largest = _BYTES[name]
    scale = (weight.abs().amax(-1) / largest).clamp(min=torch.finfo(torch.float32).tiny)
    scaled = weight / scale[..., None]
    codes = scaled.clamp(-largest, largest) if dtype.is_floating_point else scaled.round().clamp(-128, 127)
    return codes.to(dtype), scale


def _importance(chunks: Sequence[torch.Tensor]) -> torch.Tensor:
    """How much an error counts in each column, guessed without data.

    A trained layer has small weights for its largest inputs, and large weights for the inputs that it relies on.
    """
    sizes = torch.stack([nn.functional.normalize(chunk.float()).square().sum(0) for chunk in chunks]).sum(0)
    relative = (sizes / sizes.median()).nan_to_num(1.0).clamp(1 / _MOST_UNUSUAL, _MOST_UNUSUAL)
    return relative + relative**-2


def _to_int4(weight: torch.Tensor, importance: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    groups = weight.contiguous().unflatten(-1, (-1, GROUP))
    scale = _int4_scale(groups, importance.view(-1, GROUP)).bfloat16()
    codes = (_rounded(groups, scale.float()) + 8).to(torch.uint8).flatten(-2)
    return (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32), scale[..., 0]


def _int4_scale(groups: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """The one with the least weighted error. Its sign sends the largest weight to -8, which has no positive twin."""
    weighted = groups * importance
    peak = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    best = torch.zeros_like(peak)
    most_explained = torch.zeros_like(peak)
    for largest in _INT4_LARGEST:
        codes = _rounded(groups, peak / -largest)
        overlap = (codes * weighted).sum(-1, keepdim=True)
        fitted = overlap / codes.square_().mul_(importance).sum(-1, keepdim=True).clamp(min=1)
        best = torch.where(overlap * fitted > most_explained, fitted, best)
        most_explained = torch.maximum(most_explained, overlap * fitted)
    return best


def _rounded(groups: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (groups / torch.where(scale == 0, 1.0, scale)).round_().clamp_(-8, 7)


class QuantizedLinear(KeepsCodes):
    like: torch.Tensor

    def __init__(self, weight: torch.Tensor, bias: nn.Parameter | None, name: str) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.format = fitting_format(name, self.in_features)
        codes, scale = quantize(weight, self.format)
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scale = nn.Parameter(scale, requires_grad=False)
        self.bias = bias
        self.training = False
        self.register_buffer("like", weight.new_empty(0))  # It follows the layer into a higher precision.

    @property
    def packed(self) -> Packed | None:
        return Packed("int4", self.codes, self.scale, GROUP) if self.format == "int4" else None

    @property
    def weight(self) -> torch.Tensor:
        if (packed := self.packed) is not None:
            return packed.dequantize(self.like.dtype)
        return self._dequantized(slice(None))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        step = max(1, MOST_DEQUANTIZED // self.in_features)
        if step >= self.out_features or self.format == "int4" or torch.compiler.is_compiling():
            return nn.functional.linear(x, self.weight, self.bias)
        outputs = []
        for start in range(0, self.out_features, step):
            rows = slice(start, start + step)
            bias = None if self.bias is None else self.bias[rows]
            outputs.append(nn.functional.linear(x, self._dequantized(rows), bias))
        return torch.cat(outputs, -1)

    def _dequantized(self, rows: slice) -> torch.Tensor:
        return (self.codes[rows].float() * self.scale[rows, None]).to(self.like.dtype)

"""Layers over a checkpoint's own packed weights. The kernels read those, and `forward` is their reference."""

import torch
from torch import nn

from hotlap.kernels.packed import Nested, Packed


class PackedWeight(nn.Module):
    """It holds the tensors of a `Packed` as parameters, without copying them."""

    def __init__(self, packed: Packed) -> None:
        super().__init__()
        self.format = packed.format
        self.group = packed.group
        self.block_rows = packed.block_rows
        self.words = _frozen(packed.words)
        self.scales = _frozen(packed.scales)
        self.table = None if packed.table is None else _frozen(packed.table)
        self.zeros = None if packed.zeros is None else _frozen(packed.zeros)
        self.is_nested = packed.nested is not None
        if packed.nested:
            self.nested_table, self.nested_scales, self.nested_offset = map(_frozen, packed.nested)
        self.training = False

    @property
    def packed(self) -> Packed:
        nested = Nested(self.nested_table, self.nested_scales, self.nested_offset) if self.is_nested else None
        return Packed(self.format, self.words, self.scales, self.group, self.block_rows, self.table, nested, self.zeros)


class PackedLinear(PackedWeight):
    like: torch.Tensor

    def __init__(self, packed: Packed, bias: nn.Parameter | None, dtype: torch.dtype) -> None:
        super().__init__(packed)
        self.out_features, self.in_features = packed.shape
        self.bias = bias
        self.register_buffer("like", packed.words.new_empty(0, dtype=dtype))  # It follows into a higher precision.

    @property
    def weight(self) -> torch.Tensor:
        return self.packed.dequantize(self.like.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return nn.functional.linear(x, self.packed.dequantize(x.dtype), bias)


def _frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)

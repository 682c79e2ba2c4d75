"""What GPTQ and AWQ share: 4-bit codes, with a scale and a zero point for each group of inputs."""

from typing import Any

import torch
from torch import nn

from hotlap.hf.checkpoints.views import KeptPacked, NotAsStored
from hotlap.hf.compat import skip_initialization
from hotlap.kernels.packed import WEIGHTS_PER_WORD, Packed
from hotlap.layers.packed import PackedLinear

PER_WORD = WEIGHTS_PER_WORD["int4"]


class GroupedLinear(nn.Linear, KeptPacked):
    """Its state dict has the checkpoint's names and shapes."""

    def __init__(self, dense: nn.Linear, config: Any, words: tuple[int, int]) -> None:
        """It takes the sizes and the bias of `dense`, and is left to be filled. `words` is the shape of its codes."""
        nn.Module.__init__(self)
        self.out_features, self.in_features = dense.weight.shape
        self.group = self.in_features if config.group_size == -1 else config.group_size
        groups = -(-self.in_features // self.group)
        self.qweight = blank(dense, torch.int32, *words)
        self.qzeros = blank(dense, torch.int32, groups, self.out_features // PER_WORD)
        self.scales = blank(dense, torch.float16, groups, self.out_features)
        self.bias = dense.bias
        skip_initialization(self)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """The codes, because PEFT looks for one. It would merge an adapter into a dequantised copy, and lose it."""
        return self.qweight

    def arrange(self) -> None:
        """Once it is filled, put its tensors into the order that the kernels read."""
        raise NotImplementedError

    def packed(self) -> Packed:
        raise NotImplementedError

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return PackedLinear(self.packed(), self.bias, x.dtype).forward(x)


def blank(dense: nn.Linear, dtype: torch.dtype, *shape: int) -> nn.Parameter:
    return nn.Parameter(dense.weight.new_empty(shape, dtype=dtype), requires_grad=False)


def read(layer: Any, dtype: torch.dtype) -> PackedLinear | None:
    if isinstance(layer, GroupedLinear) and type(layer).forward is GroupedLinear.forward:
        return PackedLinear(layer.packed(), layer.bias, dtype)
    if "qweight" in layer._parameters | layer._buffers:
        raise NotAsStored(f"is gptqmodel's {type(layer).__name__}")
    return None

"""gpt-oss's experts in MXFP4. transformers never holds them as its checkpoints do, so `loading.py` brings a layer."""

from typing import Any

import torch
from torch import nn

from hotlap.hf.checkpoints.views import NotAsStored, is_class, packed_view

GROUP = 32


class Mxfp4Experts(nn.Module):
    """Its parameters have the checkpoint's names and shapes."""

    def __init__(self, dense: Any) -> None:
        """It takes the sizes, the biases and the gate of a GptOssExperts, and is left to be filled."""
        super().__init__()
        self.alpha = dense.alpha
        self.limit = dense.limit
        for name in ("gate_up_proj", "down_proj"):
            weight = getattr(dense, name)
            num_experts, inputs, outputs = weight.shape
            groups = num_experts, outputs, inputs // GROUP
            for part, shape in (("blocks", (*groups, GROUP // 2)), ("scales", groups)):
                empty = weight.new_empty(shape, dtype=torch.uint8)
                self.register_parameter(f"{name}_{part}", nn.Parameter(empty, requires_grad=False))
            self.register_parameter(f"{name}_bias", getattr(dense, f"{name}_bias"))

    def forward(self, hidden: torch.Tensor, indices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return _experts(self)(hidden, indices, weights)  # type: ignore[no-any-return]


def read(layer: Any, dtype: torch.dtype) -> nn.Module | None:
    if is_class(layer, "transformers", "Mxfp4GptOssExperts"):
        raise NotAsStored("holds MXFP4 weights that were rearranged for kernels from the Hub")
    return _experts(layer) if type(layer) is Mxfp4Experts else None


def _experts(layer: Mxfp4Experts) -> nn.Module:
    # These need Triton, which a CPU's PyTorch may lack.
    from hotlap.kernels.activation import Activation
    from hotlap.kernels.experts import Experts, Stack
    from hotlap.layers.quantized_experts import PackedExperts
    from hotlap.models.reader import number

    def stack(name: str) -> Stack:
        blocks, scales, bias = (getattr(layer, f"{name}_{part}") for part in ("blocks", "scales", "bias"))
        return Stack(packed_view("mxfp4", blocks, scales, (*bias.shape, scales.shape[-1] * GROUP), GROUP), bias)

    activation = Activation("clamped_silu", number(layer.limit), number(layer.alpha))
    return PackedExperts(Experts(stack("gate_up_proj"), stack("down_proj"), activation, interleaved=True))

"""GPTQ's symmetric 4 bits, which are the transpose of hotlap's int4. `loading.py` brings the layer."""

from typing import Any

import torch
from torch import nn

from hotlap.errors import Unsupported
from hotlap.hf.checkpoints.views import NotAsStored, packed_view
from hotlap.kernels.packed import WEIGHTS_PER_WORD, Packed
from hotlap.layers.packed import PackedLinear

PER_WORD = WEIGHTS_PER_WORD["int4"]
# By `checkpoint_format`: a byte with two zero points of 8. The first version stores them less one.
MIDDLE_ZEROS = {"gptq": 0x77, "gptq_v2": 0x88}


class GptqLinear(nn.Linear):
    """Its parameters have the checkpoint's names and shapes."""

    def __init__(self, dense: nn.Linear, group: int) -> None:
        """It takes the sizes and the bias of `dense`, and is left to be filled."""
        nn.Module.__init__(self)
        self.out_features, self.in_features = outputs, inputs = dense.weight.shape
        self.group = inputs if group == -1 else group
        groups = -(-inputs // self.group)

        def empty(dtype: torch.dtype, *shape: int) -> nn.Parameter:
            return nn.Parameter(dense.weight.new_empty(shape, dtype=dtype), requires_grad=False)

        self.qweight = empty(torch.int32, inputs // PER_WORD, outputs)
        self.qzeros = empty(torch.int32, groups, outputs // PER_WORD)
        self.scales = empty(torch.float16, groups, outputs)
        self.g_idx = empty(torch.int32, inputs)
        self.bias = dense.bias

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """The codes, because PEFT looks for one. It would merge an adapter into a dequantised copy, and lose it."""
        return self.qweight

    def arrange(self, middle_zeros: int) -> None:
        """Once it is filled. The shapes stay, and each output's weights become neighbours in memory."""
        in_order = torch.arange(self.in_features, device=self.g_idx.device) // self.group
        if not (self.qzeros.view(torch.uint8) == middle_zeros).all() or not (self.g_idx == in_order).all():
            raise Unsupported("has zero points, or groups in activation order")
        for tensor in (self.qweight, self.scales):
            tensor.data = tensor.data.T.contiguous().T
        _packed(self)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return PackedLinear(_packed(self), self.bias, x.dtype).forward(x)


def variant_of(stored: dict[str, Any]) -> str | None:
    """What in a checkpoint's `quantization_config` is not known, if anything."""
    known = {"bits": 4, "sym": True, "desc_act": False, "lm_head": False, "pack_dtype": "int32"}
    unknown = [key for key, value in known.items() if stored.get(key, value) != value]
    unknown += [key for key in ("dynamic", "modules_in_block_to_quantize") if stored.get(key)]
    unknown += [key for key in ("checkpoint_format", "format") if stored.get(key, "gptq") not in MIDDLE_ZEROS]
    return f"{unknown[0]}={stored[unknown[0]]}" if unknown else None


def read(layer: Any, dtype: torch.dtype) -> PackedLinear | None:
    if type(layer) is GptqLinear:
        return PackedLinear(_packed(layer), layer.bias, dtype)
    if "qweight" in layer._parameters | layer._buffers:
        raise NotAsStored(f"is gptqmodel's {type(layer).__name__}")
    return None


def _packed(layer: GptqLinear) -> Packed:
    return packed_view("int4", layer.qweight.T, layer.scales.T, (layer.out_features, layer.in_features), layer.group)

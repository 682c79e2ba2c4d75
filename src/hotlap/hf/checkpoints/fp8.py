"""transformers' own FP8 layers, with a scale for each block of weights, or for all of them."""

from typing import Any

import torch
from torch import nn

from hotlap.errors import Unsupported
from hotlap.hf.checkpoints.views import EVERY_ROW, is_class, packed_view
from hotlap.kernels.packed import Packed
from hotlap.layers.packed import PackedLinear

_GATE_OPTIONS = ("swiglu_alpha", "swiglu_limit", "limit", "gate_softcap")


def read(layer: Any, dtype: torch.dtype) -> nn.Module | None:
    if is_class(layer, "transformers", "FP8Linear") or is_class(layer, "hotlap", "UnpackingFP8Linear"):
        return linear(layer, dtype)
    if is_class(layer, "transformers", "FP8Experts") or is_class(layer, "hotlap", "UnpackingFP8Experts"):
        return experts(layer)
    return None


def linear(layer: Any, dtype: torch.dtype) -> PackedLinear:
    """The rounding of inputs to FP8 is left out, which only brings the results closer to the original model's."""
    return PackedLinear(_packed(layer, "weight"), layer.bias, dtype)


def experts(layer: Any) -> nn.Module:
    # These need Triton, which a CPU's PyTorch may lack.
    from hotlap.kernels.experts import Experts, Stack
    from hotlap.layers.quantized_experts import PackedExperts
    from hotlap.models.reader import activation

    if not layer.has_gate or any(getattr(layer, name, None) is not None for name in _GATE_OPTIONS):
        raise Unsupported("has FP8 experts without a plain gate")
    gate_up = Stack(_packed(layer, "gate_up_proj"))
    down = Stack(_packed(layer, "down_proj"))
    return PackedExperts(Experts(gate_up, down, activation(layer.act_fn)))


def _packed(layer: Any, name: str) -> Packed:
    codes = getattr(layer, name)
    if codes.dtype != torch.float8_e4m3fn:
        raise Unsupported(f"has weights in {codes.dtype}")
    block_rows, group = layer.block_size or (EVERY_ROW, codes.shape[-1])
    return packed_view("fp8", codes, getattr(layer, f"{name}_scale_inv"), codes.shape, group, block_rows)

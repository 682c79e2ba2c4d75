"""Reads PEFT's LoRA layers, without importing PEFT."""

from typing import Any

from hotlap.errors import Unsupported
from hotlap.kernels.low_rank import LowRank

LARGEST_RANK = 256


def is_lora(module: Any) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def adapts_a_parameter(module: Any) -> bool:
    """As PEFT does for experts and routers, which have no linear layers."""
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "ParamWrapper")


def active_adapter(layer: Any) -> LowRank | None:
    """What the layer adds to its base layer's output right now."""
    if layer.disable_adapters and layer.merged:
        raise Unsupported("an adapter is disabled, but still merged")
    names = [] if layer.disable_adapters or layer.merged else [n for n in layer.active_adapters if n in layer.lora_A]
    if not names:
        return None
    if len(names) > 1:
        raise Unsupported("several adapters are active in one layer")
    down, up = layer.lora_A[names[0]], layer.lora_B[names[0]]
    if names[0] in layer.lora_variant or up.bias is not None or len(down.weight) > LARGEST_RANK:
        raise Unsupported(f"the adapter is not plain LoRA of rank {LARGEST_RANK} or less")
    if not (down.weight.is_contiguous() and up.weight.is_contiguous()):
        raise Unsupported("the adapter's weights are not contiguous")
    return LowRank(down.weight, up.weight, float(layer.scaling[names[0]]))

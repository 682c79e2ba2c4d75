"""A twin of a model whose linear layers and experts are quantised. The model itself is left as it is."""

import functools
import math
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hotlap.errors import HotlapError, Unsupported
from hotlap.hf import compat
from hotlap.hf.experts import experts_of
from hotlap.layers.quantized import FORMATS, QuantizedLinear, head_format
from hotlap.torch_compat import num_edits, with_children

LINEAR = (nn.Linear, Conv1D)


def check_format(name: object, keep_original: object = True) -> None:
    if not isinstance(keep_original, bool):
        raise HotlapError(f"keep_original={keep_original!r}: expected True or False")
    if name is None and not keep_original:
        raise HotlapError("keep_original=False needs `quantize`, because other weights must replace the originals")
    if name is not None and not (isinstance(name, str) and name in FORMATS):
        raise HotlapError(f"quantize={name!r}: choose from {', '.join(FORMATS)}, or leave it out")


class Quantized:
    def __init__(self, model: Any, name: str) -> None:
        layers = formats_for(model, name)
        if not layers:
            raise Unsupported("the model has no linear layers to quantise")
        self.sources = [weight for layer in layers for weight in matrices_of(layer).values()]
        self.twin: Any = _twin_of(model, {layer: quantized(layer, own) for layer, own in layers.items()})
        self.seen = self._look()

    @property
    def is_stale(self) -> bool:
        """PyTorch counts edits in place, but not those through `.data`. So this reads all weights, as one step does."""
        return self._look() != self.seen

    def _look(self) -> object:
        versions = [num_edits(weight) for weight in self.sources if not weight.is_inference()]
        return versions, torch.stack([_checksum(weight.detach().reshape(-1)) for weight in self.sources]).tolist()


def quantizable(model: Any) -> list[nn.Module]:
    """The linear layers and experts that text passes through. An encoder of images runs only once in a call."""
    return list(dict.fromkeys(layer for root in compat.text_parts(model) for layer in _quantizable_in(root)))


def has_adapted_experts(model: Any) -> bool:
    """They are not `quantizable`, though they are most of the model. "all-linear" includes them."""
    return any(map(compat.is_adapter, experts_of(model)))


def formats_for(model: Any, name: str) -> dict[nn.Module, str]:
    """The format that each of the `quantizable` layers gets."""
    head = model.get_output_embeddings()
    in_head = set() if head is None else set(head.modules())
    return {layer: head_format(name) if layer in in_head else name for layer in quantizable(model)}


def matrices_of(layer: Any) -> dict[str, torch.Tensor]:
    """The parameters that `quantized` rounds."""
    names = ("weight",) if type(layer) in LINEAR else ("gate_up_proj", "down_proj")
    return {name: getattr(layer, name) for name in names}


def quantized(layer: Any, name: str) -> nn.Module:
    """What stands in for one of the `quantizable` layers."""
    if type(layer) in LINEAR:
        return QuantizedLinear(layer.weight.T if type(layer) is Conv1D else layer.weight, layer.bias, name)
    from hotlap.layers.quantized_experts import QuantizedExperts
    from hotlap.models.experts import read_experts

    return QuantizedExperts(read_experts(layer), name)


def quantized_bytes(layer: Any, name: str) -> int:
    """Of the codes and scales that `quantized` would make. The layer may be on the meta device."""
    if type(layer) in LINEAR:
        weights: list[Any] = [layer.weight.T if type(layer) is Conv1D else layer.weight]
    else:
        from hotlap.models.experts import read_experts

        experts = read_experts(layer)
        weights = [experts.gate_up.weight, experts.down.weight]
    return sum(math.prod(weight.shape[:-1]) * _row_bytes(weight.shape[-1], name) for weight in weights)


@functools.cache
def _row_bytes(inputs: int, name: str) -> int:
    return sum(part.nbytes for part in QuantizedLinear(torch.zeros(1, inputs, device="cpu"), None, name).parameters())


def _quantizable_in(module: Any) -> Iterator[nn.Module]:
    if (type(module) in LINEAR and module.weight.numel()) or _is_known_experts(module):
        yield module
        return
    if type(module).__name__.endswith("Router"):  # It is small, and a rounded one would choose other experts.
        return
    is_adapter = compat.is_adapter(module)
    if is_adapter and hasattr(module, "parameter_name"):  # It adds to the weights themselves.
        return
    # DoRA would transpose the weight, which the twin holds the other way round.
    if getattr(module, "lora_variant", None) and type(module._modules.get("base_layer")) is Conv1D:
        return
    for name, child in module.named_children():
        if not is_adapter or name == "base_layer":
            yield from _quantizable_in(child)


def _is_known_experts(module: Any) -> bool:
    """Only those that the kernels can read."""
    if not type(module).__name__.endswith("Experts") or find_spec("triton") is None:
        return False
    from hotlap.models.experts import is_experts, read_experts

    try:
        read_experts(module)
    except Unsupported:
        return False
    return is_experts(module)


def _twin_of(module: Any, stand_ins: dict[nn.Module, nn.Module]) -> Any:
    """Whatever has no quantised layer in it is shared."""
    if module in stand_ins:
        return stand_ins[module]
    children = {name: None if child is None else _twin_of(child, stand_ins) for name, child in module._modules.items()}
    return with_children(module, children)


def _checksum(flat: torch.Tensor) -> torch.Tensor:
    aligned = flat.nbytes % 8 == 0 and flat.storage_offset() * flat.element_size() % 8 == 0
    return flat.view(torch.int64 if aligned else torch.uint8).sum()

"""A twin of a model whose linear layers and experts hold one byte per weight. The model itself is left as it is."""

import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hotlap.errors import HotlapError, Unsupported
from hotlap.hf import compat
from hotlap.layers.quantized import FORMATS, QuantizedLinear
from hotlap.torch_compat import num_edits


def check_format(name: object) -> None:
    if name is not None and not (isinstance(name, str) and name in FORMATS):
        raise HotlapError(f"quantize={name!r}: choose from {', '.join(FORMATS)}, or leave it out")


class Quantized:
    def __init__(self, model: Any, name: str) -> None:
        self.sources: list[torch.Tensor] = []
        self.twin: Any = self._twin_of(model, name)
        if not self.sources:
            raise Unsupported("the model has no linear layers to quantise")
        self.seen = self._look()

    @property
    def is_stale(self) -> bool:
        """PyTorch counts edits in place, but not those through `.data`. So this reads all weights, as one step does."""
        return self._look() != self.seen

    def _look(self) -> object:
        versions = [num_edits(weight) for weight in self.sources if not weight.is_inference()]
        return versions, torch.stack([_checksum(weight.detach().reshape(-1)) for weight in self.sources]).tolist()

    def _twin_of(self, module: Any, kind: str) -> Any:
        """Whatever has no linear layer in it is shared."""
        if type(module) in (nn.Linear, Conv1D) and module.weight.numel():
            self.sources.append(module.weight)
            weight = module.weight.T if type(module) is Conv1D else module.weight
            return QuantizedLinear(weight, module.bias, kind)
        if (experts := _quantized_experts(module, kind)) is not None:
            self.sources += [module.gate_up_proj, module.down_proj]
            return experts
        if type(module).__name__.endswith("Router"):  # It is small, and a rounded one would choose other experts.
            return module
        if compat.is_adapter(module) and hasattr(module, "parameter_name"):  # It adds to the weights themselves.
            return module
        # DoRA would transpose the weight, which the twin holds the other way round.
        if getattr(module, "lora_variant", None) and type(module._modules.get("base_layer")) is Conv1D:
            return module
        is_adapter = compat.is_adapter(module)
        children = {
            name: child if child is None or (is_adapter and name != "base_layer") else self._twin_of(child, kind)
            for name, child in module._modules.items()
        }
        if all(child is module._modules[name] for name, child in children.items()):
            return module
        twin = copy.copy(module)
        twin._modules = children
        return twin


def _quantized_experts(module: Any, kind: str) -> nn.Module | None:
    """Only those that the kernels can read."""
    if not type(module).__name__.endswith("Experts") or find_spec("triton") is None:
        return None
    from hotlap.layers.quantized_experts import QuantizedExperts
    from hotlap.models.experts import read_experts

    try:
        return QuantizedExperts(read_experts(module), kind)
    except Unsupported:
        return None


def _checksum(flat: torch.Tensor) -> torch.Tensor:
    aligned = flat.nbytes % 8 == 0 and flat.storage_offset() * flat.element_size() % 8 == 0
    return flat.view(torch.int64 if aligned else torch.uint8).sum()

"""Gives a quantised layer the state dict of the layer that it replaced, so that checkpoints stay ordinary ones."""

import copy
import functools
from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers.pytorch_utils import Conv1D

from hotlap.llm.quantize import LINEAR, quantized

_ATTRIBUTE = "_hotlap_original"
_PART_OF = {"weight": "", "gate_up_proj": "gate_up.", "down_proj": "down."}  # the stand-in's, that holds each matrix


class Original:
    """A layer without its weights, and the format that they were quantised to."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        empty = {key: nn.Parameter(torch.empty_like(one, device="meta")) for key, one in layer.named_parameters()}
        self.layer = with_parameters(layer, empty)
        self.shapes = {key: weight.shape for key, weight in empty.items()}
        self.format = name


def keep_original_state(stand_in: nn.Module, layer: nn.Module, name: str) -> None:
    original = vars(stand_in)[_ATTRIBUTE] = Original(layer, name)
    if type(layer) not in LINEAR:  # `save_pretrained` may ask `get_parameter` for the shapes of experts.
        vars(stand_in).update(original.layer.named_parameters())
    stand_in.register_state_dict_post_hook(_write)
    stand_in.register_load_state_dict_pre_hook(_read)


def load_as_tied(model: nn.Module) -> RemovableHandle:
    """Call it before untying. A checkpoint has only one of the names of a tied weight, and that is to fill them all."""
    names = defaultdict(list)
    for name, weight in model.named_parameters(remove_duplicate=False):
        names[weight].append(name)
    ties = [tie for tie in names.values() if len(tie) > 1]
    return model.register_load_state_dict_pre_hook(functools.partial(_fill_ties, ties))


def _fill_ties(ties: list[list[str]], _: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
    for tie in ties:
        if given := [state[prefix + name] for name in tie if prefix + name in state]:
            for name in tie:
                state.setdefault(prefix + name, given[0])


def with_parameters(layer: nn.Module, parameters: dict[str, nn.Parameter]) -> nn.Module:
    """A copy of the layer in which these replace its own."""
    twin = copy.copy(layer)
    twin._parameters = layer._parameters | parameters
    return twin


def original_shapes(module: nn.Module, prefix: str = "") -> dict[str, torch.Size]:
    """Of all parameters, as they are or were before quantising."""
    if original := vars(module).get(_ATTRIBUTE):
        return {prefix + name: shape for name, shape in original.shapes.items()}
    shapes = {prefix + name: weight.shape for name, weight in module.named_parameters(recurse=False)}
    for name, child in module._modules.items():
        if child is not None:
            shapes |= original_shapes(child, f"{prefix}{name}.")
    return shapes


def _write(stand_in: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """The weights go to the CPU, because the device may have no room for them."""
    for key in [key for key in state if key.startswith(prefix)]:
        del state[key]
    state.update({prefix + name: weight.detach().cpu().contiguous() for name, weight in _dequantized(stand_in).items()})


def _read(
    stand_in: Any, state: dict[str, Any], prefix: str, _: Any, __: bool, missing: list[str], ___: Any, errors: list[str]
) -> None:
    original: Original = vars(stand_in)[_ATTRIBUTE]
    given = {}
    for name, shape in original.shapes.items():
        if (weight := state.pop(prefix + name, None)) is None:
            missing.append(prefix + name)
        elif weight.shape != shape:
            errors.append(f"size mismatch for {prefix}{name}: expected {list(shape)}, and got {list(weight.shape)}")
        else:
            given[name] = weight
    tensors = _requantized(stand_in, given) if given else _tensors_of(stand_in)
    state.update({prefix + name: one for name, one in tensors.items()})


def _requantized(stand_in: Any, given: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A matrix that stays the same keeps its codes, because each rounding would add to the error."""
    original: Original = vars(stand_in)[_ATTRIBUTE]
    now = _dequantized(stand_in)
    weights = {name: nn.Parameter(given.get(name, one).detach().to(one).contiguous()) for name, one in now.items()}
    tensors = _tensors_of(quantized(with_parameters(original.layer, weights), original.format))
    for name, part in _PART_OF.items():
        if name in now and torch.equal(weights[name], now[name]):
            tensors |= {key: stand_in.get_parameter(key) for key in (part + "codes", part + "scale")}
    return tensors


def _tensors_of(layer: nn.Module) -> dict[str, torch.Tensor]:
    return dict(chain(layer.named_parameters(), layer.named_buffers()))


@torch.no_grad()
def _dequantized(stand_in: Any) -> dict[str, torch.Tensor]:
    """By the original's names, and in its layout."""
    original = vars(stand_in)[_ATTRIBUTE].layer
    if type(original) in LINEAR:
        found = {"weight": stand_in.weight.T if type(original) is Conv1D else stand_in.weight, "bias": stand_in.bias}
    else:
        from hotlap.layers.quantized_experts import expert_weight  # It needs Triton.

        found = {}
        for name, part in (("gate_up_proj", stand_in.gate_up), ("down_proj", stand_in.down)):
            weights = torch.empty_like(getattr(original, name), dtype=part.like.dtype, device=part.codes.device)
            for expert, matrix in enumerate(weights.mT if stand_in.interleaved else weights):
                matrix.copy_(expert_weight(part.stack, expert, torch.float32))
            found |= {name: weights, f"{name}_bias": part.bias}
    return {name: weight for name, weight in found.items() if weight is not None}

"""Replaces a model's own layers by quantised ones, so that the original weights can be freed."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import torch
from torch import nn

from hotlap.engine.mode import inference
from hotlap.errors import HotlapError, Unsupported
from hotlap.hf import compat
from hotlap.hf.experts import with_experts_by
from hotlap.hf.forward import Forward
from hotlap.llm.original_state import keep_original_state, load_as_tied, with_parameters
from hotlap.llm.quantize import formats_for, quantizable, quantized
from hotlap.llm.reference_run import random_prompt
from hotlap.tuning.reference import reference_dtype, upcast
from hotlap.tuning.verify import relative_error

PROMPT_TOKENS = 128
COMPARED_TOKENS = 32  # the prompt's last ones
_ATTRIBUTE = "_hotlap_rounding"
_UNLOAD = "unload_and_optionally_merge_module"  # which some of PEFT's layers have in place of `merge`


class Rounding:
    """What quantising did to the logits. A model without its originals carries it: it cannot be measured again."""

    def __init__(self, name: str, before: torch.Tensor, after: torch.Tensor) -> None:
        self.format = name
        self.logit_change = relative_error([after], [before])
        self.same_top_token = (after.argmax(-1) == before.argmax(-1)).float().mean().item()


class Place(NamedTuple):
    parent: nn.Module
    name: str


def rounding_of(model: Any) -> Rounding | None:
    """Of a model that has been quantised in place."""
    return vars(model).get(_ATTRIBUTE)


def quantize_in_place(
    model: Any, name: str, device: torch.device | None = None, undo: contextlib.ExitStack | None = None
) -> None:
    """The model ends up on `device`, where only one block's original weights are at any time.

    `undo` holds the originals, and puts them back when it is closed. Without it, each is let go as it is replaced.
    """
    if getattr(model.config, "quantization_config", None):
        raise Unsupported("its checkpoint is quantised already")
    device = device or model.device
    places = _places(model)
    if not places:
        raise Unsupported("the model has no linear layers to quantise")

    def assign(table: dict[str, Any], key: str, value: Any) -> None:
        if undo is not None and key in table:
            undo.callback(table.__setitem__, key, table[key])
        elif undo is not None:
            undo.callback(table.pop, key, None)
        table[key] = value

    tied = load_as_tied(model)
    if undo is not None:
        undo.callback(tied.remove)
    with inference(device):
        if model.device != device:
            _move_the_rest(model, places, device)
        ids = random_prompt(model, min(PROMPT_TOKENS, compat.positions_of(model.config)), [0])["input_ids"].to(device)
        before = _logits(model, ids)
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "tie_word_embeddings", False):  # The head is rounded, and the embedding is not.
                assign(vars(config), "tie_word_embeddings", False)
                assign(vars(model), "all_tied_weights_keys", {})
        if any(compat.is_adapter(parent) for found in places.values() for parent, _ in found):
            for adapter in filter(compat.can_be_disabled, model.modules()):
                for method, refusal in _refusals(adapter).items():
                    assign(vars(adapter), method, refusal)
        formats = formats_for(model, name)
        while formats:
            layer, own = formats.popitem()
            stand_in = quantized(_on_device(layer, device), own).train(layer.training)
            keep_original_state(stand_in, layer, own)
            for parent, child in places.pop(layer):
                assign(parent._modules, child, stand_in)
        assign(vars(model), _ATTRIBUTE, Rounding(name, before, _logits(model, ids)))


def _places(model: Any) -> dict[nn.Module, list[Place]]:
    places: dict[nn.Module, list[Place]] = {layer: [] for layer in quantizable(model)}
    for parent in model.modules():
        for name, child in parent._modules.items():
            if child in places:
                places[child].append(Place(parent, name))
    return places


def _move_the_rest(model: Any, places: dict[nn.Module, list[Place]], device: torch.device) -> None:
    with contextlib.ExitStack() as restore:
        for layer, found in places.items():
            for parent, name in found:
                restore.callback(setattr, parent, name, layer)
                setattr(parent, name, None)
        model.to(device)


def _on_device(layer: nn.Module, device: torch.device) -> nn.Module:
    moved = {
        name: nn.Parameter(weight.to(device), weight.requires_grad)
        for name, weight in layer.named_parameters(recurse=False)
        if weight.device != device
    }
    return with_parameters(layer, moved)


def _logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """In the reference's precision, which keeps rounding out of the comparison."""
    twin = with_experts_by(model, "eager")
    dtype = reference_dtype(model.dtype, ids.device)
    with upcast(twin, dtype) if dtype else contextlib.nullcontext():
        for block in _blocks_elsewhere(twin, ids.device):
            _visit_while_called(block, ids.device)
        return Forward(twin).span(ids, 0, ids.new_zeros(1), False, None, COMPARED_TOKENS).float()


def _blocks_elsewhere(module: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """A block of a list moves whole, because it may read a child's weights without calling it."""
    for child in module.children():
        if all(weight.device == device for weight in child.parameters()):
            continue
        if isinstance(module, nn.ModuleList) or any(one.device != device for one in child.parameters(recurse=False)):
            yield child
        else:
            yield from _blocks_elsewhere(child, device)


def _visit_while_called(block: nn.Module, device: torch.device) -> None:
    """Its hooks run around all others."""
    homes = [(layer, name, weight) for layer in block.modules() for name, weight in layer._parameters.items()]

    def arrive(*_: Any) -> None:
        for layer, name, weight in homes:
            layer._parameters[name] = None if weight is None else nn.Parameter(weight.to(device), requires_grad=False)

    def leave(*_: Any) -> None:
        for layer, name, weight in homes:
            layer._parameters[name] = weight

    block.register_forward_pre_hook(arrive, prepend=True)
    block.register_forward_hook(leave)


def _refusals(adapter: nn.Module) -> dict[str, Any]:
    """PEFT would merge into a dequantised copy. It goes layer by layer, so those that could merge refuse too."""
    methods = {"merge": _refuse_merging, "unmerge": _refuse_merging, _UNLOAD: functools.partial(_unload, adapter)}
    return {name: method for name, method in methods.items() if hasattr(type(adapter), name)}


def _unload(adapter: nn.Module, merge: bool, *args: Any, **kwargs: Any) -> Any:
    if merge:
        _refuse_merging()
    return getattr(type(adapter), _UNLOAD)(adapter, merge, *args, **kwargs)


def _refuse_merging(*_: Any, **__: Any) -> NoReturn:
    raise HotlapError(
        "an adapter cannot be merged into quantised weights, or out of them: do that before keep_original=False"
    )

"""Whether a model can take the fast path as it is now, and whether it has changed since a step was built for it."""

import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from hotlap.errors import Unsupported
from hotlap.hf import compat
from hotlap.modules.dicts import watch_dicts
from hotlap.tuning.attach import is_replaced
from hotlap.tuning.hooks import GLOBAL_HOOKS, has_global_hooks, has_user_hooks


@dataclass(frozen=True)
class Condition:
    verified: Hashable  # If this changes, the tuning no longer applies.
    adapters: Hashable  # If this changes, the winner has to be verified again.
    bound: Hashable  # If this changes, steps that hold on to addresses and constants have to be built again.


class Glance:
    """Tells in a twentieth of `examine`'s time that its answer would still be the same. It runs before every call."""

    def __init__(self, model: Any) -> None:
        self.modules = list(model.modules())
        own = [
            (vars(m), m._parameters, m._buffers, m._modules, m._forward_hooks, m._forward_pre_hooks)
            for m in self.modules
        ]
        self.dicts_are_unchanged = watch_dicts([*GLOBAL_HOOKS, vars(model.config), *chain.from_iterable(own)])
        self.adapters = [module for module in self.modules if compat.adapter_state(module) is not None]
        self.tensors = [*model.parameters(), *model.buffers()]
        self.seen = self._look()

    def sees_no_change(self) -> bool:
        return self.dicts_are_unchanged() and self._look() == self.seen

    def _look(self) -> object:
        return (
            list(map(type, self.modules)),
            list(map(torch.Tensor.data_ptr, self.tensors)),
            list(map(torch.Tensor.numel, self.tensors)),
            list(map(compat.adapter_state, self.adapters)),
            type(self.modules[0]).generate,
            compat.foreign_loop_method(self.modules[0]),
        )


def examine(model: Any, *, tuned: bool = False) -> Condition:
    """Raise `Unsupported` for a model that only the stock code runs correctly."""
    _check_methods(model, tuned)
    if getattr(model, "hf_quantizer", None) is not None:
        raise Unsupported("the model is quantised by another library")
    if compat.has_generation_settings(model.config):
        raise Unsupported("model.config holds settings that belong in model.generation_config")
    if has_global_hooks():
        raise Unsupported("forward hooks are registered for all modules")

    # Index 0 is for the model's own parts, and 1 for those of adapters.
    kinds: tuple[list[type], ...] = ([], [])
    formats: tuple[set[tuple[torch.device, torch.dtype]], ...] = (set(), set())
    bound: list[Hashable] = [getattr(model.config, "sliding_window", None)]
    stack = [(model, False)]
    while stack:  # This is several times faster than `modules()`.
        module, added = stack.pop()
        adapter = compat.adapter_state(module)
        added |= adapter is not None
        _check_module(module, added)
        stack += [
            (child, added and name != "base_layer") for name, child in module._modules.items() if child is not None
        ]
        kinds[added].append(type(module))
        bound.append(adapter or (module.__dict__.get("scaling"), module.__dict__.get("variance_epsilon")))
        for weight in module._parameters.values():
            if weight is not None:
                formats[added].add((weight.device, weight.dtype))
                bound.append((weight.data_ptr(), weight.shape))
        if not compat.replaces_its_frequencies(module):
            bound += [buffer.data_ptr() for buffer in module._buffers.values() if buffer is not None]
    if len({device for device, _ in formats[0] | formats[1]}) > 1:
        raise Unsupported("the model is spread over several devices")
    own, adapters = ((tuple(kinds[index]), frozenset(formats[index])) for index in (0, 1))
    return Condition((own, model.config._attn_implementation), adapters, tuple(bound))


def _check_methods(model: Any, tuned: bool) -> None:
    if type(model).generate is not GenerationMixin.generate:
        raise Unsupported("the model has a generate() of its own")
    if name := compat.foreign_loop_method(model):
        raise Unsupported(f"the model has a {name} of its own")
    for name in vars(model):  # PEFT's prompt tuning works this way.
        is_method = inspect.isfunction(getattr(type(model), name, None))
        if is_method and is_replaced(model, name) and not (tuned and name == "generate"):
            raise Unsupported(f"the model's {name} was replaced")


def _check_module(module: nn.Module, added: bool) -> None:
    if has_user_hooks(module):
        raise Unsupported(f"a {type(module).__name__} has a forward hook")
    if "forward" in module.__dict__:
        raise Unsupported(f"the forward of a {type(module).__name__} was replaced, as happens with offloading")
    # Resizing the vocabulary and adding an adapter make new modules, which start in training mode.
    if module.training and (isinstance(module, nn.Dropout) if added else type(module) not in (nn.Linear, nn.Embedding)):
        raise Unsupported("the model is in training mode: call model.eval()")

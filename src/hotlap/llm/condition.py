"""Whether a model can take the fast path as it is now, and whether it has changed since a step was built for it."""

import functools
import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin

from hotlap.errors import Unsupported
from hotlap.llm import compat
from hotlap.tuning.attach import Override


@dataclass(frozen=True)
class Condition:
    verified: Hashable  # If this changes, what was verified is no longer what would run.
    bound: Hashable  # If this changes, steps that hold on to addresses have to be built again.


def examine(model: Any) -> Condition:
    """Raise `Unsupported` for a model that only the stock code runs correctly. This runs before every call."""
    if type(model).generate is not GenerationMixin.generate:
        raise Unsupported("the model has a generate() of its own")
    for name, value in vars(model).items():  # PEFT's prompt tuning works this way.
        own = getattr(type(model), name, None)
        if inspect.isfunction(own) and not isinstance(value, Override) and not _calls(value, own):
            raise Unsupported(f"the model's {name} was replaced")
    if getattr(model, "hf_quantizer", None) is not None:
        raise Unsupported("the model is quantised by another library")
    if compat.has_global_hooks():
        raise Unsupported("forward hooks are registered for all modules")

    kinds: list[type] = []
    formats: set[tuple[torch.device, torch.dtype]] = set()
    bound: list[Hashable] = []
    modules = [model]
    for module in modules:  # The list grows as it is walked, which is several times faster than `modules()`.
        modules += filter(lambda child: child is not None, module._modules.values())
        if compat.has_user_hooks(module):
            raise Unsupported(f"a {type(module).__name__} has a forward hook")
        if "forward" in module.__dict__:
            raise Unsupported(f"the forward of a {type(module).__name__} was replaced, as happens with offloading")
        if module.training and type(module) not in (nn.Linear, nn.Embedding):  # Resizing makes new ones of these.
            raise Unsupported("the model is in training mode: call model.eval()")
        kinds.append(type(module))
        bound.append(compat.adapter_state(module))
        for weight in module._parameters.values():
            if weight is not None:
                formats.add((weight.device, weight.dtype))
                bound.append((weight.data_ptr(), weight.shape))
        bound += [buffer.data_ptr() for buffer in module._buffers.values() if buffer is not None]
    if len({device for device, _ in formats}) > 1:
        raise Unsupported("the model is spread over several devices")
    return Condition((tuple(kinds), frozenset(formats), model.config._attn_implementation), tuple(bound))


def _calls(method: Any, function: Any) -> bool:
    """A copy of a tuned model has its own generate() as a partial."""
    return (method.func if isinstance(method, functools.partial) else getattr(method, "__func__", None)) is function

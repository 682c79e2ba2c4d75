"""Notices when a module is no longer the one that was verified. A quick look runs in every tuned call."""

import enum
import operator
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from itertools import chain
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from hotlap.errors import Unsupported
from hotlap.modules.dicts import watch_dicts
from hotlap.modules.state import BOOKKEEPING
from hotlap.tuning.attach import Override, is_replaced
from hotlap.tuning.hooks import GLOBAL_HOOKS, has_user_hooks

PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype)
_SAMPLED_BYTES = 16
_edits = operator.attrgetter("_version")
_fp32_precision = torch._C._get_fp32_precision_getter  # What torch.backends calls, ten times as slowly.


@dataclass(frozen=True)
class Condition:
    settings: dict[str, Any]  # If these change, what was verified is no longer what would run.
    addresses: list[int]  # If these change, runners that read the weights in place have to be told.

    def change_since(self, earlier: "Condition") -> str | None:
        """A new private attribute is no change: the verified code did not read it."""
        for name in earlier.settings | self.settings:
            is_new_and_private = name not in earlier.settings and name.rpartition(".")[2].startswith("_")
            if not is_new_and_private and self.settings.get(name, ...) != earlier.settings.get(name, ...):
                return name
        return None


class Watch:
    """Takes in a module as it is now. Raises `Unsupported` if only the original code can run it correctly."""

    def __init__(self, module: nn.Module) -> None:
        self.dicts: list[dict[Any, Any]] = list(GLOBAL_HOOKS)
        self.lists: list[Iterable[Any]] = []
        self.weights: list[torch.Tensor] = []
        if any(GLOBAL_HOOKS):
            raise Unsupported("forward hooks are registered for all modules")
        settings: dict[str, Any] = {}
        configs: set[int] = set()
        for layer in module.modules():
            _check(layer, is_inner=layer is not module)
        for path, layer in module.named_modules():
            self.dicts += (vars(layer), layer._parameters, layer._buffers, layer._modules)
            if layer is not module:  # The module's own hooks run around its forward, tuned or not.
                self.dicts += (layer._forward_hooks, layer._forward_pre_hooks)
            settings[path or "the module"] = (type(layer), tuple(layer._modules))
            for name, value in attributes_of(layer):
                settings[f"{path}.{name}".lstrip(".")] = self._note(value)
                if holds_settings(name, value) and id(value) not in configs:
                    configs.add(id(value))
                    config = Config(value)
                    self.dicts.append(config.own)
                    self.lists += [config] if config.other_names else []
                    settings |= {f"{path}.{name}.{k}".lstrip("."): self._note(v) for k, v in config.settings().items()}
        self.lists += [vars(kind).values() for kind in layer_classes(module) if _defaults(kind)]  # live views

        self.on_gpu = any(weight.is_cuda for weight in self.weights)
        self.precision = settings["the TF32 setting"] = self._precision()
        self.condition = Condition(settings, [weight.data_ptr() for weight in self.weights])
        self.dicts_are_unchanged = watch_dicts(self.dicts)
        self.items = [item for each in self.lists for item in each]
        self.item_ids = list(map(id, self.items))
        # A CUDA graph may be replayed before the look, so the memory that it reads has to stay allocated.
        self.kept = [weight.detach() for weight in self.weights]
        self.editable = [weight for weight in self.weights if not weight.is_inference()]
        self.samples = [part.numpy().data for weight in self.kept for part in _first_and_last_bytes(weight)]

    def sees_no_change(self) -> bool:
        """Every loop here runs in C. If this says no, a new `Watch` tells whether the change matters."""
        return (
            self.dicts_are_unchanged()
            and list(map(torch.Tensor.data_ptr, self.weights)) == self.condition.addresses
            and list(map(id, chain.from_iterable(self.lists))) == self.item_ids
            and (not self.on_gpu or self._precision() == self.precision)
        )

    def values(self) -> object:
        """Changes when weights are edited in place. PyTorch does not count edits through `.data`, hence the bytes."""
        return list(map(_edits, self.editable)), b"".join(self.samples)

    def _precision(self) -> object:
        return self.on_gpu and (_fp32_precision("cuda", "matmul"), _fp32_precision("cuda", "conv"))

    def _note(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if type(value) not in (torch.Tensor, nn.Parameter) or value.layout != torch.strided or value.is_meta:
                raise Unsupported("it has weights that are sparse, offloaded or quantised by another library")
            self.weights.append(value)
            return value.dtype, value.device, value.shape, value.stride()
        if isinstance(value, dict):
            self.dicts.append(value)
            return {key: self._note(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            if isinstance(value, list):
                self.lists.append(value)
            return [self._note(item) for item in value]
        return _plain(value)


def holds_settings(name: str, value: Any) -> bool:
    is_config = name == "config" and hasattr(value, "__dict__")
    return is_config or isinstance(value, SimpleNamespace | Namespace) or is_dataclass(type(value))


class Config:
    """An object or a class that holds settings. Iterating gives the present values of those in a class or a slot."""

    def __init__(self, holder: Any) -> None:
        is_class = isinstance(holder, type)
        self.holder, self.own = holder, {} if is_class else getattr(holder, "__dict__", {})
        self.other_names = [
            name
            for kind in own_classes(holder if is_class else type(holder))
            for name, value in vars(kind).items()
            if name[:2] != "__" and name not in self.own
            if isinstance(value, MemberDescriptorType) or not hasattr(value, "__get__")
        ]

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self.holder, name, None) for name in self.other_names)

    def settings(self) -> dict[str, Any]:
        return dict(zip(self.other_names, self, strict=True)) | self.own


def _plain(value: Any) -> Any:
    if isinstance(value, PLAIN):
        return repr(value)
    value = getattr(value, "__func__", value) if callable(value) else value
    return id(value), value  # Held, so that no other object can get its id.


def own_classes(kind: type) -> list[type]:
    return [k for k in reversed(kind.__mro__) if not k.__module__.startswith(("torch.", "transformers."))]


def layer_classes(module: nn.Module) -> list[type]:
    return list(dict.fromkeys(kind for layer in module.modules() for kind in own_classes(type(layer))))


def _defaults(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if isinstance(value, PLAIN) and name[:2] != "__"}


def attributes_of(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    defaults = {name: value for kind in own_classes(type(layer)) for name, value in _defaults(kind).items()}
    for name, value in (defaults | vars(layer) | layer._parameters | layer._buffers).items():
        if name not in BOOKKEEPING and name != "forward" and not isinstance(value, Override):
            yield name, value


def _check(layer: nn.Module, is_inner: bool) -> None:
    if layer.training:
        raise Unsupported("the model is in training mode: call model.eval()")
    if is_replaced(layer, "forward"):
        raise Unsupported(f"the forward of a {type(layer).__name__} was replaced, as happens with offloading")
    if is_inner and has_user_hooks(layer):
        raise Unsupported(f"a {type(layer).__name__} in it has a forward hook")


def _first_and_last_bytes(weight: torch.Tensor) -> list[torch.Tensor]:
    if not weight.is_cpu or not weight.numel():
        return []
    # A view of the storage, whatever the weight's layout. Making a NumPy array of the weight would pin its size.
    start = weight.storage_offset() * weight.element_size()
    raw = torch.from_dlpack(torch.empty(0, dtype=torch.uint8).set_(weight.untyped_storage()))[
        start : start + weight.nbytes
    ]
    return [raw[:_SAMPLED_BYTES], raw[-_SAMPLED_BYTES:]]

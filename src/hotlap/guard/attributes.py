"""The values that a layer or an object of settings holds."""

import enum
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from dataclasses import is_dataclass
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from hotlap.guard.origin import is_users

PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype)
COLLECTIONS = (list, tuple, set, frozenset, deque)
BOOKKEEPING = frozenset(vars(nn.Module()))


class StandIn:
    """A method that hotlap has put on an object."""


def holds_settings(name: str, value: Any) -> bool:
    is_config = name == "config" and hasattr(value, "__dict__")
    return is_config or isinstance(value, SimpleNamespace | Namespace) or is_dataclass(type(value))


def is_users_object(value: Any) -> bool:
    return not isinstance(value, (*PLAIN, type, FunctionType, ModuleType, nn.Module, torch.Tensor)) and is_users(value)


class Config:
    """An object or a class that holds settings. Iterating gives the present values of those in a class or a slot."""

    def __init__(self, holder: Any) -> None:
        is_class = isinstance(holder, type)
        self.holder = holder
        self.own = {} if is_class else getattr(holder, "__dict__", {})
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


def own_classes(kind: type) -> list[type]:
    return [k for k in reversed(kind.__mro__) if not k.__module__.startswith(("torch.", "transformers."))]


def layer_classes(module: nn.Module) -> list[type]:
    kinds = dict.fromkeys(map(type, module.modules()))
    return list(dict.fromkeys(own for kind in kinds for own in own_classes(kind)))


def attributes_of(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    defaults = {
        name: value
        for kind in own_classes(type(layer))[1:]  # The first is `object`.
        for name, value in vars(kind).items()
        if isinstance(value, PLAIN) and name[:2] != "__"
    }
    for name, value in (defaults | vars(layer) | layer._parameters | layer._buffers).items():
        if name not in BOOKKEEPING and name != "forward" and not isinstance(value, StandIn):
            yield name, value

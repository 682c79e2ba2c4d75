"""Finds the tensors and the plain values inside a call's arguments or its result."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch


class Path(NamedTuple):
    access: str  # Python that reaches the value
    semantic: tuple[Any, ...]  # its keys

    def item(self, key: Any) -> "Path":
        text = f'"{key}"' if isinstance(key, str) and key.isidentifier() else repr(key)
        return Path(f"{self.access}[{text}]", (*self.semantic, key))

    def attribute(self, name: str) -> "Path":
        return Path(f"{self.access}.{name}", (*self.semantic, name))


def leaves(value: Any, path: Path, ancestors: frozenset[int] = frozenset()) -> Iterator[tuple[Path, Any]]:
    """Walk containers and dataclasses whole, and other objects (a KV cache) for their public tensors only.

    Such an object's other attributes are its own bookkeeping: a length kept there would make every call look new.
    """
    if id(value) in ancestors:
        return
    inside = ancestors | {id(value)}
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, path.item(key), inside)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(item, path.item(index), inside)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), path.attribute(field.name), inside)
    elif _is_object(value):
        found = [
            leaf
            for name, item in vars(value).items()
            if not name.startswith("_")
            for leaf in leaves(item, path.attribute(name), inside)
            if isinstance(leaf[1], torch.Tensor)
        ]
        yield from found or [(path, f"<{type(value).__name__}>")]
    else:
        yield path, value


def _is_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, torch.Tensor | enum.Enum) and not callable(value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(value, Path("", ())) if isinstance(leaf, torch.Tensor)]

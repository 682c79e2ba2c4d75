"""Puts back what tuning's many calls did to a module that keeps state from call to call."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from hotlap.graphs.calls import Tensors, copies, same_values
from hotlap.graphs.leaves import Path, leaves
from hotlap.guard.attributes import BOOKKEEPING, holds_settings, is_users_object
from hotlap.guard.guard import LARGEST_ARRAY

_MUTABLE = (list, dict, set, deque)


class State:
    """A module's own attributes and buffers, and the containers, objects and tensors inside them."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.attributes, self.buffers = module, _attributes(module), dict(module._buffers)
        values = list(_inside([*self.attributes.values(), *self.buffers.values()], set()))
        self.containers = [(v, dict(v) if isinstance(v, dict) else list(v)) for v in values if isinstance(v, _MUTABLE)]
        self.arrays = [(v, v.copy()) for v in values if isinstance(v, np.ndarray) and v.nbytes <= LARGEST_ARRAY]
        self.tensors = [v for v in values if type(v) is torch.Tensor and v.layout == torch.strided and not v.is_meta]
        self.contents = copies(self.tensors)

    def is_current(self) -> bool:
        pairs = [(_attributes(self.module), self.attributes), (self.module._buffers, self.buffers), *self.containers]
        if any(array.tobytes() != content.tobytes() for array, content in self.arrays):
            return False
        return all(_ids(now) == _ids(then) for now, then in pairs) and same_values(self.tensors, self.contents)

    def restore(self) -> None:
        for name in _attributes(self.module):
            del vars(self.module)[name]
        vars(self.module).update(self.attributes)
        for container, items in (*self.containers, (self.module._buffers, self.buffers)):
            if _ids(container) != _ids(items):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(items)
        for array, values in self.arrays:
            if array.flags.writeable:
                array[...] = values
        for tensor, content in zip(self.tensors, self.contents, strict=True):
            if not same_values([tensor], [content]):
                tensor.data = content if tensor.shape != content.shape else tensor.data.copy_(content)


@contextlib.contextmanager
def restoring_state(modules: Iterable[nn.Module], run_again: Callable[[], object]) -> Iterator[None]:
    """What was only a cache being filled stays, because the tuned code counts on it."""
    before = [State(module) for module in modules]
    try:
        yield
    finally:
        if changed := [state for state in before if not state.is_current()]:
            after, keep = [State(state.module) for state in changed], False
            with contextlib.suppress(Exception):
                keep = _is_only_cache(changed, after, run_again)
            for state in after if keep else changed:
                state.restore()


def _is_only_cache(before: list[State], after: list[State], run: Callable[[], object]) -> bool:
    """More calls change it no further, and give the same results with it as without."""

    def results() -> tuple[Tensors, list[str]]:
        found = [leaf for _, leaf in leaves(run(), Path("", ()))]
        tensors = copies(leaf for leaf in found if isinstance(leaf, torch.Tensor))
        return tensors, [repr(leaf) for leaf in found if not isinstance(leaf, torch.Tensor)]

    tensors, others = results()
    if not all(state.is_current() for state in after):
        return False
    for state in before:
        state.restore()
    fresh_tensors, fresh_others = results()
    return others == fresh_others and same_values(tensors, fresh_tensors)


def _inside(values: Iterable[Any], seen: set[int]) -> Iterator[Any]:
    for value in values:
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            if isinstance(value, (*_MUTABLE, tuple)):
                yield from _inside(value.values() if isinstance(value, dict) else value, seen)
            elif hasattr(value, "__dict__") and (is_users_object(value) or holds_settings("", value)):
                yield from _inside([vars(value)], seen)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in BOOKKEEPING}


def _ids(container: Any) -> list[object]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, repr(item) if isinstance(item, int | float | str) else id(item)) for key, item in items]

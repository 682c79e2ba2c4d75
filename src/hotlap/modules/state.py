"""Puts back what tuning's many calls did to a module that keeps state from call to call."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from hotlap.graphs.calls import copies, same_values

BOOKKEEPING = frozenset(vars(nn.Module()))


class _State:
    """A module's own attributes and buffers, and what is directly inside them."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.attributes, self.buffers = module, _attributes(module), dict(module._buffers)
        values: list[Any] = [*self.attributes.values(), *self.buffers.values()]
        self.containers = [(value, value.copy()) for value in values if type(value) in (list, dict)]
        self.tensors = [v for v in values if type(v) is torch.Tensor and v.layout == torch.strided and not v.is_meta]
        self.contents = copies(self.tensors)

    def is_current(self) -> bool:
        pairs = [(_attributes(self.module), self.attributes), (self.module._buffers, self.buffers), *self.containers]
        return all(_ids(now) == _ids(then) for now, then in pairs) and same_values(self.tensors, self.contents)

    def restore(self) -> None:
        for name in _attributes(self.module):
            del vars(self.module)[name]
        vars(self.module).update(self.attributes)
        for container, content in (*self.containers, (self.module._buffers, self.buffers)):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(content)
        for tensor, content in zip(self.tensors, self.contents, strict=True):
            if not same_values([tensor], [content]):
                tensor.data = content if tensor.shape != content.shape else tensor.data.copy_(content)


@contextlib.contextmanager
def restoring_state(modules: Iterable[nn.Module], run_again: Callable[[], object]) -> Iterator[None]:
    """A module that `run_again` changes no further has only filled a cache, which its tuned code counts on."""
    before = [_State(module) for module in modules]
    try:
        yield
    finally:
        if changed := [(state, _State(state.module)) for state in before if not state.is_current()]:
            with contextlib.suppress(Exception):
                run_again()
            for state, after in changed:
                if not after.is_current():
                    state.restore()


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in BOOKKEEPING}


def _ids(container: Any) -> list[object]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, repr(item) if isinstance(item, int | float | str) else id(item)) for key, item in items]

"""Ties a tuning result to its target, in a way that a copy or a pickle of the target leaves behind."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from hotlap.guard.attributes import StandIn
from hotlap.tuning.report import Findings


class _ThisThread(threading.local):
    tuning = False  # Calls that hotlap itself makes are not the user's.


this_thread = _ThisThread()


class Override(StandIn):
    """Stands in for one method of one object. Subclasses route its calls."""

    def __init__(self, owner: Any, name: str, findings: Findings) -> None:
        self.owner, self.name, self.findings = owner, name, findings
        self.shadowed = vars(owner).get(name)
        functools.update_wrapper(self, self.original, updated=())

    @property
    def original(self) -> Callable[..., Any]:
        """What a call would run without hotlap. The class, or its method, may have been replaced since tuning."""
        if self.shadowed is not None:
            return self.shadowed  # type: ignore[no-any-return]
        kind = type(self.owner)
        method = next(vars(base)[self.name] for base in kind.__mro__ if self.name in vars(base))
        return method.__get__(self.owner, kind) if hasattr(method, "__get__") else method  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def install(self) -> None:
        vars(self.owner)[self.name] = self

    def uninstall(self) -> None:
        del vars(self.owner)[self.name]
        if self.shadowed is not None:
            vars(self.owner)[self.name] = self.shadowed

    def close(self) -> None:
        """Free what tuning allocated, even if someone still holds this method."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has weights of its own, which the runners do not read, so it gets the original method.
        if self.shadowed is not None:
            return functools.partial, (self.shadowed,)
        return functools.partial, (getattr(type(self.owner), self.name), self.owner)


def overrides_of(owner: Any) -> list[Override]:
    return [value for value in getattr(owner, "__dict__", {}).values() if isinstance(value, Override)]


def is_replaced(owner: Any, name: str) -> bool:
    """Whether someone else has set this method on the object. A copy of a tuned object has its own as a partial."""
    method = vars(owner).get(name)
    if isinstance(method, Override):
        method = method.shadowed
    function = method.func if isinstance(method, functools.partial) else getattr(method, "__func__", None)
    return method is not None and function is not getattr(type(owner), name)

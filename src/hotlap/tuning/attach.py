"""Ties a tuning result to its target, in a way that a copy or a pickle of the target leaves behind."""

import functools
from collections.abc import Callable
from typing import Any

from hotlap.tuning.report import Findings


class Override:
    """Stands in for one method of one object. Subclasses route its calls."""

    def __init__(self, owner: Any, name: str, findings: Findings) -> None:
        self.owner, self.name, self.findings = owner, name, findings
        self.original: Callable[..., Any] = getattr(owner, name)
        self.shadowed = vars(owner).get(name)
        functools.update_wrapper(self, self.original, updated=())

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

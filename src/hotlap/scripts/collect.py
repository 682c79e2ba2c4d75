"""Keeps a few of a script's calls, to inspect its models after it has ended."""

from collections.abc import Callable
from typing import Any

from torch import nn

from hotlap import api
from hotlap.errors import Unsupported
from hotlap.graphs.calls import flatten
from hotlap.modules.inspection import Inspection
from hotlap.modules.workload import Call, fresh

MOST_CALLS = 4


class Collector:
    def __init__(self) -> None:
        self.calls: dict[tuple[nn.Module, str], list[Call]] = {}

    def before_call(self, module: nn.Module, call: Call) -> None:
        try:
            flatten((call.args, call.kwargs), [])
        except Unsupported:
            return  # A cache would not be the same when the call is made again.
        self._keep(module, "__call__", call)

    def before_generate(self, model: Any, method: str, call: Call) -> Callable[..., Any] | None:
        if method == "generate":
            self._keep(model, method, Call(call.args, call.kwargs | {"streamer": None}))
        return None

    def inspect(self) -> list[Inspection]:
        return [api.inspect(model, calls, call=getattr(model, name)) for (model, name), calls in self.calls.items()]

    def _keep(self, module: nn.Module, method: str, call: Call) -> None:
        if not module.training and next(module.parameters(), None) is not None:
            calls = self.calls.setdefault((module, method), [])
            if len(calls) < MOST_CALLS:
                calls.append(Call(fresh(call.args), fresh(call.kwargs)))

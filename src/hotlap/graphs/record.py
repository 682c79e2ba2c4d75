"""Watches a module's calls and groups them into graphs."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from hotlap.graphs.graph import Graph, Snapshot
from hotlap.graphs.leaves import Path, leaves

Phase = Callable[[dict[str, Any]], str]


def named_arguments(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, so that a positional and a keyword call look alike."""
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        named |= value if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
    return named


@contextmanager
def recording(module: nn.Module, phase: Phase = lambda _: "forward") -> Iterator[list[Graph]]:
    """Yield a list that gains a graph for each new kind of call. `phase` names a call from its arguments."""
    graphs: list[Graph] = []
    known: dict[Hashable, Graph] = {}
    open_calls: list[tuple[str, Snapshot]] = []
    signature = inspect.signature(module.forward)

    def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = named_arguments(signature, args, kwargs)
        found = (leaf for name, value in named.items() for leaf in leaves(value, Path(name, (name,))))
        open_calls.append((phase(named), Snapshot.of(found)))

    def after(_: nn.Module, __: Any, output: Any) -> None:
        name, inputs = open_calls.pop()
        key = (name, inputs.structure)
        if key not in known:
            twins = sum(graph.name.split()[0] == name for graph in graphs)
            known[key] = Graph(f"{name} {twins + 1}" if twins else name)
            graphs.append(known[key])
        known[key].calls.append((inputs, Snapshot.of(leaves(output, Path("output", ())))))

    with module.register_forward_pre_hook(before, with_kwargs=True), module.register_forward_hook(after):
        yield graphs

"""Watches a module's calls and groups them into graphs."""

import functools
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


def snapshot_arguments(named: dict[str, Any]) -> Snapshot:
    return Snapshot.of(leaf for name, value in named.items() for leaf in leaves(value, Path(name, (name,))))


def snapshot_result(output: Any) -> Snapshot:
    return Snapshot.of(leaves(output, Path("output", ())))


@contextmanager
def intercepting(module: nn.Module, around: Callable[..., Any]) -> Iterator[None]:
    """Send the module's calls to `around(forward, args, kwargs)`. Unlike a hook, it also sees `module.forward(x)`."""
    forward, shadowed = module.forward, vars(module).get("forward")
    vars(module)["forward"] = functools.wraps(forward, updated=())(
        lambda *args, **kwargs: around(forward, args, kwargs)
    )
    try:
        yield
    finally:
        del vars(module)["forward"]
        if shadowed is not None:
            vars(module)["forward"] = shadowed


@contextmanager
def recording(module: nn.Module, phase: Phase = lambda _: "forward") -> Iterator[list[Graph]]:
    """Yield a list that gains a graph for each new kind of call. `phase` names a call from its arguments."""
    graphs: list[Graph] = []
    known: dict[Hashable, Graph] = {}
    signature = inspect.signature(module.forward)

    def around(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = named_arguments(signature, args, kwargs)
        name, inputs = phase(named), snapshot_arguments(named)
        output = forward(*args, **kwargs)
        key = (name, inputs.structure)
        if key not in known:
            twins = sum(graph.name.split()[0] == name for graph in graphs)
            known[key] = Graph(f"{name} {twins + 1}" if twins else name)
            graphs.append(known[key])
        known[key].calls.append((inputs, snapshot_result(output)))
        return output

    with intercepting(module, around):
        yield graphs

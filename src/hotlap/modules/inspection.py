"""Where a workload's time goes, module by module, and what is worth tuning."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Group
from rich.text import Text
from torch import fx

from hotlap.backends.dynamo import compile_forward
from hotlap.backends.export import quietly
from hotlap.errors import describe
from hotlap.graphs.leaves import tensors_in
from hotlap.graphs.record import intercepting
from hotlap.modules.profile import Node, Profile, profile
from hotlap.modules.record import Recorded, record
from hotlap.modules.workload import Workload
from hotlap.tuning.tables import as_text, table

SMALLEST_SHARE_SHOWN = 0.02
MOST_SHAPES = 3


class Inspection:
    """The modules that were called. `str()` gives the larger ones as a tree, and `to_dict()` all as JSON data."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._data = data

    def to_dict(self) -> dict[str, Any]:
        return self._data

    def __rich__(self) -> Group:
        data = self._data
        shown = [row for row in data["modules"] if row["share"] >= SMALLEST_SHARE_SHOWN or row["worth_tuning"]]
        rows = [
            (
                "  " * row["depth"] + (row["path"] or "(model)"),
                row["type"],
                row["calls"],
                f"{row['share']:.1%}",
                " | ".join(row["input_shapes"]),
                " | ".join(row["output_shapes"]),
                "-" if row["graph_breaks"] is None else len(row["graph_breaks"]),
                "tune" if row["worth_tuning"] else "children" if row["obstacle"] else "",
            )
            for row in shown
        ]
        headers = ["Module", "Type", "Calls", "Time", "Inputs", "Outputs", "Graph Breaks", "Advice"]
        lines = [f"{row['path'] or row['type']}: {why}" for row in shown for why in _reasons(row)]
        worth = [row["path"] or row["type"] for row in shown if row["worth_tuning"]]
        lines.append(f"Worth tuning: {', '.join(worth) or 'nothing'}")
        title = f"{data['target']}: {data['seconds']:.3f} s, {data['share_in_modules']:.0%} of it in modules"
        return Group(table(title, headers, rows), Text("\n".join(lines)))

    def __str__(self) -> str:
        return as_text(self.__rich__())

    __repr__ = __str__


def _reasons(row: dict[str, Any]) -> list[str]:
    return [
        *filter(None, [row["obstacle"]]),
        *(f"graph break: {why}" for why in dict.fromkeys(row["graph_breaks"] or ())),
    ]


def inspect_workload(workload: Workload) -> Inspection:
    with workload.leaving_no_trace([]):
        found = profile(workload)
        shapes = _shapes(workload, found.nodes)
        verdicts = _verdicts(workload, found)
    unknown = {"worth_tuning": False, "obstacle": None, "graph_breaks": None}
    rows = [
        {"path": node.path, "type": type(node.module).__name__, "depth": depth, "calls": node.calls}
        | {"seconds": node.seconds, "share": node.seconds / found.total_seconds}
        | {"input_shapes": list(shapes[node][0]), "output_shapes": list(shapes[node][1])}
        | verdicts.get(node, unknown)
        for node, depth in _tree(found.outermost, 0, set())
    ]
    summary = {"seconds": found.total_seconds, "share_in_modules": found.seconds / found.total_seconds}
    return Inspection({"version": 1, "target": workload.name, **summary, "modules": rows})


def _tree(nodes: list[Node], depth: int, seen: set[Node]) -> Iterator[tuple[Node, int]]:
    for node in nodes:
        if node not in seen:
            seen.add(node)
            yield node, depth
            yield from _tree(list(node.callees), depth + 1, seen)


def _shapes(workload: Workload, nodes: list[Node]) -> dict[Node, tuple[dict[str, None], dict[str, None]]]:
    """The first few shapes of each module's first input and first output."""
    shapes: dict[Node, tuple[dict[str, None], dict[str, None]]] = {node: ({}, {}) for node in nodes}

    def note(seen: dict[str, None], value: Any) -> None:
        if len(seen) < MOST_SHAPES and (tensors := tensors_in(value)):
            seen[str(list(tensors[0].shape))] = None

    def around(node: Node, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        note(shapes[node][0], (args, kwargs))
        output = forward(*args, **kwargs)
        note(shapes[node][1], output)
        return output

    with contextlib.ExitStack() as stack:
        for node in nodes:
            stack.enter_context(intercepting(node.module, functools.partial(around, node)))
        workload.run()
    return shapes


def _verdicts(workload: Workload, found: Profile) -> dict[Node, dict[str, Any]]:
    """Walks down as `tune` does, with a trace in place of the builds."""
    verdicts: dict[Node, dict[str, Any]] = {}
    level = found.worthwhile(found.outermost)
    while level:
        below: list[Node] = []
        for recorder in record(workload, level):
            breaks = None if recorder.obstacle else [why for g in recorder.graphs.values() for why in _graph_breaks(g)]
            whole = not recorder.obstacle and not breaks
            verdicts[recorder.node] = {"worth_tuning": whole, "obstacle": recorder.obstacle, "graph_breaks": breaks}
            below += [] if whole else recorder.node.callees
        level = [node for node in found.worthwhile(below) if node not in verdicts]
    return verdicts


def _graph_breaks(recorded: Recorded) -> list[str]:
    """`torch._dynamo.explain` would do, but it throws away everything that the process has compiled."""
    from torch._dynamo.utils import counters

    def run_as_traced(traced: fx.GraphModule, _: Any) -> Any:
        return traced.forward

    with quietly("torch._dynamo"):
        try:
            compile_forward(recorded.flat, run_as_traced)(*recorded.samples[0])
            return []
        except Exception as error:
            first = describe(error).removeprefix("Unsupported: ")
        before = counters["graph_break"].copy()
        with contextlib.suppress(Exception):
            compile_forward(recorded.flat, run_as_traced, fullgraph=False)(*recorded.samples[0])
    return [str(why).strip().splitlines()[0] for why in (counters["graph_break"] - before)] or [first]

"""Measures which modules a workload calls, from where, and for how long."""

import contextlib
import functools
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hotlap.errors import HotlapError
from hotlap.graphs.record import intercepting
from hotlap.modules.workload import Workload, device_of, paths_of
from hotlap.tuning.timing import synchronize

WORTHWHILE_SHARE = 0.05  # of the time in modules, for a block together with its like siblings
WORTHWHILE_SHARE_ALONE = 0.15  # for a single layer, in which there is little to fuse


@dataclass(eq=False)
class Node:
    path: str
    module: nn.Module
    calls: int = 0
    seconds: float = 0.0
    callees: dict["Node", None] = field(default_factory=dict)  # in the order of their first calls

    @property
    def label(self) -> str:
        return self.path or type(self.module).__name__


@dataclass
class Profile:
    outermost: list[Node]
    nodes: list[Node]  # all that were called
    seconds: float  # inside the outermost modules
    total_seconds: float

    def worthwhile(self, nodes: Iterable[Node]) -> list[Node]:
        together: Counter[tuple[str, type]] = Counter()
        for node in self.nodes:
            together[_family(node)] += node.seconds  # type: ignore[assignment]
        return [
            node
            for node in dict.fromkeys(nodes)
            if (node.callees and together[_family(node)] >= WORTHWHILE_SHARE * self.seconds)
            or node.seconds >= WORTHWHILE_SHARE_ALONE * self.seconds
        ]


def _family(node: Node) -> tuple[str, type]:
    return re.sub(r"\d+", "", node.path), type(node.module)


def profile(workload: Workload) -> Profile:
    device = device_of(workload.roots.values())
    nodes = [Node(path, module) for module, path in paths_of(workload.roots).items()]
    outside = Node("", nn.Module())
    stack = [outside]

    def around(node: Node, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        caller = stack[-1]
        caller.callees[node] = None
        stack.append(node)
        synchronize(device)
        start = time.perf_counter()
        try:
            return forward(*args, **kwargs)
        finally:
            synchronize(device)
            seconds = time.perf_counter() - start
            stack.pop()
            node.calls, node.seconds = node.calls + 1, node.seconds + seconds
            outside.seconds += seconds if caller is outside else 0

    workload.run(1)  # The first call pays for what is set up lazily.
    with contextlib.ExitStack() as interceptions:
        for node in nodes:
            interceptions.enter_context(intercepting(node.module, functools.partial(around, node)))
        start = time.perf_counter()
        workload.run()
        total = time.perf_counter() - start
    if not outside.callees:
        raise HotlapError(f"the samples call no module of this {workload.name}: check that `call` uses it")
    return Profile(list(outside.callees), [node for node in nodes if node.calls], outside.seconds, total)

"""Tunes the outermost modules that a workload calls, and goes on to the children of those that cannot be tuned."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hotlap.backends import Backend, Runner
from hotlap.backends.registry import find_backends
from hotlap.errors import HotlapError, Unsupported
from hotlap.graphs.calls import Tensors, unflatten
from hotlap.graphs.shapes import Axis, OutOfRange, Ranges, learn, resize, sizes_of
from hotlap.modules.cases import make_cases
from hotlap.modules.probes import Probes
from hotlap.modules.profile import Node, Profile, profile
from hotlap.modules.record import Recorded, Recorder, record
from hotlap.modules.route import Route, TunedForward
from hotlap.modules.screen import Screen
from hotlap.modules.workload import Workload, device_of
from hotlap.tuning.report import Choice, Findings
from hotlap.tuning.search import Trial, search
from hotlap.tuning.strategy import HIGHEST_THROUGHPUT, Strategies, Strategy
from hotlap.tuning.throughput import batch_sizes_to_try, is_out_of_memory
from hotlap.tuning.verify import TRUSTED_STOCK_ERROR

log = logging.getLogger("hotlap")


@dataclass(frozen=True)
class Request:
    batch_sizes: Sequence[int] | None
    dynamic: Mapping[str, Mapping[int, tuple[int, int]]]
    backends: Sequence[str | Backend] | None
    strategies: Strategies

    @classmethod
    def of(cls, batch_sizes: Sequence[int] | None, dynamic: Any, backends: Any, strategies: Strategies) -> "Request":
        if dynamic is not None and not (isinstance(dynamic, Mapping) and all(map(_is_ranges, dynamic.values()))):
            raise HotlapError(
                f"dynamic={dynamic!r}: expected (lowest, highest) by argument and axis, "
                'like {"input_ids": {1: (1, 512)}}'
            )
        find_backends([*(backends or ()), *strategies.backends], backends or ())
        return cls(batch_sizes, dynamic or {}, backends, strategies)

    def backends_for(self, strategy: Strategy) -> list[Backend]:
        return find_backends([strategy.backend] if strategy.backend else self.backends, self.backends or ())


def _is_ranges(ranges: Any) -> bool:
    return isinstance(ranges, Mapping) and all(
        type(axis) is int
        and isinstance(ends, tuple | list)
        and [type(end) for end in ends] == [int, int]
        and 1 <= ends[0] <= ends[1]
        for axis, ends in ranges.items()
    )


def tune_modules(workload: Workload, request: Request) -> list[TunedForward]:
    findings, start = Findings(workload.name, notes=list(workload.notes)), time.perf_counter()
    with workload.leaving_no_trace(findings.notes):
        log.info("recording %s", workload.name)
        tuner = _Tuner(workload, request, profile(workload), findings)
        tuned = tuner.run()
    findings.seconds = time.perf_counter() - start
    return tuned


class _Tuner:
    def __init__(self, workload: Workload, request: Request, profile: Profile, findings: Findings) -> None:
        self.workload, self.request, self.profile, self.findings = workload, request, profile, findings
        self.obstacles: dict[Node, str] = {}
        self.unused = {*request.dynamic, *request.strategies.keys}
        paths = {node.path: node for node in profile.nodes}
        self.named = set()
        for key in request.strategies.keys:
            path = key if key in paths else key.rpartition("forward")[0].removesuffix(".") if "forward" in key else key
            if path not in paths:
                outermost = ", ".join(repr(node.path) for node in profile.outermost)
                raise HotlapError(f"strategy names {key!r}, which the samples do not call. They start at {outermost}")
            self.named.add(paths[path])

    def run(self) -> list[TunedForward]:
        routes: dict[Node, list[Route]] = {}
        level, visited = self._worthwhile(self.profile.outermost), set()
        while level:
            visited |= set(level)
            below: list[Node] = []
            for recorder in sorted(record(self.workload, level), key=lambda recorder: -recorder.node.seconds):
                node = recorder.node
                try:
                    routes[node] = self._tune(recorder)
                except Unsupported as reason:
                    self.obstacles[node] = str(reason)
                    below += node.callees
            level = [node for node in self._worthwhile(below) if node not in visited]
            if level and self.request.strategies.choose().out_of_time and not self.request.strategies.backends:
                self.findings.notes.append("The time budget was spent before the children's turn.")
                break
        self._check_all_was_used(routes)
        self._note_obstacles()
        if not routes:
            node = self.profile.outermost[0]
            return [TunedForward(node.module, self.findings, [], self.obstacles.get(node, "it takes too little time"))]
        return [TunedForward(node.module, self.findings, each) for node, each in routes.items()]

    def _worthwhile(self, nodes: Sequence[Node]) -> list[Node]:
        asked = [node for node in nodes if node in self.named or self._holds_named(node)]
        return list(dict.fromkeys([*self.profile.worthwhile(nodes), *asked]))

    def _holds_named(self, node: Node) -> bool:
        inside = set(node.module.modules())
        return any(other is not node and other.module in inside for other in self.named)

    def _tune(self, recorder: Recorder) -> list[Route]:
        """Raises `Unsupported` if it is the turn of the module's children."""
        node = recorder.node
        if self._holds_named(node):
            raise Unsupported("the strategy names a module inside it")
        if recorder.obstacle:
            raise Unsupported(recorder.obstacle)
        results = [self._search(node, recorded) for recorded in recorder.graphs.values()]
        self.findings.choices += [choice for choice, _ in results]
        statuses = {c.status for choice, _ in results for c in choice.candidates.values() if c.backend != "eager"}
        if any(choice.winner is None for choice, _ in results):
            raise Unsupported("it does not give the same result twice")
        if "failed" in statuses and not statuses & {"passed", "won"} and node.callees:
            raise Unsupported("no backend could build it")
        self.findings.notes += [f"Some calls of {node.label} are not tuned: {reason}." for reason in recorder.strays]
        return [route for _, route in results]

    def _search(self, node: Node, recorded: Recorded) -> tuple[Choice, Route]:
        graph, flat, samples = recorded.graph, recorded.flat, recorded.samples
        ancestors = [node.path.rsplit(".", depth)[0] for depth in range(node.path.count(".") + 1)]
        strategy = self.request.strategies.choose(graph.name, *ancestors, "")
        self.unused -= {graph.name, *ancestors, ""}
        trial, probes = self._trial(recorded, strategy)
        worst = max(case.expectation.stock_error or 0 for case in trial.cases)
        if worst > TRUSTED_STOCK_ERROR:
            self.findings.notes.append(
                f"The original {graph.name} is itself {worst:.1%} off its reference, so the check is a loose one."
            )
        choice, runner = search(flat, graph, self.request.backends_for(strategy), trial, strategy)
        graph.examples = []
        winner = choice.winner or "eager"
        if winner == "eager":
            return choice, Route(graph, flat, samples, winner, None)
        allowed = choice.candidates[winner].allowed_error or 0
        return choice, Route(graph, flat, samples, winner, runner, probes.screens[id(runner)], allowed)

    def _trial(self, recorded: Recorded, strategy: Strategy) -> tuple[Trial, Probes]:
        graph, flat, samples = recorded.graph, recorded.flat, recorded.samples
        device = device_of([flat]) if any(True for _ in flat.parameters()) else samples[0][0].device
        declared = self._declared(recorded)
        probes = Probes(flat, graph, samples)
        timer = _Timer(recorded, probes)
        batch = next(((index, 0) for index, tensor in enumerate(samples[0]) if tensor.dim()), None)
        sizes = list(self.request.batch_sizes or ()) if batch else []

        def of_batch(size: int) -> Tensors:
            assert batch is not None
            shapes = learn(recorded.seen, {batch: (1, 2 * size)})
            axis = shapes[batch[0]][0]
            assert isinstance(axis, Axis)
            return resize(samples[0], shapes, {axis: size})

        def at_batch(size: int) -> Callable[[Runner], object]:
            return timer.of([of_batch(size)])

        searching = strategy.name == HIGHEST_THROUGHPUT and batch is not None
        if searching and not sizes:
            try:
                sizes = batch_sizes_to_try(at_batch, flat.forward, device, strategy)
            except Exception:
                log.debug("%s takes no other batch size", graph.name, exc_info=True)
        while True:
            ranges = {batch: (min(sizes), max(sizes))} if batch and sizes else {}
            graph.shapes = learn(recorded.seen, ranges | dict(declared))
            try:
                timed = [of_batch(size) for size in (sizes[:1] if searching else sizes)] or samples
                timed = list({sizes_of(tensors): tensors for tensors in timed}.values())
                graph.usual_sizes = frozenset(map(sizes_of, timed))
                cases = make_cases(flat, graph, samples, ends_must_work=bool(sizes or declared))
                break
            except Exception as error:
                if searching and len(sizes) > 1 and is_out_of_memory(error):
                    sizes.remove(max(sizes))
                elif not isinstance(error, OutOfRange):
                    raise
                elif declared or flat.inner is self.workload.function:
                    raise HotlapError(f"{graph.name}: {error}. {error.advice}") from error
                elif not sizes:
                    raise
                else:
                    self.findings.notes.append(f"{graph.name} keeps the samples' batch sizes, because {error}.")
                    sizes = []
        trial = Trial(cases, timer.of(timed), device, calls=len(timed), probe=probes.problem_of)
        if searching and sizes:
            trial = dataclasses.replace(trial, at_batch=at_batch, batch_sizes=sizes)
        return trial, probes

    def _declared(self, recorded: Recorded) -> Ranges:
        ranges, sample = {}, recorded.samples[0]
        for index, name in enumerate(recorded.flat.names(sample)):
            self.unused.discard(name)
            for axis, (low, high) in self.request.dynamic.get(name, {}).items():
                if not -sample[index].dim() <= axis < sample[index].dim():
                    raise HotlapError(f"dynamic names axis {axis} of {name}, which has {sample[index].dim()} axes")
                ranges[index, axis % sample[index].dim()] = (low, high)
        return ranges

    def _check_all_was_used(self, routes: dict[Node, list[Route]]) -> None:
        strategies = self.request.strategies
        for node, reason in self.obstacles.items():
            asked = node.path in self.unused if node in self.named else not routes
            if asked and (backend := strategies.choose(node.path).backend) not in (None, "eager"):
                raise HotlapError(f"backend {backend!r} cannot run {node.label}: {reason}. Try another strategy")
        self.unused -= {node.path for node in self.obstacles}
        if self.unused and routes:
            key, every = min(self.unused), [route for each in routes.values() for route in each]
            if key in self.request.dynamic:
                names = ", ".join(dict.fromkeys(name for route in every for name in route.names))
                raise HotlapError(f"dynamic names {key!r}, which is no tensor of a tuned module: choose from {names}")
            raise HotlapError(f"strategy names {key!r}: the graphs are {', '.join(r.graph.name for r in every)}")

    def _note_obstacles(self) -> None:
        by_reason: dict[str, list[str]] = {}
        for node, reason in self.obstacles.items():
            by_reason.setdefault(reason, []).append(node.label)
        for reason, labels in by_reason.items():
            more = f" and {len(labels) - 3} more" if len(labels) > 3 else ""
            self.findings.notes.append(f"Not tuned whole: {', '.join(labels[:3])}{more}, because {reason}.")


class _Unheeded(Screen):
    """It takes its time, but turns nothing away."""

    def objection(self, tensors: Sequence[torch.Tensor]) -> None:
        super().objection(tensors)


class _Timer:
    """Times a candidate with the routing that it would need, and eager without any."""

    def __init__(self, recorded: Recorded, probes: Probes) -> None:
        self.recorded = recorded
        self.probes = probes
        self.routers: dict[int, TunedForward] = {}

    def of(self, calls: Sequence[Tensors]) -> Callable[[Runner], object]:
        return functools.partial(self._run, [unflatten(self.recorded.flat.inputs, iter(tensors)) for tensors in calls])

    def _run(self, calls: list[Any], runner: Runner) -> None:
        flat = self.recorded.flat
        if getattr(runner, "__self__", None) is flat:
            for args, kwargs in calls:
                flat.inner.forward(*args, **kwargs)
            return
        if id(runner) not in self.routers:
            # The timed values are cut from the samples, which may leave a mask that the screen objects to.
            screen = _Unheeded(self.probes.screens[id(runner)].rules)
            route = Route(self.recorded.graph, flat, self.recorded.samples, "the candidate", runner, screen, math.inf)
            self.routers[id(runner)] = TunedForward(flat.inner, Findings(""), [route])
        for args, kwargs in calls:
            self.routers[id(runner)].dispatch(args, kwargs)

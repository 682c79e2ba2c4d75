"""For one graph: build each backend's candidate, verify it, time it, and choose."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from hotlap.backends import Backend, Runner
from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.graphs.graph import Graph
from hotlap.tuning.report import Candidate, Choice
from hotlap.tuning.timing import Timing, time_calls
from hotlap.tuning.verify import Expectation

log = logging.getLogger("hotlap")

LOWEST_LATENCY = "latency"
GOOD_ENOUGH = 0.6  # The share of the bandwidth limit at which a slow build is no longer worth its wait.


@dataclass(frozen=True)
class Case:
    """`run` puts a runner through some calls, from a fresh state of its own, and returns the outputs."""

    name: str
    run: Callable[[Runner], object]
    expectation: Expectation


@dataclass(frozen=True)
class Trial:
    cases: Sequence[Case]
    timed: Callable[[Runner], object]  # one call that can be repeated
    device: torch.device
    fastest_possible: float | None = None  # seconds, from the memory bandwidth


def search(
    module: nn.Module, graph: Graph, backends: Sequence[Backend], trial: Trial, strategy: str = LOWEST_LATENCY
) -> tuple[Choice, Runner | None]:
    """Return what each backend did, and the winner's runner if any passed. The first backend is the baseline.

    A `strategy` that names a backend makes it the winner whatever its speed, and raises if it fails.
    """
    choice = Choice(graph, fastest_possible=trial.fastest_possible)
    passed: dict[str, Runner] = {}
    timings: dict[str, Timing] = {}
    for backend in sorted(backends, key=lambda backend: backend.slow_to_build):
        candidate = choice.candidates[backend.name] = Candidate(backend.name)
        if backend.slow_to_build and backend.name != strategy and (reason := _good_enough(timings, trial)):
            candidate.status, candidate.reason = "skipped", reason
            continue
        log.info("%s: building and verifying %s", graph.name, backend.name)
        if runner := _build_and_verify(module, graph, backend, trial, candidate):
            passed[backend.name] = runner
            calls = {name: lambda runner=runner: trial.timed(runner) for name, runner in passed.items()}
            timings = time_calls(calls, trial.device)
        elif backend.name == strategy:
            raise HotlapError(f"backend {strategy!r} cannot run {graph.name}: {candidate.reason}. Try another strategy")

    for name, timing in timings.items():
        choice.candidates[name].status, choice.candidates[name].seconds = "passed", timing.seconds
    if not passed:
        return choice, None
    choice.winner = strategy if strategy in passed else _lowest_latency(timings, backends[0].name)
    choice.candidates[choice.winner].status = "won"
    return choice, passed[choice.winner]


def _build_and_verify(
    module: nn.Module, graph: Graph, backend: Backend, trial: Trial, candidate: Candidate
) -> Runner | None:
    start = time.perf_counter()
    try:
        runner = backend.build(module, graph)
        for case in trial.cases:
            error, problem = case.expectation.check(case.run(runner))
            candidate.note_error(error, case.expectation.allowed)
            if problem:
                candidate.status, candidate.reason = "wrong", f"{case.name}: {problem}"
                return None
        trial.timed(runner)
    except Exception as error:
        log.debug("%s failed", backend.name, exc_info=True)
        candidate.status = "unsupported" if isinstance(error, Unsupported) else "failed"
        candidate.reason = describe(error)
        return None
    finally:
        candidate.build_seconds = time.perf_counter() - start
    candidate.cuda_graph = getattr(runner, "cuda_graph", False)
    return runner


def _good_enough(timings: dict[str, Timing], trial: Trial) -> str | None:
    if not timings or trial.fastest_possible is None:
        return None
    best = min(timings, key=lambda name: timings[name].seconds)
    share = trial.fastest_possible / timings[best].seconds
    return f"slow to build, and {best} reaches {share:.0%} of the bandwidth limit" if share >= GOOD_ENOUGH else None


def _lowest_latency(timings: dict[str, Timing], baseline: str) -> str:
    better = [name for name in timings if baseline not in timings or timings[name].clearly_beats(timings[baseline])]
    return min(better, key=lambda name: timings[name].seconds, default=baseline)

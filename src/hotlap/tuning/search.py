"""For one graph: build each backend's candidate, verify it, time it, and choose."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hotlap.backends import Backend, Runner
from hotlap.errors import HotlapError
from hotlap.graphs.graph import Graph
from hotlap.tuning import meters
from hotlap.tuning.load import watching_load
from hotlap.tuning.report import Candidate, Choice
from hotlap.tuning.strategy import FIRST_TO_WIN, HIGHEST_THROUGHPUT, Strategy
from hotlap.tuning.throughput import AtBatch, find_peaks
from hotlap.tuning.timing import CandidateFailed, Timing, blamed, time_calls
from hotlap.tuning.verify import Expectation, Verdict

log = logging.getLogger("hotlap")

BY_LATENCY = Strategy()
GOOD_ENOUGH = 0.6  # The share of the bandwidth limit at which a slow build is no longer worth its wait.


@dataclass(frozen=True)
class Case:
    """`run` puts a runner through some calls, from a fresh state of its own, and returns the outputs."""

    name: str
    run: Callable[[Runner], object]
    expectation: Expectation

    def judge(self, runner: Runner, tolerance: float) -> Verdict:
        expectation = dataclasses.replace(self.expectation, allowed=max(self.expectation.allowed, tolerance))
        error, problem = expectation.check(self.run(runner))
        return Verdict(error, expectation.allowed, problem)


@dataclass(frozen=True)
class JudgedCase:
    """A case with a rule of its own, which gives no backend a tolerance."""

    name: str
    verdict_on: Callable[[Any], Verdict]

    def judge(self, runner: Runner, tolerance: float) -> Verdict:
        return self.verdict_on(runner)


@dataclass(frozen=True)
class Trial:
    cases: Sequence[Case]
    timed: Callable[[Runner], object]  # `calls` calls that can be repeated
    device: torch.device
    fastest_possible: float | None = None  # seconds, from the memory bandwidth
    calls: int = 1
    at_batch: AtBatch | None = None  # for a search for throughput, among `batch_sizes`
    batch_sizes: Sequence[int] = ()
    probe: Callable[[Backend, Runner, float], str | None] | None = None  # what other values show to be wrong
    judged_cases: Sequence[JudgedCase] = ()


def search(
    module: Any, graph: Graph, backends: Sequence[Backend], trial: Trial, strategy: Strategy = BY_LATENCY
) -> tuple[Choice, Any]:
    """Return what each backend did, and the winner's runner if any passed. The first backend is the baseline.

    A `strategy` that names a backend makes it the winner whatever its speed, and raises if it fails.
    """
    choice = Choice(graph, fastest_possible=trial.fastest_possible, strategy=strategy.name)
    baseline = backends[0].name
    passed: dict[str, Runner] = {}
    timings: dict[str, Timing] = {}

    def of_all_passed() -> dict[str, Timing]:
        if timings.keys() == passed.keys():
            return timings
        with meters.nvtx_range(f"time {graph.name}"):
            found = _while_any_fails(choice, passed, functools.partial(_time, choice, passed, trial))
        _check_named_is_left(choice, passed, strategy)
        return found

    for backend in backends if strategy.name == FIRST_TO_WIN else sorted(backends, key=_is_slow):
        if passed.keys() != {baseline} or _is_slow(backend):  # Else the baseline's own time decides nothing yet.
            timings = of_all_passed()
        candidate = choice.candidates[backend.name] = Candidate(backend.name)
        needed = backend.name in (baseline, strategy.backend, strategy.preferred)
        if not needed and (reason := _reason_to_skip(backend, passed, timings, baseline, trial, strategy)):
            candidate.status, candidate.reason = "skipped", reason
            continue
        log.info("%s: building and verifying %s", graph.name, backend.name)
        held = meters.gpu_bytes_held(trial.device)
        if (runner := build_and_verify(module, graph, backend, trial, candidate)) is not None:
            passed[backend.name] = runner
            with _dropping_failure(choice, passed):
                blamed(backend.name, _meter, candidate, runner, trial, held)
        _check_named_is_left(choice, passed, strategy)

    timings = of_all_passed()
    for name, timing in timings.items():
        choice.candidates[name].status = "passed"
        choice.candidates[name].seconds = timing.seconds / trial.calls
    if strategy.name == HIGHEST_THROUGHPUT:
        per_row = _while_any_fails(choice, passed, functools.partial(_time_per_row, choice, passed, trial, strategy))
        timings = per_row or {name: timings[name] for name in passed}
        _check_named_is_left(choice, passed, strategy)
    if not passed:
        return choice, None
    named = strategy.backend or strategy.preferred
    choice.winner = named if named in passed else _quickest(timings, baseline)
    assert choice.winner is not None
    choice.candidates[choice.winner].status = "won"
    return choice, passed[choice.winner]


def build_and_verify(module: Any, graph: Graph, backend: Backend, trial: Trial, candidate: Candidate) -> Any:
    """Return the runner if it is right. If not, `candidate` says why."""
    start = time.perf_counter()
    tolerance = getattr(backend, "tolerance", 0.0)
    try:
        with meters.nvtx_range(f"build {graph.name} {backend.name}"):
            runner = backend.build(module, graph)
            cases: list[Case | JudgedCase] = [*trial.cases, *trial.judged_cases]
            for case in cases:
                error, allowed, problem = case.judge(runner, tolerance)
                candidate.note_error(error, allowed)
                if problem:
                    candidate.status, candidate.reason = "wrong", f"{case.name}: {problem}"
                    return None
            if trial.probe and (problem := trial.probe(backend, runner, candidate.allowed_error or 0)):
                candidate.status, candidate.reason = "wrong", problem
                return None
            trial.timed(runner)
    except (Exception, SystemExit) as error:
        candidate.note_failure(error)
        return None
    finally:
        candidate.build_seconds = time.perf_counter() - start
    candidate.cuda_graph = getattr(runner, "cuda_graph", False)
    if tolerance:
        candidate.reason = f"it changes the outputs by {candidate.error:.2%}"
    return runner


@contextlib.contextmanager
def _dropping_failure(choice: Choice, passed: dict[str, Runner]) -> Iterator[None]:
    try:
        yield
    except CandidateFailed as failure:
        name, error = failure.args
        choice.candidates[name].note_failure(error)
        del passed[name]


def _while_any_fails(
    choice: Choice, passed: dict[str, Runner], time_all: Callable[[], dict[str, Timing]]
) -> dict[str, Timing]:
    while passed:
        with _dropping_failure(choice, passed):
            return time_all()
    return {}


def _time(choice: Choice, passed: dict[str, Runner], trial: Trial) -> dict[str, Timing]:
    calls = {name: functools.partial(blamed, name, trial.timed, runner) for name, runner in passed.items()}
    with watching_load(trial.device) as load:
        timings = time_calls(calls, trial.device)
    choice.busy = load.was_busy
    return timings


def _check_named_is_left(choice: Choice, passed: dict[str, Runner], strategy: Strategy) -> None:
    if strategy.backend in choice.candidates and strategy.backend not in passed:
        reason = choice.candidates[strategy.backend].reason
        raise HotlapError(
            f"backend {strategy.backend!r} cannot run {choice.graph.name}: {reason}. Try another strategy"
        )


def _is_slow(backend: Backend) -> bool:
    return getattr(backend, "slow_to_build", False)


def _reason_to_skip(
    backend: Backend,
    passed: dict[str, Runner],
    timings: dict[str, Timing],
    baseline: str,
    trial: Trial,
    strategy: Strategy,
) -> str | None:
    if strategy.out_of_time:
        return "the time budget is spent"
    if not timings:
        return None
    if strategy.name == FIRST_TO_WIN and (winner := _quickest(timings, baseline)) != baseline:
        return f"{winner} won first"
    best = min(timings, key=lambda name: timings[name].seconds)
    is_fused = getattr(passed[best], "beats_compilers", False)
    if is_fused and getattr(backend, "runs_own_kernels", False):
        return f"it fuses nothing, and {best} does"
    if not _is_slow(backend):
        return None
    if is_fused:
        return f"slow to build, and it cannot fuse as much as {best} does"
    share = (trial.fastest_possible or 0) / timings[best].seconds
    if share >= GOOD_ENOUGH and strategy.name != HIGHEST_THROUGHPUT:
        return f"slow to build, and {best} reaches {share:.0%} of the bandwidth limit"
    return None


def _meter(candidate: Candidate, runner: Runner, trial: Trial, held_before: int) -> None:
    call, device = functools.partial(trial.timed, runner), trial.device
    kept = max(0, meters.gpu_bytes_held(device) - held_before)
    peak = None if getattr(runner, "own_allocator", False) else meters.peak_bytes(call, device)
    candidate.peak_bytes = None if peak is None else kept + peak
    candidate.watts = meters.watts(call, device)


def _time_per_row(choice: Choice, passed: dict[str, Runner], trial: Trial, strategy: Strategy) -> dict[str, Timing]:
    if trial.at_batch is None:
        choice.remark = "its calls have no batch to vary, so the lowest latency won"
        return {}
    with watching_load(trial.device) as load:
        peaks = find_peaks(passed, trial.at_batch, trial.batch_sizes, trial.device, strategy)
    choice.busy |= load.was_busy
    for name in passed:
        candidate = choice.candidates[name]
        if peak := peaks.get(name):
            candidate.batch_size, candidate.batch_seconds = peak.batch_size, peak.timing.seconds
        else:
            candidate.reason = "over the latency budget at every batch size"
    if not peaks:
        choice.remark = "no candidate meets the latency budget, so the lowest latency won"
    return {name: peak.per_row for name, peak in peaks.items()}


def _quickest(timings: dict[str, Timing], baseline: str) -> str:
    better = [name for name in timings if baseline not in timings or timings[name].clearly_beats(timings[baseline])]
    return min(better, key=lambda name: timings[name].seconds, default=baseline)

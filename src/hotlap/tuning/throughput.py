"""Finds the batch size at which each candidate does the most rows in a second."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from hotlap.backends import Runner
from hotlap.tuning.strategy import Strategy
from hotlap.tuning.timing import CandidateFailed, Timing, blamed, clock, time_calls

LARGEST_BATCH = 1024
LONGEST_CALL = 2.0  # seconds
WORTHWHILE_GAIN = 1.05
PATIENCE = 2  # doublings without such a gain

AtBatch = Callable[[int], Callable[[Runner], object]]  # a batch size -> one call of that size that can be repeated


@dataclass(frozen=True)
class Peak:
    batch_size: int
    timing: Timing

    @property
    def per_row(self) -> Timing:
        return Timing(tuple(seconds / self.batch_size for seconds in self.timing.rounds))


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("out of memory", "allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def batch_sizes_to_try(at_batch: AtBatch, runner: Runner, device: torch.device, strategy: Strategy) -> list[int]:
    """Double the batch until `runner` runs out of memory or stops gaining."""
    sizes: list[int] = []
    best, stalls, batch = math.inf, 0, 1
    while batch <= LARGEST_BATCH and stalls < PATIENCE and not (sizes and strategy.out_of_time):
        try:
            call = functools.partial(at_batch(batch), runner)
            seconds = min(clock(call, device) for _ in range(3))
        except Exception as error:
            if not sizes or not is_out_of_memory(error):
                raise
            break
        del call
        sizes.append(batch)
        if seconds > LONGEST_CALL:
            break
        stalls = 0 if seconds / batch * WORTHWHILE_GAIN < best else stalls + 1
        best, batch = min(best, seconds / batch), batch * 2
    return sizes


def find_peaks(
    runners: Mapping[str, Runner], at_batch: AtBatch, sizes: Sequence[int], device: torch.device, strategy: Strategy
) -> dict[str, Peak]:
    """Each runner's best batch size within the latency budget. One that meets it at no size is left out."""
    peaks: dict[str, Peak] = {}
    running = dict(runners)
    for batch in sorted(sizes):
        calls = _calls_that_fit(running, at_batch, batch)
        timings = time_calls(calls, device) if calls else {}
        del calls
        running = {name: running[name] for name, timing in timings.items() if timing.seconds <= strategy.latency_budget}
        for name in running:
            peak = Peak(batch, timings[name])
            if name not in peaks or peak.per_row.clearly_beats(peaks[name].per_row):
                peaks[name] = peak
        if not running or strategy.out_of_time:
            break
    return peaks


def _calls_that_fit(runners: Mapping[str, Runner], at_batch: AtBatch, batch: int) -> dict[str, Callable[[], object]]:
    calls: dict[str, Callable[[], object]] = {}
    call = None
    for name, runner in runners.items():
        try:
            call = call or at_batch(batch)
            call(runner)
            calls[name] = functools.partial(blamed, name, call, runner)
        except (Exception, SystemExit) as error:
            if not is_out_of_memory(error):
                raise CandidateFailed(name, error) from error
    return calls

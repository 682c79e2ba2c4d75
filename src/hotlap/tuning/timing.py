"""Times calls fairly."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

MOST_ROUNDS = 15
ROUND_SECONDS = 0.02
TOTAL_SECONDS = 1.5
SMALLEST_GAIN = 0.02


@dataclass(frozen=True)
class Timing:
    rounds: tuple[float, ...]  # seconds per call

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def clearly_beats(self, other: "Timing") -> bool:
        """Rounds are compared in pairs, because the two of a pair ran under the same load."""
        pairs = list(zip(self.rounds, other.rounds, strict=False))
        return sum(mine < (1 - SMALLEST_GAIN) * theirs for mine, theirs in pairs) >= 0.75 * len(pairs)


class CandidateFailed(Exception):
    """While it was timed. The arguments are its name and the error."""


def blamed(name: str, function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except (Exception, SystemExit) as error:
        raise CandidateFailed(name, error) from error


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def clock(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Seconds per call, with the device idle before and after."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / repeats


def time_calls(calls: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, Timing]:
    """Time warmed-up calls in turns, so that a change in the machine's load falls on all of them alike."""
    once = {name: clock(call, device) for name, call in calls.items()}
    repeats = {name: max(1, min(1000, int(ROUND_SECONDS / seconds))) for name, seconds in once.items()}
    count = min(MOST_ROUNDS, max(3, int(TOTAL_SECONDS / sum(max(s, ROUND_SECONDS) for s in once.values()))))
    rounds = [{name: clock(call, device, repeats[name]) for name, call in calls.items()} for _ in range(count)]
    return {name: Timing(tuple(times[name] for times in rounds)) for name in calls}

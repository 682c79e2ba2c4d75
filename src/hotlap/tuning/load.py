"""Tells whether others were using a device while something was timed on it."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from hotlap.tuning.timing import clock

LOOK_SECONDS = 0.05
SHORTEST_STALL = 0.0005  # seconds; a scheduler's slice is longer, on a CPU and on a GPU
BUSY_SHARE = 0.3


@dataclass
class Load:
    was_busy: bool = False


@contextlib.contextmanager
def watching_load(device: torch.device) -> Iterator[Load]:
    load = Load(is_busy(device))
    yield load
    load.was_busy = load.was_busy or is_busy(device)


def is_busy(device: torch.device) -> bool:
    """A tiny task is done at once, unless it waits for its turn. A second look rules out a passing stall."""
    return all(_stalled_share(device) > BUSY_SHARE for _ in range(2))


def _stalled_share(device: torch.device) -> float:
    # On a CPU it is just large enough for all of PyTorch's threads.
    data = torch.ones(torch.get_num_threads() * 2**15 + 1, dtype=torch.float32, device=device)
    clock(data.sum, device)
    end = time.perf_counter() + LOOK_SECONDS
    times = [clock(data.sum, device)]
    while time.perf_counter() < end:
        times.append(clock(data.sum, device))
    return sum(seconds for seconds in times if seconds > SHORTEST_STALL) / sum(times)

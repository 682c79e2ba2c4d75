"""Times calls fairly, and measures the memory bandwidth that bounds them."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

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


@functools.cache
def read_bandwidth(device: torch.device) -> float:
    """Bytes per second that the device reads from a buffer much larger than its caches."""
    if device.type == "cuda":
        from hotlap.kernels.bandwidth import sum_blocks

        mebibytes = max(1, min(1024, torch.cuda.mem_get_info(device)[0] // 2**21))
        data = torch.rand(mebibytes * 2**18, device=device, generator=torch.Generator(device))
        with torch.cuda.device(device):
            return data.nbytes / min(clock(lambda: sum_blocks(data), device, 20) for _ in range(5))
    data = torch.ones(2**15, 2**12, device=device, dtype=torch.float32)
    reads = (data.sum, lambda: data @ data[0])
    return data.nbytes / min(clock(read, device) for read in reads for _ in range(4))

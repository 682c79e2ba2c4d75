"""Finds the launch settings with which a whole step is fastest. Its kernels overlap, so none can be timed alone."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from triton.runtime.errors import OutOfResources

from hotlap.kernels.settings import Options, Settings

SMALLEST_GAIN = 0.001
FINALISTS = 3


def first_of(options: Options) -> Settings:
    return {role: listed[0] for role, listed in options.items()}


def affordable(options: Options) -> Options:
    """Compiling is what takes the time, and each core compiles one option of every role."""
    cores = len(os.sched_getaffinity(0))
    return {role: listed[: max(3, cores)] for role, listed in options.items()}


def compile_all(options: Options, launch: Callable[[Settings], object]) -> None:
    """Launch every option once, from several threads. Triton's compiler leaves Python's lock for most of its work."""

    def attempt(index: int) -> None:
        with contextlib.suppress(OutOfResources):
            launch({role: listed[min(index, len(listed) - 1)] for role, listed in options.items()})

    count = max(map(len, options.values()))
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(attempt, range(count)))


def fastest(options: Options, seconds: Callable[[Settings], float]) -> Settings:
    """Change one role at a time, and then go over the best few again, now with their final neighbours."""

    def attempt(settings: Settings) -> float:
        try:
            return seconds(settings)
        except OutOfResources:
            return math.inf

    best, ranked = first_of(options), dict(options)
    for _, role in itertools.product(range(2), options):
        times = {option: attempt(best | {role: option}) for option in dict.fromkeys([best[role], *ranked[role]])}
        times[best[role]] *= 1 - SMALLEST_GAIN
        ranked[role] = sorted(times, key=times.__getitem__)[:FINALISTS]
        best[role] = ranked[role][0]
    return best

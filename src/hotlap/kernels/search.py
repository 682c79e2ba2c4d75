"""Finds the launch settings with which a whole step is fastest. Its kernels overlap, so none can be timed alone."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from triton.runtime.errors import OutOfResources

from hotlap.kernels.settings import Options, Settings

SMALLEST_GAIN = 0.001


def first_of(options: Options) -> Settings:
    return {role: listed[0] for role, listed in options.items()}


def compile_all(launches: Sequence[tuple[Callable[[Settings], object], Options]]) -> None:
    """Launch every option once, from several threads. Triton's compiler leaves Python's lock for much of its work."""

    def attempt(launch: Callable[[Settings], object], options: Options, index: int) -> None:
        with contextlib.suppress(OutOfResources):
            launch({role: listed[min(index, len(listed) - 1)] for role, listed in options.items()})

    jobs = [(launch, options, i) for launch, options in launches for i in range(max(map(len, options.values())))]
    with ThreadPoolExecutor() as pool:
        for future in [pool.submit(attempt, *job) for job in jobs]:
            future.result()


def fastest(options: Options, seconds: Callable[[Settings], float]) -> Settings:
    """Change one role at a time, and then go over them again, now with their final neighbours."""

    def attempt(settings: Settings) -> float:
        try:
            return seconds(settings)
        except OutOfResources:
            return math.inf

    best = first_of(options)
    for _, role in itertools.product(range(2), options):
        if len(options[role]) > 1:
            times = {option: attempt(best | {role: option}) for option in options[role]}
            times[best[role]] *= 1 - SMALLEST_GAIN
            best[role] = min(times, key=times.__getitem__)
    return best

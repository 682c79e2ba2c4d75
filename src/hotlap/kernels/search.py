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


def each_option(options: Options) -> list[Settings]:
    """As few settings as it takes to have every option in one of them."""
    count = max(map(len, options.values()))
    return [{role: listed[min(index, len(listed) - 1)] for role, listed in options.items()} for index in range(count)]


def run_in_threads(launches: Sequence[Callable[[], object]]) -> None:
    """To compile their kernels side by side: Triton's compiler leaves Python's lock for much of its work."""

    def attempt(launch: Callable[[], object]) -> None:
        with contextlib.suppress(OutOfResources):
            launch()

    with ThreadPoolExecutor() as pool:
        list(pool.map(attempt, launches))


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

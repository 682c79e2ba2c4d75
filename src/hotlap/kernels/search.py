"""Finds the launch settings with which a whole step is fastest. Its kernels overlap, so none can be timed alone."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

from triton.runtime import build
from triton.runtime.errors import OutOfResources

from hotlap.kernels.settings import Options, Settings

SMALLEST_GAIN = 0.001


def first_of(options: Options) -> Settings:
    return {role: listed[0] for role, listed in options.items()}


def each_option(options: Options) -> list[Settings]:
    """As few settings as it takes to have every option in one of them."""
    count = max(map(len, options.values()))
    return [{role: listed[min(index, len(listed) - 1)] for role, listed in options.items()} for index in range(count)]


@functools.cache
def _keep_launchers_apart() -> None:
    """Triton 3.6 gives all kernels' launchers one module name, and Python reloads such modules into one object.

    A thread could then take another's launcher for its own kernel. So each load gets a copy.
    """
    load = getattr(build, "_load_module_from_path", None)
    lock = threading.Lock()

    def load_copy(name: str, path: str) -> ModuleType:
        module = ModuleType(name)
        with lock:
            vars(module).update(vars(load(name, path)))  # type: ignore[misc]
        return module

    if load is not None:
        build._load_module_from_path = load_copy


def run_in_threads(launches: Sequence[Callable[[], object]]) -> None:
    """To compile their kernels side by side: Triton's compiler leaves Python's lock for much of its work."""

    def attempt(launch: Callable[[], object]) -> None:
        with contextlib.suppress(OutOfResources):
            launch()

    _keep_launchers_apart()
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

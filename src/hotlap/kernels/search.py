"""Finds the launch settings with which a whole step is fastest. Its kernels overlap, so none can be timed alone."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import triton
from triton.runtime import build
from triton.runtime.errors import OutOfResources

from hotlap.kernels.settings import Options, Settings

SMALLEST_GAIN = 0.001
_ONE_AT_A_TIME = threading.Lock()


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


@contextlib.contextmanager
def _compiling_instead_of_launching() -> Iterator[None]:
    """In this thread. Each kernel compiles once, beside the others: Triton's compiler often leaves Python's lock."""
    run, thread = triton.JITFunction.run, threading.get_ident()
    caches: dict[int, dict[Any, Any]] = {}

    def warm_up(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> Any:
        caches[id(kernel)] = kernel.device_caches
        return run(kernel, *arguments, warmup=warmup or threading.get_ident() == thread, **options)

    triton.JITFunction.run = warm_up
    try:
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            yield
    finally:
        triton.JITFunction.run = run
        for by_device in caches.values():
            for compiled, *_ in by_device.values():
                _forget_failures(compiled)


def _forget_failures(compiled: dict[str, Any]) -> None:
    """Triton 3.8 would raise the same error at each later launch, though its cause, such as a full disk, is gone."""
    for key, kernel in list(compiled.items()):
        if isinstance(kernel, triton.FutureKernel) and kernel.future.exception():
            del compiled[key]


def compile_ahead(launches: Sequence[Callable[[], object]]) -> None:
    """The first round leaves the kernels' results unwritten. The second builds their launchers, and may raise."""

    def attempt(launch: Callable[[], object]) -> None:
        with contextlib.suppress(OutOfResources):
            launch()

    with _ONE_AT_A_TIME, _compiling_instead_of_launching():
        for launch in launches:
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
    roles = [role for role in options if len(options[role]) > 1]
    for role in roles * 2 if len(roles) > 1 else roles:
        times = {option: attempt(best | {role: option}) for option in options[role]}
        times[best[role]] *= 1 - SMALLEST_GAIN
        best[role] = min(times, key=times.__getitem__)
    return best

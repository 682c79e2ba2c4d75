"""What a benchmark watches beside the clock: compilations, memory, other users of the card, and the machine."""

import contextlib
import functools
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch
from torch._dynamo.utils import counters

from hotlap.tuning.meters import package_version, processor_facts, take_gpu_peak
from hotlap.tuning.timing import clock

LONGEST_PRODUCT = 0.01  # seconds


@contextlib.contextmanager
def compilations() -> Iterator[list[str]]:
    """Yield a list that, after the block, names each graph that torch.compile built and each new Triton kernel."""
    found: list[str] = []
    graphs = counters["stats"]["unique_graphs"]
    with contextlib.ExitStack() as stack:
        if triton := sys.modules.get("triton"):
            stack.callback(
                setattr, triton.knobs.runtime, "jit_post_compile_hook", triton.knobs.runtime.jit_post_compile_hook
            )
            triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: found.append(fn.name)
        yield found
    found += ["torch.compile"] * (counters["stats"]["unique_graphs"] - graphs)


def take_peak_memory(device: torch.device) -> int:
    """On a GPU, the most that tensors have held since the last call; on a CPU, that the process ever has."""
    if device.type == "cuda":
        return take_gpu_peak(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@functools.cache
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations per second in the device's fastest product of square matrices."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        matrix = torch.randn(size, size, device=device, dtype=dtype, generator=torch.Generator(device))
        product = functools.partial(torch.nn.functional.linear, matrix, matrix)
        seconds = min(clock(product, device, 10 if device.type == "cuda" else 1) for _ in range(5))
        best = max(best, 2 * size**3 / seconds)
        if seconds > LONGEST_PRODUCT:
            break
    return best


@contextlib.contextmanager
def other_users(device: torch.device) -> Iterator[Callable[[], bool | None]]:
    """Yield a function that, after the block, tells whether another process used the card. None if it cannot."""
    if device.type != "cuda" or sys.platform != "linux":
        yield lambda: None
        return
    from hotlap.gpus.watch import watch_card

    with watch_card(card_name(device)) as watch:
        yield lambda: watch.shared


def card_name(device: torch.device) -> str:
    """What tells this device from all others."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else platform.node()


def environment(device: torch.device) -> dict[str, Any]:
    processor = (processor_facts() or {}).get("model name") or platform.processor() or "CPU"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else processor
    packages = {package: package_version(package) for package in ("hotlap", "torch", "transformers", "triton")}
    return {"device": name, "threads": torch.get_num_threads(), "python": platform.python_version(), **packages}

"""What a candidate costs beside time: memory and power. And NVTX ranges, and what the machine has."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import pynvml
import torch

from hotlap.torch_compat import allocations_during
from hotlap.tuning.timing import synchronize

POWER_SECONDS = 0.45  # The driver updates its energy counter about ten times a second.


def package_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def processor_facts() -> dict[str, str] | None:
    """What Linux says about the first core. None on other systems."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return None
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def nvtx_is_on() -> bool:
    return os.environ.get("HOTLAP_NVTX") == "1" and torch.cuda.is_available()


@contextlib.contextmanager
def nvtx_range(name: str) -> Iterator[None]:
    with torch.cuda.nvtx.range("{}", f"hotlap {name}") if nvtx_is_on() else contextlib.nullcontext():
        yield


def gpu_bytes_held(device: torch.device) -> int:
    """By tensors, and by the pools of CUDA graphs, which keep their intermediate results' memory for good."""
    if device.type != "cuda":
        return 0
    return sum(
        segment["allocated_size" if tuple(segment["segment_pool_id"]) == (0, 0) else "total_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == (device.index or 0)
    )


# PyTorch keeps one peak for each GPU. This holds what it stood at whenever `peak_bytes` had to reset it.
_earlier_peaks: dict[torch.device, int] = {}


def take_gpu_peak(device: torch.device) -> int:
    """The most that tensors have held since the last call of this function."""
    peak = max(_earlier_peaks.pop(device, 0), torch.cuda.max_memory_allocated(device))
    torch.cuda.reset_peak_memory_stats(device)
    return peak


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """The most that PyTorch's allocator lends during one call."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        _earlier_peaks[device] = take_gpu_peak(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    changes = allocations_during(call) if device.type == "cpu" else None
    return None if changes is None else max(itertools.accumulate(changes, initial=0))


def watts(call: Callable[[], object], device: torch.device) -> float | None:
    """The whole card's mean power while `call` is repeated, or None if the driver does not tell."""
    if device.type != "cuda":
        return None
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
        updates = [(0.0, pynvml.nvmlDeviceGetTotalEnergyConsumption(card))]  # seconds, millijoules

        def poll() -> None:
            end = time.perf_counter() + POWER_SECONDS
            with contextlib.suppress(pynvml.NVMLError):
                while time.perf_counter() < end:
                    if (energy := pynvml.nvmlDeviceGetTotalEnergyConsumption(card)) != updates[-1][1]:
                        updates.append((time.perf_counter(), energy))
                    time.sleep(0.002)

        poller = threading.Thread(target=poll)
        poller.start()
        stack.callback(poller.join)
        while poller.is_alive():
            call()
            synchronize(device)
        if len(updates) > 2:
            (start, first), (end, last) = updates[1], updates[-1]
            return float((last - first) / 1000 / (end - start))
    return None

"""Measures the memory bandwidth that bounds a step."""

from importlib.util import find_spec
from typing import NamedTuple

import torch

from hotlap.tuning.load import watching_load
from hotlap.tuning.timing import clock


class Bandwidth(NamedTuple):
    bytes_per_second: float
    was_busy: bool  # Then it is too low, and is measured again next time.


_measured: dict[torch.device, Bandwidth] = {}


def bandwidth_of(device: torch.device) -> Bandwidth:
    earlier = _measured.get(device, Bandwidth(0.0, was_busy=True))
    if earlier.was_busy:
        with watching_load(device) as load:
            speed = _measure(device)
        _measured[device] = Bandwidth(max(speed, earlier.bytes_per_second), load.was_busy)
    return _measured[device]


def read_bandwidth(device: torch.device) -> float:
    """Bytes per second that the device reads from a buffer much larger than its caches."""
    return (_measured.get(device) or bandwidth_of(device)).bytes_per_second


def _measure(device: torch.device) -> float:
    if device.type == "cuda":
        read = torch.sum
        if find_spec("triton"):
            from hotlap.kernels.bandwidth import sum_blocks as read  # type: ignore[assignment]

        mebibytes = max(1, min(1024, torch.cuda.mem_get_info(device)[0] // 2**21))
        data = torch.rand(mebibytes * 2**18, device=device, generator=torch.Generator(device))
        with torch.cuda.device(device):
            return data.nbytes / min(clock(lambda: read(data), device, 20) for _ in range(5))
    data = torch.ones(2**15, 2**12, device=device, dtype=torch.float32)
    reads = (data.sum, lambda: data @ data[0])
    return data.nbytes / min(clock(one, device) for one in reads for _ in range(4))

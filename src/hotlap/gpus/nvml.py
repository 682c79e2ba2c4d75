"""What the NVIDIA driver says about each card."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import pynvml

from hotlap.errors import HotlapError
from hotlap.gpus.text import MIB

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_NOT_OFFERED = (pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_NOT_SUPPORTED)


class NoDriver(HotlapError):
    """The machine has no NVIDIA driver."""


@dataclass(frozen=True)
class Card:
    index: int  # as in nvidia-smi
    uuid: str = ""  # empty if the card has never answered
    name: str = ""
    total: int = 0
    used: int = 0  # without the driver's own share
    graphics: int = 0  # the part of `used` that belongs to graphics-only processes
    processes: dict[int, int | None] = field(default_factory=dict)  # compute: pid -> bytes
    clients: int = 0  # compute processes; a container may list several under one pid
    problem: str | None = None  # why its state is unknown

    def idle(self, max_used: int) -> bool:
        return self.problem is None and not self.clients and self.used - self.graphics < max_used


class Driver:
    """An open NVML session. Each card is asked alone, so that a broken one spoils only its own answer."""

    def __init__(self) -> None:
        self._identities: dict[int, tuple[str, str]] = {}
        self._distances: dict[tuple[int, int], int] = {}
        self.count = 0

    def __enter__(self) -> Self:
        try:
            pynvml.nvmlInit()
            self.count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value in _NO_DRIVER:
                raise NoDriver(f"no NVIDIA driver found ({error}): use a machine where nvidia-smi works") from None
            raise HotlapError(f"the NVIDIA driver does not answer ({error}): check that nvidia-smi works") from None
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def cards(self) -> list[Card]:
        return [self.card(index) for index in range(self.count)]

    def card(self, index: int) -> Card:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            if index not in self._identities:
                self._identities[index] = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
            return _read(handle, index, *self._identities[index])
        except pynvml.NVMLError as error:
            return Card(index, *self._identities.get(index, ("", "")), problem=f"it does not answer ({error})")

    def load(self, index: int) -> int | None:
        """Percent of the last moment in which a kernel ran."""
        try:
            return pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByIndex(index)).gpu
        except pynvml.NVMLError:
            return None

    def distance(self, one: int, other: int) -> int:
        """0 over NVLink, else NVML's rank of the PCIe path: 10 for one switch, up to 50 across sockets."""
        pair = min(one, other), max(one, other)
        if pair not in self._distances:
            self._distances[pair] = _distance(*pair)
        return self._distances[pair]


def _read(handle: Any, index: int, uuid: str, name: str) -> Card:
    if _is_partitioned(handle):
        return Card(index, uuid, name, problem="it is split into MIG instances")
    try:
        total, used = _memory(handle)
    except pynvml.NVMLError_NotSupported:
        return Card(index, uuid, name, problem="it reports no memory of its own (unified memory)")
    compute = _processes(handle, "Compute")
    processes = {process.pid: process.usedGpuMemory for process in compute}
    drawing = _processes(handle, "Graphics") if used else []
    graphics = sum(process.usedGpuMemory or 0 for process in drawing if process.pid not in processes)
    return Card(index, uuid, name, total, used, min(graphics, used), processes, len(compute))


def _is_partitioned(handle: Any) -> bool:
    try:
        return pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE
    except pynvml.NVMLError as error:
        if error.value in _NOT_OFFERED:
            return False
        raise


def _memory(handle: Any) -> tuple[int, int]:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        return memory.total, memory.used
    except pynvml.NVMLError as error:
        if error.value not in (*_NOT_OFFERED, pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH):
            raise
    # The first version counts the driver's own share as used (480 MiB on an idle H100) without saying how much.
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return memory.total, max(0, memory.used - max(512 * MIB, memory.total // 100))


def _processes(handle: Any, kind: str) -> list[Any]:
    """Empty where the driver keeps no list, as in some containers: memory alone then tells a busy card."""
    for version in ("v3", "v2"):
        if query := getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}", None):
            try:
                return query(handle)
            except pynvml.NVMLError as error:
                if error.value not in _NOT_OFFERED:
                    raise
    return []


def _distance(one: int, other: int) -> int:
    with suppress(pynvml.NVMLError):
        pair = pynvml.nvmlDeviceGetHandleByIndex(one), pynvml.nvmlDeviceGetHandleByIndex(other)
        with suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
                return 0
        return pynvml.nvmlDeviceGetTopologyCommonAncestor(*pair)
    return pynvml.NVML_TOPOLOGY_SYSTEM

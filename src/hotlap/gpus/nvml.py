"""What the NVIDIA driver says about each card. Drivers misreport, so every reply is checked before it is believed."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import pynvml

from hotlap.errors import HotlapError
from hotlap.gpus.family import vitals
from hotlap.gpus.text import GIB, MIB

CONTEXT = 3 * GIB // 2  # more than a CUDA context takes on any card

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_NOT_OFFERED = (pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_NOT_SUPPORTED)
# pynvml decodes text and sizes arrays by what the driver said, so nonsense raises from inside it.
_BAD_REPLY = (pynvml.NVMLError, ValueError, IndexError, MemoryError)
_UUID = re.compile(r"GPU-[0-9A-Za-z-]{1,90}")
_MOST_CARDS = 1024
_MOST_MEMORY = 2**44
_MPS_SERVER = "nvidia-cuda-mps"  # the kernel cuts names to 15 letters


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
    problem: str | None = None  # why it can't be handed out
    lost: bool = False  # CUDA may leave it out, and then numbers the later cards differently
    split: bool = False  # into MIG instances, which change how CUDA numbers all cards
    exclusive: bool = False  # its compute mode admits one process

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
            cause = _cause(error)
            if error.value in _NO_DRIVER:
                raise NoDriver(f"no NVIDIA driver found ({cause}): use a machine where nvidia-smi works") from None
            raise HotlapError(f"the NVIDIA driver does not answer ({cause}): check that nvidia-smi works") from None
        if self.count > _MOST_CARDS:
            raise HotlapError(f"the NVIDIA driver reports {self.count} GPUs: check that nvidia-smi works")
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
                self._identities[index] = self._uuid(handle), _name(handle)
            return _read(handle, index, *self._identities[index])
        except _BAD_REPLY as error:
            uuid, name = self._identities.get(index, ("", ""))
            return Card(index, uuid, name, problem=f"it does not answer ({_cause(error)})", lost=True)

    def _uuid(self, handle: Any) -> str:
        uuid = pynvml.nvmlDeviceGetUUID(handle)
        if not _UUID.fullmatch(uuid) or any(uuid == known for known, _ in self._identities.values()):
            raise ValueError(uuid)
        return uuid

    def load(self, index: int) -> int | None:
        """Percent of the last moment in which a kernel ran."""
        try:
            percent = pynvml.nvmlDeviceGetUtilizationRates(pynvml.nvmlDeviceGetHandleByIndex(index)).gpu
        except pynvml.NVMLError:
            return None
        return percent if percent <= 100 else None

    def distance(self, one: int, other: int) -> int:
        """0 over NVLink, else NVML's rank of the PCIe path: 10 for one switch, up to 50 across sockets."""
        pair = min(one, other), max(one, other)
        if pair not in self._distances:
            self._distances[pair] = _distance(*pair)
        return self._distances[pair]


def is_renumbered(cards: list[Card], index: int) -> bool:
    """Whether CUDA may know the card that nvidia-smi calls `index` by another number."""
    return any(card.split or (card.lost and card.index < index) for card in cards)


def _cause(error: Exception) -> str:
    if not isinstance(error, pynvml.NVMLError):
        return "its reply makes no sense"
    try:
        return str(error)
    except UnicodeDecodeError:
        return f"error {error.value}"


def _name(handle: Any) -> str:
    """Empty if it is unknown. The card works without one."""
    try:
        name = pynvml.nvmlDeviceGetName(handle)
    except _BAD_REPLY:
        return ""
    return name if name.isprintable() else ""


def _read(handle: Any, index: int, uuid: str, name: str) -> Card:
    if _is_partitioned(handle):
        return Card(index, uuid, name, problem="it is split into MIG instances", split=True)
    mode = _compute_mode(handle)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return Card(index, uuid, name, problem="its compute mode is Prohibited")
    try:
        total, used = _memory(handle)
    except pynvml.NVMLError_NotSupported:
        return Card(index, uuid, name, problem="it reports no memory of its own (unified memory)")
    if not 0 < total < _MOST_MEMORY or used > total:
        return Card(index, uuid, name, problem="the driver reports an impossible amount of memory")
    compute = _clients(handle)
    processes = {process.pid: _amount(process, total) for process in compute if 0 < process.pid < 2**31}
    graphics = 0
    with suppress(*_BAD_REPLY):  # Without this list, a desktop's memory only makes the card look busier.
        drawing = _processes(handle, "Graphics") if used else []
        amounts = {process.pid: _amount(process, used) for process in drawing if process.pid not in processes}
        graphics = sum(filter(None, amounts.values()))
    return Card(
        index,
        uuid,
        name,
        total,
        used,
        min(graphics, used),
        processes,
        len(compute),
        exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )


def _clients(handle: Any) -> list[Any]:
    """The compute processes. An MPS server stays on a card when it is idle, so its clients count in its place."""
    listed = _processes(handle, "Compute")
    clients = [process for process in listed if not _is_mps_server(process.pid)]
    if len(clients) < len(listed):
        known = {process.pid for process in listed}
        clients += [process for process in _processes(handle, "MPSCompute") if process.pid not in known]
    return clients


def _is_mps_server(pid: int) -> bool:
    process = vitals(pid)
    return process is not None and process.name == _MPS_SERVER


def _amount(process: Any, most: int) -> int | None:
    amount = process.usedGpuMemory
    return amount if amount is not None and amount <= most else None


def _compute_mode(handle: Any) -> int | None:
    try:
        return pynvml.nvmlDeviceGetComputeMode(handle)
    except pynvml.NVMLError:
        return None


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
                if error.value not in (*_NOT_OFFERED, pynvml.NVML_ERROR_NO_PERMISSION):
                    raise
    return []


def _distance(one: int, other: int) -> int:
    with suppress(pynvml.NVMLError):
        pair = pynvml.nvmlDeviceGetHandleByIndex(one), pynvml.nvmlDeviceGetHandleByIndex(other)
        with suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetP2PStatus(*pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK) == pynvml.NVML_P2P_STATUS_OK:
                return 0
        return min(pynvml.nvmlDeviceGetTopologyCommonAncestor(*pair), pynvml.NVML_TOPOLOGY_SYSTEM)
    return pynvml.NVML_TOPOLOGY_SYSTEM

"""Records a function's GPU work as a CUDA graph."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Captured:
    graph: torch.cuda.CUDAGraph
    result: Any

    def __call__(self) -> Any:
        """Replay the work. The result is overwritten by the next replay of any graph of the same pool."""
        self.graph.replay()
        return self.result


_ANCHORS: dict[torch.device, list[Captured]] = {}  # never replayed


@functools.cache
def side_stream(device: int, purpose: str) -> torch.cuda.Stream:
    """One for each purpose, because a capture would take in any other work on its stream."""
    # PyTorch deals streams out from a small pool. At this priority, other code is unlikely to get the same one.
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying a dead CUDA graph would break the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def stopping_before_waits() -> Iterator[None]:
    """A wait for the GPU inside a capture leaves PyTorch's random generator broken, so raise just before one."""
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        yield
        return
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def _multiply(matrix: torch.Tensor) -> None:
    """Through both of cuBLAS's interfaces."""
    torch.addmm(matrix[0], matrix, matrix @ matrix)


def _pin_workspaces(matrix: torch.Tensor) -> None:
    """Have cuBLAS take this stream's workspaces from a pool that is never freed.

    All graphs of the stream use them, and PyTorch frees them whenever `torch.compile` captures or, in later releases,
    when any one graph dies. Memory that is allocated during a capture comes from that graph's pool.
    """
    kept = _ANCHORS.setdefault(matrix.device, [])
    del kept[1:]
    kept.append(_record(lambda: _multiply(matrix), kept[0] if kept else None))


def _record(function: Callable[[], Any], share_with: Captured | None) -> Captured:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(share_with.graph.pool() if share_with else None, capture_error_mode="thread_local")
    try:
        result = function()
    except BaseException:
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
    return Captured(graph, result)


def capture(function: Callable[[], Any], share_with: Captured | None = None) -> Captured:
    """Run `function` once, so that it compiles whatever it needs, and then capture it on the current device.

    `torch.cuda.graph` would also wait for the device and empty its allocator, which is too slow inside a call.
    """
    stream = side_stream(torch.cuda.current_device(), "capture")
    matrix = torch.zeros(16, 16, dtype=torch.half, device="cuda")
    _multiply(matrix)  # cuBLAS cannot start up during a capture.
    with _ONE_AT_A_TIME, _without_collection():
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                _pin_workspaces(matrix)
                function()
                return _record(function, share_with)
        finally:
            torch.cuda.current_stream().wait_stream(stream)

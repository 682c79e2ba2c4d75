"""Records a function's GPU work as a CUDA graph."""

import contextlib
import functools
import gc
import threading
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


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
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


def capture(function: Callable[[], Any], share_with: Captured | None = None) -> Captured:
    """Run `function` once, so that it compiles whatever it needs, and then capture it on the current device.

    `torch.cuda.graph` would also wait for the device and empty its allocator, which is too slow inside a call.
    """
    stream, graph = _side_stream(torch.cuda.current_device()), torch.cuda.CUDAGraph()
    with _ONE_AT_A_TIME, _without_collection():
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                function()
                graph.capture_begin(share_with.graph.pool() if share_with else None, capture_error_mode="thread_local")
                try:
                    result = function()
                except BaseException:
                    with contextlib.suppress(RuntimeError):
                        graph.capture_end()
                    raise
                graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
    return Captured(graph, result)

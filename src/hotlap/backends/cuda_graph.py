"""The module's own kernels, replayed without Python in between."""

import contextlib
import threading
from collections.abc import Sequence

import torch
from torch import nn

from hotlap.backends import Runner
from hotlap.backends.capture import Captured, capture, stopping_before_waits
from hotlap.errors import Unsupported
from hotlap.graphs.calls import Tensors, copies
from hotlap.graphs.graph import Graph
from hotlap.torch_compat import raw_stream

MOST_CAPTURES = 256
MOST_BUFFER_BYTES = 2**31  # Each capture keeps its inputs and outputs. Shapes past either limit run uncaptured.


class CudaGraph:
    name = "cuda_graph"
    runs_own_kernels = True

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        if not on_one_gpu(module, graph):
            raise Unsupported("it needs the weights and every input on one NVIDIA GPU")
        return Replayer(module.forward, graph.examples[0])


def on_one_gpu(module: nn.Module, graph: Graph) -> bool:
    devices = {tensor.device for tensor in (*graph.examples[0], *module.parameters(), *module.buffers())}
    return len(devices) == 1 and devices.pop().type == "cuda"


def replayed_if_possible(runner: Runner, module: nn.Module, graph: Graph) -> Runner:
    """For a compiled runner that reads the module's own weights. The report shows which of the two it became."""
    if on_one_gpu(module, graph):
        runner(*graph.examples[0])  # A failure to compile is not a failure to capture.
        with contextlib.suppress(Unsupported):
            return Replayer(runner, graph.examples[0])
    return runner


class Replayer:
    """Captures `function` once for each set of input shapes. Inputs are copied in, and results are copied out."""

    cuda_graph = True

    def __init__(self, function: Runner, example: Tensors) -> None:
        self.function, self.device = function, example[0].device
        self.captures: dict[tuple[torch.Size, ...], tuple[Tensors, Captured]] = {}
        self.buffer_bytes = 0
        self.lock = threading.Lock()
        self.stream = raw_stream(self.device)
        if hasattr(function, "artefact"):
            self.artefact = function.artefact
        try:
            self._capture(example, self._without_waiting)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise Unsupported(f"it cannot be captured: {str(error).splitlines()[0]}") from error

    def __call__(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor] | None:
        return self._run(tensors, may_capture=True)

    def replay(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor] | None:
        """None if these shapes have not been captured."""
        return self._run(tensors, may_capture=False)

    def _run(self, tensors: Tensors, may_capture: bool) -> Sequence[torch.Tensor] | None:
        with self.lock:
            stream = raw_stream(self.device)
            if stream != self.stream:  # The last call may still be using the buffers.
                if torch.cuda.is_current_stream_capturing():
                    raise Unsupported("the caller is capturing a CUDA graph of its own")
                torch.cuda.synchronize(self.device)
                self.stream = stream
            entry = self.captures.get(tuple([tensor.shape for tensor in tensors]))
            if entry is None:
                if not may_capture:
                    return None
                if len(self.captures) >= MOST_CAPTURES or self.buffer_bytes >= MOST_BUFFER_BYTES:
                    return self.function(*tensors)  # type: ignore[no-any-return]
                entry = self._capture(tensors, self.function)
            for buffer, tensor in zip(entry[0], tensors, strict=True):
                buffer.copy_(tensor)
            return [output.clone() for output in entry[1]()]

    def rebind(self) -> None:
        with self.lock:
            torch.cuda.synchronize(self.device)
            self.captures, self.buffer_bytes = {}, 0
            if hasattr(self.function, "rebind"):
                self.function.rebind()

    def _capture(self, tensors: Tensors, function: Runner) -> tuple[Tensors, Captured]:
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(self.device):
            buffers = copies(tensors)
            earlier = next((captured for _, captured in self.captures.values()), None)
            captured = capture(lambda: function(*buffers), share_with=earlier)
        if not all(output.is_cuda for output in captured.result):
            raise Unsupported("it returns a tensor that is not on the GPU")
        self.buffer_bytes += sum(tensor.nbytes for tensor in (*buffers, *captured.result))
        entry = self.captures[tuple(tensor.shape for tensor in tensors)] = (buffers, captured)
        return entry

    def _without_waiting(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        with stopping_before_waits():
            return self.function(*tensors)  # type: ignore[no-any-return]

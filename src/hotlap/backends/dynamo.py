"""Any compiler that is registered with torch.compile."""

import threading
import types
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn

from hotlap.backends import Runner
from hotlap.graphs.graph import Graph
from hotlap.graphs.shapes import Axis, Shapes, Sizes, sizes_of

Compiler = str | Callable[..., Any]


class Dynamo:
    slow_to_build = True

    def __init__(self, name: str) -> None:
        self.name = name

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        compiled, lock = Compiled(module, self.name, graph.shapes), threading.Lock()

        def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
            with lock:  # Some, such as OpenVINO, return buffers that their next call writes to.
                return [output.clone() for output in compiled(*tensors)]

        return run


def compile_forward(module: nn.Module, compiler: Compiler, *, fullgraph: bool = True, **options: Any) -> Runner:
    # Dynamo counts compilations per code object and gives up after eight, so each build gets code of its own.
    def call(*args: object, **kwargs: object) -> object:
        return module.forward(*args, **kwargs)

    own = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    return torch.compile(own, fullgraph=fullgraph, backend=compiler, **options)


class Compiled:
    """Compiles once for the whole range of `shapes`, and once more for each of the `exact` sizes."""

    def __init__(self, module: nn.Module, compiler: Compiler, shapes: Shapes, exact: Collection[Sizes] = ()) -> None:
        self.general = compile_forward(module, compiler, dynamic=False)
        self.exact = {sizes: compile_forward(module, compiler, dynamic=False) for sizes in exact}
        self.varying = [[index for index, axis in enumerate(shape) if isinstance(axis, Axis)] for shape in shapes]

    def __call__(self, *tensors: torch.Tensor) -> Any:
        # Another mode, or a tensor made in inference mode, would be another compilation.
        with torch.inference_mode(False), torch.no_grad():
            own = [tensor.clone() if tensor.is_inference() else tensor.detach() for tensor in tensors]
            if self.exact and (exact := self.exact.get(sizes_of(own))):
                return exact(*own)
            for tensor, axes in zip(own, self.varying, strict=True):
                for axis in axes:
                    torch._dynamo.maybe_mark_dynamic(tensor, axis)
            return self.general(*own)

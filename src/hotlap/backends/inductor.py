"""torch.compile with its default compiler, replayed as a CUDA graph on a GPU."""

import contextlib
import functools
import threading
from typing import Any

import torch
from torch import fx, nn

from hotlap.backends import Runner
from hotlap.backends.cuda_graph import on_one_gpu, replayed_if_possible
from hotlap.backends.dynamo import Compiled
from hotlap.backends.spell_out import spell_out_vector_products
from hotlap.graphs.graph import Graph
from hotlap.graphs.shapes import axes_of

MOST_EXACT_SIZES = 3
EMPTY_KERNEL = '#include <torch/csrc/inductor/cpp_prefix.h>\nextern "C" void kernel(float*) {}'


class Inductor:
    name = "inductor"
    slow_to_build = True

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        # On a GPU, code for one size is much faster: for a range, convolutions do not even change their layout.
        few = len(axes_of(graph.shapes)) == 1 and len(graph.usual_sizes) <= MOST_EXACT_SIZES
        exact = graph.usual_sizes if few and on_one_gpu(module, graph) else ()
        return replayed_if_possible(_OnOwnWeights(module, with_inductor, graph.shapes, exact), module, graph)


class _OnOwnWeights(Compiled):
    def rebind(self) -> None:
        """The weights are arguments of the compiled code, which looks them up in every call."""


def with_inductor(traced: fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx

    spell_out_vector_products(traced)
    return compile_fx(traced, inputs, config_patches={"freezing": False, **_without_vector_probes(), **settings})


@functools.cache
def start_cpp_compiler() -> None:
    """Inductor's first kernel for a CPU waits many seconds for its headers. Another core can do that during a trace."""
    from torch._inductor import config
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    def compile_empty_kernel() -> None:
        with contextlib.suppress(Exception), config.patch(_without_vector_probes()):  # A real kernel reports the error.
            CppPythonBindingsCodeCache.load_pybinding(["float*"], EMPTY_KERNEL)

    threading.Thread(target=compile_empty_kernel, name="hotlap's C++ compiler").start()


def _without_vector_probes() -> dict[str, bool]:
    """Inductor test-compiles for each vector instruction set, for seconds each, in case PyTorch was built without it.

    A PyTorch that runs its own AVX-512 kernels has them all.
    """
    from torch._inductor import config

    known = config.cpp.vec_isa_ok is None and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return {"cpp.vec_isa_ok": True} if known else {}

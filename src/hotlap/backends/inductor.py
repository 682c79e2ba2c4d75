"""torch.compile with its default compiler, replayed as a CUDA graph on a GPU."""

from typing import Any

import torch
from torch import fx, nn

from hotlap.backends import Runner
from hotlap.backends.cuda_graph import on_one_gpu, replayed_if_possible
from hotlap.backends.dynamo import Compiled
from hotlap.graphs.graph import Graph
from hotlap.graphs.shapes import axes_of

MOST_EXACT_SIZES = 3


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


def with_inductor(traced: fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    _spell_out_vector_products(traced)
    return compile_fx(traced, inputs, config_patches={"freezing": False, **_without_vector_probes()})


def _without_vector_probes() -> dict[str, bool]:
    """Inductor test-compiles for each vector instruction set, for seconds each, in case PyTorch was built without it.

    A PyTorch that runs its own AVX-512 kernels has them all.
    """
    from torch._inductor import config

    known = config.cpp.vec_isa_ok is None and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return {"cpp.vec_isa_ok": True} if known else {}


def _spell_out_vector_products(traced: fx.GraphModule) -> None:
    """A CPU's BLAS may multiply a matrix by one vector on a single thread. Inductor's own sums use all of them."""
    graph = traced.graph
    for node in list(graph.nodes):
        if node.target is not torch.nn.functional.linear or node.kwargs:
            continue
        x, weight, *bias = node.args
        example = x.meta["example_value"]
        one_row = all(isinstance(size, int) and size == 1 for size in example.shape[:-1])
        if one_row and example.is_cpu and example.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
            with graph.inserting_before(node):
                products = graph.call_function(torch.mul, (graph.call_method("unsqueeze", (x, -2)), weight))
                result = graph.call_method("sum", (products, -1))
                if bias and bias[0] is not None:
                    result = graph.call_function(torch.add, (result, bias[0]))
            node.replace_all_uses_with(result)
            graph.erase_node(node)
    traced.recompile()

"""torch.compile with its default compiler."""

import types
from typing import Any

import torch
from torch import fx, nn

from hotlap.backends import Runner
from hotlap.graphs.graph import Graph


class Inductor:
    name = "inductor"
    slow_to_build = True

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        # Dynamo counts compilations per code object and gives up after eight, so each build gets code of its own.
        def call(*args: object, **kwargs: object) -> object:
            return module.forward(*args, **kwargs)

        own = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
        return torch.compile(own, fullgraph=True, backend=_compile)


def _compile(traced: fx.GraphModule, inputs: list[Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    _spell_out_vector_products(traced)
    return compile_fx(traced, inputs)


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

"""torch.compile with its default compiler."""

import types

import torch
from torch import nn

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
        return torch.compile(own, fullgraph=True)

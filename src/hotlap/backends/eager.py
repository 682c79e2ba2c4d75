"""The module as it is: the baseline that every other backend has to beat."""

from torch import nn

from hotlap.backends import Runner
from hotlap.graphs.graph import Graph


class Eager:
    name = "eager"
    runs_own_kernels = True

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        return module.forward

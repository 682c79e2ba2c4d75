"""Ways to run a module, one file each, behind one small protocol."""

from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from hotlap.graphs.graph import Graph

Runner = Callable[..., Any]


class Backend(Protocol):
    name: str
    slow_to_build: bool

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        """Return a stand-in for `module` on this graph's calls, or raise `Unsupported`."""

"""Ways to run a module, one file each, behind one small protocol.

Beyond the protocol, each of these is optional:

- `backend.tolerance`: the relative error allowed to a backend that changes results on purpose.
- `backend.runs_own_kernels`: it computes exactly what the module does, so unusual inputs need not be tried on it.
- `runner.artefact()` and `backend.restore(module, graph, artefact)`: bytes that spare a later process the build.
- `runner.rebind()`: the runner reads the module's own weights, and this tells it that they have moved. A runner
  without it is taken to hold a copy of them.
- `runner.cuda_graph`: whether it replays a CUDA graph. `runner.replay(...)` does only that, or returns None.
- `runner.own_allocator`: its memory does not come from PyTorch, and so cannot be measured.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, Protocol

from torch import nn

from hotlap.errors import Unsupported
from hotlap.graphs.graph import Graph

Runner = Callable[..., Any]


class Backend(Protocol):
    name: str

    def build(self, module: nn.Module, graph: Graph) -> Runner:
        """Return a stand-in for `module` on this graph's calls, or raise `Unsupported`."""


def require(*packages: str) -> None:
    if any(find_spec(package) is None for package in packages):
        raise Unsupported(f"it is not installed: pip install {' '.join(packages)}")

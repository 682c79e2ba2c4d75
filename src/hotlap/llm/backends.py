"""The backends that can build a decode step."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from hotlap.backends import Backend, Runner
from hotlap.backends.eager import Eager
from hotlap.backends.inductor import Inductor
from hotlap.errors import HotlapError, Unsupported
from hotlap.graphs.graph import Graph
from hotlap.llm.steps import OnStaticCache


class Fused:
    name = "fused"
    slow_to_build = False

    def __init__(self, asked_for: bool) -> None:
        self.asked_for = asked_for

    def build(self, module: Any, graph: Graph) -> Runner:
        model = module.call.model
        if model.device.type != "cuda" and not self.asked_for:  # By name, it also runs in Triton's interpreter.
            raise Unsupported("it needs an NVIDIA GPU")
        if find_spec("triton") is None:
            raise Unsupported("it needs Triton: pip install triton")
        from hotlap.llm.fused import FusedStep

        return FusedStep.of(model)


def step_backends(names: Sequence[str] | None) -> list[Backend]:
    """Eager, which is always there to compare with, and then the named ones or all."""
    known: list[Backend] = [Eager(), Fused(asked_for=names is not None), OnStaticCache(Inductor())]
    choices = [backend.name for backend in known]
    for name in names or ():
        if name not in choices:
            raise HotlapError(f"unknown backend {name!r}: choose from {', '.join(choices)}")
    return [backend for backend in known if names is None or backend.name in ("eager", *names)]

"""The backends that can build a language model's prefill and decode step."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from hotlap.backends import Backend, Runner
from hotlap.backends.dynamo import compile_forward
from hotlap.backends.eager import Eager
from hotlap.backends.inductor import with_inductor
from hotlap.errors import HotlapError, Unsupported
from hotlap.graphs.graph import Graph
from hotlap.llm.steps import CompiledStep, Prefill

PREFILL_BACKENDS = ("eager", "fused")  # those that need no compilation per length


class Fused:
    name = "fused"
    slow_to_build = False

    def __init__(self, asked_for: bool) -> None:
        self.asked_for = asked_for
        self.to_search: list[int] = []  # the batch sizes whose kernel settings the next step is searched for

    def build(self, module: Any, graph: Graph) -> Runner:
        model = module.call.model
        if model.device.type != "cuda" and not self.asked_for:  # By name, it also runs in Triton's interpreter.
            raise Unsupported("it needs an NVIDIA GPU")
        if find_spec("triton") is None:
            raise Unsupported("it needs Triton: pip install triton")
        from hotlap.llm.fused import FusedStep, weights_and_card
        from hotlap.llm.fused_prefill import FusedPrefill
        from hotlap.llm.fused_search import recall_settings, search_settings

        if isinstance(module, Prefill):
            return FusedPrefill(*weights_and_card(model), model.model.rotary_emb)
        step = FusedStep(*weights_and_card(model))
        recall_settings(step, module.layout)
        if model.device.type == "cuda":
            search_settings(step, module.layout, self.to_search)
        self.to_search = []
        return step


class Inductor:
    name = "inductor"
    slow_to_build = True

    def build(self, module: Any, graph: Graph) -> Runner:
        return CompiledStep(compile_forward(module, with_inductor))


def step_backends(names: Sequence[object] | None) -> list[Backend]:
    """Eager, which is always there to compare with, and then the named ones or all."""
    known: dict[object, Backend] = {"eager": Eager(), "fused": Fused(names is not None), "inductor": Inductor()}
    for name in names or ():
        if not isinstance(name, str) or name not in known:
            raise HotlapError(f"unknown backend {name!r} for a language model: choose from eager, fused, inductor")
    return [known[name] for name in dict.fromkeys(["eager", *(known if names is None else names)])]

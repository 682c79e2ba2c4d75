"""The backends that can build a language model's runner."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from hotlap.backends.inductor import start_cpp_compiler
from hotlap.backends.layerwise import compile_by_layer
from hotlap.engine.executor import can_capture
from hotlap.engine.kv_cache import CacheSpec
from hotlap.engine.runner import ModelRunner
from hotlap.errors import HotlapError, Unsupported
from hotlap.hf.compiled_runner import CompiledRunner
from hotlap.hf.forward_runner import ForwardRunner
from hotlap.hf.graph_runner import GraphRunner


@dataclass(eq=False)
class Source:
    """What a runner is built from: the model itself, or its quantised twin."""

    model: Any
    spec: CacheSpec
    may_pad: bool  # whether padding on the left leaves the model's results as they are
    decode_rows: int  # the most that its runner decodes at once; 0 if it only reads prompts
    runners: dict[str, ModelRunner] = field(default_factory=dict)


class LanguageBackend:
    name: str
    slow_to_build = False
    prefills = True  # It needs no compilation per length.

    def build(self, module: Any, graph: object = None) -> ModelRunner:
        """Prefill and decoding get the same runner from the same source, so that they can share a batch."""
        if self.name not in module.runners:
            module.runners[self.name] = self.runner_for(module)
        return module.runners[self.name]  # type: ignore[no-any-return]

    def runner_for(self, source: Source) -> ModelRunner:
        raise NotImplementedError

    def search_at(self, batch_sizes: Sequence[int]) -> None:
        """Let the next build spend time on the best settings for these sizes, if it has any."""


class Eager(LanguageBackend):
    name = "eager"

    def runner_for(self, source: Source) -> ModelRunner:
        return ForwardRunner(source.model, source.spec, source.may_pad)


class Fused(LanguageBackend):
    name = "fused"

    def __init__(self, asked_for: bool) -> None:
        self.asked_for = asked_for
        self.to_search: Sequence[int] = ()

    def search_at(self, batch_sizes: Sequence[int]) -> None:
        self.to_search = batch_sizes

    def runner_for(self, source: Source) -> ModelRunner:
        if source.model.device.type != "cuda" and not self.asked_for:  # By name, it also runs in Triton's interpreter.
            raise Unsupported("it needs an NVIDIA GPU")
        _require_triton()
        from hotlap.llm.kernel_search import fused_runner, prepare_kernels

        runner = fused_runner(source.model, source.spec)
        if source.model.device.type == "cuda":
            prepare_kernels(runner, source.spec, source.decode_rows, self.to_search if source.decode_rows else ())
        if source.decode_rows:
            self.to_search = ()
        return runner


class CudaGraph(LanguageBackend):
    name = "cuda_graph"
    prefills = False
    runs_own_kernels = True

    def runner_for(self, source: Source) -> ModelRunner:
        if not can_capture(source.spec):
            raise Unsupported("it needs an NVIDIA GPU")
        if not source.may_pad:
            raise Unsupported("a graph pads its rows, and padding changes this model's results")
        _require_triton()
        return GraphRunner(source.model, source.spec, source.may_pad)


class Inductor(LanguageBackend):
    name = "inductor"
    slow_to_build = True
    prefills = False

    def runner_for(self, source: Source) -> ModelRunner:
        if source.model.device.type == "cpu":
            start_cpp_compiler()
        return CompiledRunner(source.model, source.spec, source.may_pad, compile_by_layer)


def _require_triton() -> None:
    if find_spec("triton") is None:
        raise Unsupported("it needs Triton: pip install triton")


def step_backends(names: Sequence[object] | None) -> list[LanguageBackend]:
    """Eager, which is always there to compare with, and then the named ones or all."""
    every = Eager(), Fused(names is not None), CudaGraph(), Inductor()
    known: dict[Any, LanguageBackend] = {backend.name: backend for backend in every}
    for name in names or ():
        if not isinstance(name, str) or name not in known:
            raise HotlapError(f"unknown backend {name!r} for a language model: choose from {', '.join(known)}")
    return [known[name] for name in dict.fromkeys(["eager", *(known if names is None else names)])]

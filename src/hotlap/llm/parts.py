"""What a language model's backends build from, and what all their runners run on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hotlap.engine.engine import Engine
from hotlap.engine.executor import Executor
from hotlap.engine.runner import Runners
from hotlap.engine.sampler import Sampler
from hotlap.engine.scheduler import Policy
from hotlap.engine.speculation import Drafter
from hotlap.errors import Unsupported
from hotlap.hf.caches import cache_spec_of
from hotlap.hf.checkpoints import check_unpacking, method_of, runnable
from hotlap.llm.backends import Source
from hotlap.llm.quantize import Quantized
from hotlap.llm.reference_run import ReferenceRun, ignores_padding

# A CPU gains nothing from a larger step, and its memory is not the engine's alone.
CPU_POLICY = Policy(max_rows=256, max_tokens=2048)


class Parts:
    def __init__(self, model: Any, cache: str, quantize: str | None, batch_sizes: Sequence[int]) -> None:
        if quantize and method_of(model):
            raise Unsupported("its checkpoint is quantised already")
        check_unpacking(model)
        self.model = model
        self.cache = cache
        self.quantize = quantize
        self.batch_sizes = tuple(batch_sizes)
        self.spec = cache_spec_of(model)
        self.may_pad = ignores_padding(model)
        self.executor = Executor(self.spec)
        self.policy = replace(CPU_POLICY if model.device.type == "cpu" else Policy(), use_cache=cache != "no_cache")
        if max(batch_sizes) == 1:
            self.policy = replace(self.policy, max_rows=1)
        self.renew_sources()

    @property
    def verified_sizes(self) -> list[int]:
        """A batch shrinks as its rows finish, so a single row is always among them."""
        return list(dict.fromkeys([*self.batch_sizes, 1]))

    def renew_sources(self, quantized: bool = True) -> None:
        """Prompts always go through the model's own weights."""
        self.quantized: Quantized | None = None
        self.for_prefill = self.for_decode = Source(runnable(self.model), self.spec, self.may_pad, self.policy.max_rows)
        if self.quantize and quantized:
            self.quantized = Quantized(self.model, self.quantize)
            self.for_prefill = Source(self.model, self.spec, self.may_pad, decode_rows=0)
            self.for_decode.model = self.quantized.twin

    def follow_dtype(self) -> None:
        """The cache, and with it every graph, is for one dtype."""
        notes = self.executor.notes
        self.spec = replace(self.spec, dtype=self.model.dtype)
        self.executor = Executor(self.spec)
        self.executor.report_to(notes)

    def engine(self, runners: Runners, sampler: Sampler, drafter: Drafter | None = None, **policy: Any) -> Engine:
        return Engine(self.executor, runners, sampler, replace(self.policy, **policy), drafter)

    def expected(self, stock: ReferenceRun) -> ReferenceRun:
        """Candidates are held to the quantised twin, so that a wrong kernel cannot pass as quantisation."""
        return stock.continued_by(self.model, self.quantized.twin) if self.quantized else stock

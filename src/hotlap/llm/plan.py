"""What a tuned model generates with, and how that follows the model when it changes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from hotlap.engine.choose import sampler_launches
from hotlap.engine.engine import Engine
from hotlap.engine.executor import Executor
from hotlap.engine.mode import inference
from hotlap.engine.runner import ModelRunner, Runners
from hotlap.engine.sampler import Sampler
from hotlap.engine.scheduler import Policy
from hotlap.engine.speculation import Drafter
from hotlap.errors import Unsupported, describe
from hotlap.hf.caches import cache_spec_of
from hotlap.llm.backends import Eager, LanguageBackend, Source
from hotlap.llm.condition import Condition, Glance, examine
from hotlap.llm.quantize import Quantized
from hotlap.llm.reference_run import DECODE, ReferenceRun, ignores_padding

# A CPU gains nothing from a larger step, and its memory is not the engine's alone.
CPU_POLICY = Policy(max_rows=256, max_tokens=2048)


class Parts:
    """What the backends build from, and what all their runners run on."""

    def __init__(self, model: Any, cache: str, quantize: str | None, batch_sizes: Sequence[int]) -> None:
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
        self.for_prefill = self.for_decode = Source(self.model, self.spec, self.may_pad, self.policy.max_rows)
        if self.quantize and quantized:
            self.quantized = Quantized(self.model, self.quantize)
            self.for_prefill = Source(self.model, self.spec, self.may_pad, decode_rows=0)
            self.for_decode.model = self.quantized.twin

    def engine(self, runners: Runners, sampler: Sampler, drafter: Drafter | None = None, **policy: Any) -> Engine:
        return Engine(self.executor, runners, sampler, replace(self.policy, **policy), drafter)

    def expected(self, stock: ReferenceRun) -> ReferenceRun:
        """Candidates are held to the quantised twin, so that a wrong kernel cannot pass as quantisation."""
        return stock.continued_by(self.model, self.quantized.twin) if self.quantized else stock


@dataclass(frozen=True)
class Winner:
    backend: LanguageBackend
    runner: ModelRunner


class Plan:
    def __init__(self, parts: Parts, prefill: Winner, decode: Winner) -> None:
        self.parts = parts
        self.backends = prefill.backend, decode.backend
        self.runners = Runners(prefill.runner, decode.runner)
        self.condition = examine(parts.model)
        self.built = True  # whether the runners are those for `condition`
        self.glance: Glance | None = None  # from when the model was last found in that condition
        self.refused: tuple[Condition, str] | None = None  # the last change that it could not follow, and why
        self.draft_problems: dict[int, str | None] = {}  # by the widths that have been verified
        # Such a runner takes the weights as they are at each call, so it outlasts a change, and is not compiled again.
        self.lasting = None if decode.runner.holds_weights else decode.runner
        for source in (parts.for_prefill, parts.for_decode):
            source.runners.clear()

    def warm_up(self) -> None:
        """Compile and capture now what calls would otherwise wait for, or could not capture beside other threads."""
        executor, (prefill, decode) = self.parts.executor, self.runners
        for launch in sampler_launches(self.parts.model.config.get_text_config().vocab_size, self.parts.spec):
            launch()
        executor.capture_ahead(decode, decode.decode_buckets(self.parts.policy.max_rows))
        executor.capture_ahead(prefill, prefill.prefill_buckets())
        executor.end_call(free_cache=True)

    def follow_changes(self) -> None:
        """Raise `Unsupported` if the model is no longer one that the winners can run."""
        if self.glance is None or not self.glance.sees_no_change():
            self.glance = None
            glance = Glance(self.parts.model)
            condition = examine(self.parts.model, tuned=True)
            if condition != self.condition or not self.built:
                self._rebuild(condition)
                return
            self.glance = glance
        if self.parts.quantized and self.parts.quantized.is_stale:
            self._rebuild(self.condition)

    def verify_drafts(self, width: int) -> None:
        """Most users never draft, so the step that checks drafts is verified at its first use."""
        if width not in self.draft_problems:
            with _unless_out_of_memory():
                self.draft_problems[width] = self._problem(
                    1, width + 1, lambda run: run.replay(self.parts, self.runners, DECODE, as_drafts=True), DECODE
                )
        if problem := self.draft_problems[width]:
            raise Unsupported(f"the step that checks drafts failed its verification ({problem})")

    def _rebuild(self, condition: Condition) -> None:
        self._let_go()
        if condition.verified != self.condition.verified:
            raise Unsupported("the model's device, dtype or layers have changed: call hotlap.tune again")
        if not (self.refused and self.refused[0] == condition):
            with _unless_out_of_memory():
                try:
                    return self._build(condition)
                except Unsupported as why:
                    self.refused = condition, str(why)
                    self._let_go()
        raise Unsupported(f"the winner cannot run the model as it is now ({self.refused[1]}): call hotlap.tune again")

    def _let_go(self) -> None:
        """Free all that was made from the old weights. Until a build has succeeded, every call tries one."""
        parts = self.parts
        self.built = False
        self.glance = None
        parts.executor.drop_graphs()
        parts.executor.end_call(free_cache=True)
        parts.renew_sources(quantized=False)
        self.runners = Runners(*[Eager().build(parts.for_prefill)] * 2)
        if self.lasting is not None:
            self.lasting.read_from(parts.model)

    def _build(self, condition: Condition) -> None:
        parts = self.parts
        with inference(parts.model.device):
            parts.renew_sources()
            if self.lasting is not None:
                self.lasting.read_from(parts.for_decode.model)
                parts.for_decode.runners[self.backends[1].name] = self.lasting
            runners = Runners(self.backends[0].build(parts.for_prefill), self.backends[1].build(parts.for_decode))
        if condition.adapters != self.condition.adapters:
            self.draft_problems.clear()
            for batch in parts.verified_sizes:
                if problem := self._problem(batch, 4, lambda run: run.replay(parts, runners, slice(None))):
                    raise Unsupported(problem)
        self.runners = runners
        self.condition = condition
        self.built = True

    def _problem(
        self, batch: int, steps: int, replay: Callable[[ReferenceRun], torch.Tensor], compared: slice = slice(None)
    ) -> str | None:
        parts = self.parts
        pads = [row % 16 for row in range(batch)]
        with inference(parts.model.device):
            try:
                run = parts.expected(ReferenceRun.take(parts.model, 16, pads, steps))
                return run.expectation(compared).check(replay(run))[1]
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return describe(error)


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    """Running out of memory may be temporary, so only this call falls back."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise Unsupported("there was too little memory to build or verify a step") from None

"""What a tuned model decodes with, and how that follows the model when it changes."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from hotlap.backends import Backend, Runner
from hotlap.errors import Unsupported, describe
from hotlap.graphs.graph import Graph
from hotlap.llm.condition import Condition, Glance, examine
from hotlap.llm.decoders import Decoder, PlainDecoder, StaticDecoder
from hotlap.llm.mode import inference
from hotlap.llm.quantize import Quantized
from hotlap.llm.steps import Prefill, Step
from hotlap.llm.stock import DECODE, Transcript, layout_of


class Parts:
    """What the backends build from: the model's own prefill, and its step, which may read quantised weights."""

    def __init__(self, model: Any, cache: str, quantize: str | None) -> None:
        self.model, self.cache, self.quantize, self.layout = model, cache, quantize, layout_of(model)
        self.prefill, self.step = Prefill(model), Step(model, self.layout)
        self.quantized: Quantized | None = None
        self.make_twin()

    def decoder(self, prefill: Runner, step: Runner) -> Decoder:
        if self.cache == "static":
            return StaticDecoder(self.step.call, self.layout, prefill, step)
        return PlainDecoder(self.step.call, use_cache=self.cache == "dynamic")

    def expected(self, stock: Transcript) -> Transcript:
        """Candidates are held to the quantised twin, so that a wrong kernel cannot pass as quantisation."""
        return stock.continued_by(self.model, self.quantized.twin) if self.quantized else stock

    def make_twin(self) -> None:
        if self.quantize:
            self.quantized = Quantized(self.model, self.quantize)
            self.step.call.model = self.quantized.twin

    def drop_twin(self) -> None:
        self.quantized, self.step.call.model = None, self.model


@dataclass(frozen=True)
class Winner:
    backend: Backend
    runner: Runner

    @property
    def holds_weights(self) -> bool:
        """Eager and compiled code take the weights as they are at each call."""
        return self.backend.name == "fused"

    def emptied(self, module: torch.nn.Module) -> "Winner":
        return Winner(self.backend, module.forward) if self.holds_weights else self

    def rebuilt(self, module: torch.nn.Module) -> "Winner":
        return Winner(self.backend, self.backend.build(module, Graph(""))) if self.holds_weights else self


class Plan:
    def __init__(self, parts: Parts, prefill: Winner, step: Winner, batch_sizes: Sequence[int]) -> None:
        self.parts, self.prefill, self.step, self.batch_sizes = parts, prefill, step, tuple(batch_sizes)
        self.decoder = parts.decoder(prefill.runner, step.runner)
        self.condition = examine(parts.model)
        self.built = True  # whether the winners are those for `condition`
        self.glance: Glance | None = None  # from when the model was last found in that condition
        self.refused: tuple[Condition, str] | None = None  # the last change that it could not follow, and why
        self.draft_problems: dict[int, str | None] = {}  # by the widths that have been verified

    def follow_changes(self) -> None:
        """Raise `Unsupported` if the model is no longer one that the winners can run."""
        if self.glance is None or not self.glance.sees_no_change():
            self.glance, glance = None, Glance(self.parts.model)
            condition = examine(self.parts.model, tuned=True)
            if self.step.backend.name != "inductor":
                condition = replace(condition, buffers=self.condition.buffers)
            if condition != self.condition or not self.built:
                self._rebuild(condition)
                return
            self.glance = glance
        if self.parts.quantized and self.parts.quantized.is_stale:
            self._rebuild(self.condition)

    def verify_drafts(self, width: int) -> None:
        """Most users never draft, so the step that checks drafts is built and verified at its first use."""
        if width not in self.draft_problems:
            assert isinstance(self.decoder, StaticDecoder)
            replay = functools.partial(Transcript.replay_as_span, decoder=self.decoder, width=width)
            with _unless_out_of_memory():
                self.draft_problems[width] = self._problem(1, width + 1, replay, DECODE)
            self.decoder.release(everything=False)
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
        raise Unsupported(f"the winner cannot run the model as it is now ({self.refused[1]}): call hotlap.tune again")

    def _let_go(self) -> None:
        """Free all that was made from the old weights. Until a build has succeeded, every call tries one."""
        parts, self.built, self.glance = self.parts, False, None
        self.decoder.release(everything=True)
        self.prefill, self.step = self.prefill.emptied(parts.prefill), self.step.emptied(parts.step)
        self.decoder = parts.decoder(self.prefill.runner, self.step.runner)
        parts.drop_twin()

    def _build(self, condition: Condition) -> None:
        parts = self.parts
        with inference(parts.model.device):
            parts.make_twin()
            prefill, step = self.prefill.rebuilt(parts.prefill), self.step.rebuilt(parts.step)
        decoder = parts.decoder(prefill.runner, step.runner)
        if condition.adapters != self.condition.adapters:
            self.draft_problems.clear()
            for batch in self.batch_sizes:
                if problem := self._problem(batch, 4, lambda stock: stock.replay(decoder, slice(None))):
                    raise Unsupported(problem)
        self.prefill, self.step, self.decoder, self.condition, self.built = prefill, step, decoder, condition, True

    def _problem(
        self, batch: int, steps: int, replay: Callable[[Transcript], torch.Tensor], compared: slice = slice(None)
    ) -> str | None:
        model = self.parts.model
        with inference(model.device):
            try:
                transcript = self.parts.expected(Transcript.take(model, 16, [row % 16 for row in range(batch)], steps))
                return transcript.expectation(compared).check(replay(transcript))[1]
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                return describe(error)


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    """That may pass, so it rules out only this call."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise Unsupported("there was too little memory to build or verify a step") from None

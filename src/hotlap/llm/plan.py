"""What a tuned model decodes with, and how that follows the model when it changes."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
        self.model, self.cache, self.layout = model, cache, layout_of(model)
        self.quantized = Quantized(model, quantize) if quantize else None
        self.prefill = Prefill(model)
        self.step = Step(self.quantized.twin if self.quantized else model, self.layout)

    def decoder(self, prefill: Runner, step: Runner) -> Decoder:
        if self.cache == "static":
            return StaticDecoder(self.step.call, self.layout, prefill, step)
        return PlainDecoder(self.step.call, use_cache=self.cache == "dynamic")

    def expected(self, stock: Transcript) -> Transcript:
        """Candidates are held to the quantised twin, so that a wrong kernel cannot pass as quantisation."""
        return stock.continued_by(self.model, self.quantized.twin) if self.quantized else stock

    def quantize_again(self) -> None:
        if self.quantized:
            self.quantized = Quantized(self.model, self.quantized.name)
            self.step.call.model = self.quantized.twin


@dataclass(frozen=True)
class Winner:
    backend: Backend
    runner: Runner

    def rebuilt(self, module: torch.nn.Module) -> "Winner":
        # Eager and compiled code take the weights as they are at each call. Only fused kernels hold on to them.
        return Winner(self.backend, self.backend.build(module, Graph(""))) if self.backend.name == "fused" else self


class Plan:
    def __init__(self, parts: Parts, prefill: Winner, step: Winner, batch_sizes: Sequence[int]) -> None:
        self.parts, self.prefill, self.step, self.batch_sizes = parts, prefill, step, tuple(batch_sizes)
        self.decoder = parts.decoder(prefill.runner, step.runner)
        self.condition = examine(parts.model)
        self.glance: Glance | None = None  # from when the model was last found in that condition
        self.refused: tuple[Condition, str] | None = None  # the last change that it could not follow, and why
        self.draft_problems: dict[int, str | None] = {}  # by the widths that have been verified

    def follow_changes(self) -> None:
        """Raise `Unsupported` if the model is no longer one that the winners can run."""
        quantized = self.parts.quantized
        if self.glance and self.glance.sees_no_change() and not (quantized and quantized.is_stale):
            return
        self.glance, glance = None, Glance(self.parts.model)
        condition = examine(self.parts.model, tuned=True)
        if condition != self.condition or (quantized and (self.refused or quantized.is_stale)):
            self._rebuild(condition)
        self.glance = glance

    def _rebuild(self, condition: Condition) -> None:
        parts = self.parts
        if condition.verified != self.condition.verified:
            self.decoder.release(everything=True)
            raise Unsupported("the model's device, dtype or layers have changed: call hotlap.tune again")
        if self.refused and self.refused[0] == condition:
            raise Unsupported(self.refused[1])
        try:
            with inference(parts.model.device):
                parts.quantize_again()
                prefill, step = self.prefill.rebuilt(parts.prefill), self.step.rebuilt(parts.step)
            decoder = parts.decoder(prefill.runner, step.runner)
            if condition.adapters != self.condition.adapters:
                self.draft_problems.clear()
                for batch in self.batch_sizes:
                    if problem := self._problem(batch, 4, lambda stock: stock.replay(decoder, slice(None))):
                        raise Unsupported(problem)
        except Unsupported as reason:
            self.refused = condition, f"the winner cannot run the model as it is now ({reason}): call hotlap.tune again"
            raise Unsupported(self.refused[1]) from None
        self.prefill, self.step, self.decoder, self.condition, self.refused = prefill, step, decoder, condition, None

    def verify_drafts(self, width: int) -> None:
        """Most users never draft, so the step that checks drafts is built and verified at its first use."""
        if width not in self.draft_problems:
            assert isinstance(self.decoder, StaticDecoder)
            replay = functools.partial(Transcript.replay_as_span, decoder=self.decoder, width=width)
            self.draft_problems[width] = self._problem(1, width + 1, replay, DECODE)
            self.decoder.release(everything=False)
        if problem := self.draft_problems[width]:
            raise Unsupported(f"the step that checks drafts failed its verification ({problem})")

    def _problem(
        self, batch: int, steps: int, replay: Callable[[Transcript], torch.Tensor], compared: slice = slice(None)
    ) -> str | None:
        model = self.parts.model
        with inference(model.device):
            try:
                transcript = self.parts.expected(Transcript.take(model, 16, [row % 16 for row in range(batch)], steps))
                return transcript.expectation(compared).check(replay(transcript))[1]
            except Exception as error:
                return describe(error)

"""What a language model's candidates are verified and timed on."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hotlap.backends import Runner
from hotlap.llm.compat import positions_of
from hotlap.llm.decoders import Decoder, PlainDecoder, Prompt, StaticDecoder
from hotlap.llm.limit import fastest_step, weight_bytes
from hotlap.llm.plan import Parts, Plan
from hotlap.llm.state import Layout
from hotlap.llm.steps import Step
from hotlap.llm.stock import DECODE, PREFILL, Transcript, random_prompt
from hotlap.tuning.search import Case, Trial
from hotlap.tuning.strategy import Strategy
from hotlap.tuning.throughput import batch_sizes_to_try
from hotlap.tuning.timing import time_calls
from hotlap.tuning.verify import TRUSTED_STOCK_ERROR, relative_error

STEPS = 8  # verified per case
PROMPT_TOKENS = 128


class Trials:
    def __init__(self, parts: Parts, batch_sizes: Sequence[int]) -> None:
        self.parts, self.model, self.batch_sizes = parts, parts.model, batch_sizes
        self.stock = dict(_transcripts(parts.model, parts.layout, batch_sizes))
        self.expected = {name: parts.expected(transcript) for name, transcript in self.stock.items()}
        self.prompt = timing_prompt(self.model, batch_sizes[0])

    def prefill(self) -> Trial:
        def decoder_for(runner: Runner) -> Decoder:
            return self.parts.decoder(runner, self.parts.step.forward)

        kept = functools.cache(decoder_for)
        return Trial(
            self._cases(PREFILL, decoder_for), lambda runner: kept(runner).start(self.prompt), self.model.device
        )

    def decode(self, prefill: Runner) -> Trial:
        batch, length = self.prompt.inputs.shape
        fastest = fastest_step(self.parts.step.call.model, self.parts.layout, batch, length)
        cases = self._cases(DECODE, functools.partial(self.parts.decoder, prefill))
        return Trial(cases, self._repeatable_step(prefill, batch), self.model.device, fastest)

    def with_batch_sizes(self, trial: Trial, prefill: Runner, asked: Sequence[int] | None, strategy: Strategy) -> Trial:
        at_batch = functools.partial(self._repeatable_step, prefill)
        sizes = asked or batch_sizes_to_try(at_batch, self.parts.step.forward, self.model.device, strategy)
        return dataclasses.replace(trial, at_batch=at_batch, batch_sizes=sizes)

    def notes(self) -> list[str]:
        worst = max(transcript.expectation(DECODE).stock_error or 0 for transcript in self.expected.values())
        note = f"the stock model is itself {worst:.1%} off its reference, so the check is a loose one"
        return [f"In {self.model.dtype} {note}."] if worst > TRUSTED_STOCK_ERROR else []

    def quantization(self) -> dict[str, Any] | None:
        """How far it moves the logits of all verified steps. The reference's precision keeps rounding out of it."""
        if (quantized := self.parts.quantized) is None:
            return None
        before, after = (
            torch.cat([transcript.best_logits[:, DECODE].flatten(0, 1) for transcript in transcripts.values()])
            for transcripts in (self.stock, self.expected)
        )
        return {
            "format": self.parts.quantize,
            "logit_change": relative_error([after], [before]),
            "same_top_token": (after.argmax(-1) == before.argmax(-1)).float().mean().item(),
            "weight_bytes": weight_bytes(quantized.twin),
        }

    def beats_unquantized(self, plan: Plan) -> bool:
        timed = self._repeatable_step(plan.prefill.runner, self.batch_sizes[0])
        runners = {"quantized": plan.step.runner, "original": Step(self.model, self.parts.layout).forward}
        timings = time_calls({name: functools.partial(timed, one) for name, one in runners.items()}, self.model.device)
        return timings["quantized"].clearly_beats(timings["original"])

    def _cases(self, steps: slice, decoder_for: Callable[[Runner], Decoder]) -> list[Case]:
        def run(transcript: Transcript, runner: Runner) -> torch.Tensor:
            return transcript.replay(decoder_for(runner), steps)

        return [Case(name, functools.partial(run, one), one.expectation(steps)) for name, one in self.expected.items()]

    def _repeatable_step(self, prefill: Runner, batch: int) -> Callable[[Runner], object]:
        decoder, prompt = self.parts.decoder(prefill, self.parts.step.forward), timing_prompt(self.model, batch)
        decoder.start(prompt)
        if isinstance(decoder, StaticDecoder):
            state = decoder.state
            return lambda runner: runner(state)
        assert isinstance(decoder, PlainDecoder)
        return lambda _: decoder.fork().advance(prompt.inputs[:, 0])


def timing_prompt(model: Any, batch: int, most_tokens: int = 2**31) -> Prompt:
    ids = random_prompt(model, min(most_tokens, _prompt_tokens(model)), [0] * batch)["input_ids"]
    return Prompt(ids, (0,) * batch, 1)


def _prompt_tokens(model: Any) -> int:
    # Past this length Phi-3's stock generate() loses its context, and is no reference.
    original = getattr(model.config, "original_max_position_embeddings", None) or 2**31
    return max(1, min(PROMPT_TOKENS, min(positions_of(model.config), original) - STEPS))


def _transcripts(model: Any, layout: Layout, batch_sizes: Sequence[int]) -> Iterator[tuple[str, Transcript]]:
    length = _prompt_tokens(model)
    for batch in batch_sizes:
        pads = [row * length // batch for row in range(batch)]
        yield f"batch {batch}", Transcript.take(model, length, pads, STEPS)

    window = min(filter(None, layout.windows), default=0)
    on_gpu = model.device.type == "cuda"
    affordable = window <= 4096 and 8 * layout.bytes_held(window) < torch.cuda.mem_get_info()[0] if on_gpu else False
    past = window + window // 8
    if length < past < positions_of(model.config) - STEPS and (affordable or window <= 256) and 1 in batch_sizes:
        yield "past the sliding window", Transcript.take(model, past, [0], STEPS)

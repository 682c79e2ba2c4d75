"""What a language model's candidates are verified and timed on."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from hotlap.engine.runner import ModelRunner, Runners
from hotlap.engine.sequence import Span
from hotlap.hf.checkpoints import notes_on
from hotlap.hf.compat import positions_of
from hotlap.hf.options import Prompt
from hotlap.llm.backends import Eager
from hotlap.llm.in_place import Rounding, rounding_of
from hotlap.llm.late_checks import problem_of
from hotlap.llm.mixture_check import ReferenceRuns, has_near_ties, judge_mixture
from hotlap.llm.parts import Parts
from hotlap.llm.plan import Plan
from hotlap.llm.reference_run import DECODE, PREFILL, ReferenceRun, forced, random_prompt
from hotlap.llm.roofline import fastest_step, weight_bytes
from hotlap.tuning.bandwidth import bandwidth_of
from hotlap.tuning.search import Case, JudgedCase, Trial
from hotlap.tuning.strategy import Strategy
from hotlap.tuning.throughput import batch_sizes_to_try
from hotlap.tuning.timing import time_calls
from hotlap.tuning.verify import TRUSTED_STOCK_ERROR, Verdict, median_error

STEPS = 8  # verified per case
PROMPT_TOKENS = 128
LEAST_PADDING = 3  # of a padded case's longest row


class Trials:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.model = parts.model
        self.has_near_ties = has_near_ties(parts)
        self.runs = {
            name: ReferenceRuns(parts, functools.partial(ReferenceRun.take, self.model, length, pads, STEPS))
            for name, length, pads in _prompt_shapes(parts)
        }
        self.stock = {name: runs.stock(0) for name, runs in self.runs.items()}
        self.expected = {name: runs.expected(0) for name, runs in self.runs.items()}
        self.prompt = timing_prompt(self.model, parts.batch_sizes[0])

    def prefill(self) -> Trial:
        def timed(runner: Any) -> None:
            forced(self.parts, Runners(runner, runner), self.prompt, self.prompt.inputs[:, :1])[0].run()

        return self._trial(PREFILL, lambda runner: Runners(runner, runner), timed)

    def decode(self, prefill: ModelRunner) -> Trial:
        def probe(_: object, runner: Any, __: float) -> str | None:
            for length, way in runner.longer_ways().items():
                with way:
                    if problem := problem_of(Runners(prefill, runner), self.runs["batch 1"], DECODE):
                        return f"batch 1, as it runs from {length} tokens on: {problem}"
            return None

        batch, length = self.prompt.inputs.shape
        fastest = None  # A bandwidth that others had a share of is no limit.
        if not bandwidth_of(self.model.device).was_busy:
            fastest = fastest_step(self.model, self.parts.spec, batch, length, self.parts.for_decode.model)
        trial = self._trial(DECODE, functools.partial(Runners, prefill), RepeatableStep(self.parts, prefill, batch))
        return dataclasses.replace(trial, fastest_possible=fastest, probe=probe)

    def with_batch_sizes(
        self, trial: Trial, prefill: ModelRunner, asked: Sequence[int] | None, strategy: Strategy
    ) -> Trial:
        at_batch = functools.partial(RepeatableStep, self.parts, prefill)
        sizes = asked or batch_sizes_to_try(at_batch, Eager().build(self.parts.for_decode), self.model.device, strategy)
        return dataclasses.replace(trial, at_batch=at_batch, batch_sizes=sizes)

    def notes(self) -> list[str]:
        worst = max(map(self._stock_error, self.expected.values()))
        note = f"the stock model is itself {worst:.1%} off its reference, so the check is a loose one"
        return notes_on(self.model) + ([f"In {self.model.dtype} {note}."] if worst > TRUSTED_STOCK_ERROR else [])

    def quantization(self) -> dict[str, Any] | None:
        """How far it moves the logits of all verified steps. The reference's precision keeps rounding out of it."""
        if rounding := rounding_of(self.model):
            return vars(rounding) | {"weight_bytes": weight_bytes(self.model), "keep_original": False}
        if (quantized := self.parts.quantized) is None:
            return None
        before, after = (
            torch.cat([run.best_logits[:, DECODE].flatten(0, 1) for run in runs.values()])
            for runs in (self.stock, self.expected)
        )
        rounding = Rounding(str(self.parts.quantize), before, after)
        return vars(rounding) | {"weight_bytes": weight_bytes(quantized.twin), "keep_original": True}

    def beats_unquantized(self, plan: Plan) -> bool:
        timed = RepeatableStep(self.parts, plan.runners.prefill, self.parts.batch_sizes[0])
        runners = {"quantized": plan.runners.decode, "original": Eager().runner_for(self.parts.for_prefill)}
        timings = time_calls({name: functools.partial(timed, one) for name, one in runners.items()}, self.model.device)
        return timings["quantized"].clearly_beats(timings["original"])

    def _stock_error(self, run: ReferenceRun) -> float:
        if self.has_near_ties:
            return median_error(run.logits.flatten(0, 1), run.best_logits.flatten(0, 1))
        return run.expectation(DECODE).stock_error or 0

    def _trial(self, steps: slice, runners_for: Callable[[Any], Runners], timed: Callable[[Any], object]) -> Trial:
        def replay(run: ReferenceRun, runner: Any) -> torch.Tensor:
            return run.replay(self.parts, runners_for(runner), steps)

        def judge(runs: ReferenceRuns, runner: Any) -> Verdict:
            return judge_mixture(runs, runners_for(runner), steps)

        if self.has_near_ties:
            judged = [JudgedCase(name, functools.partial(judge, runs)) for name, runs in self.runs.items()]
            return Trial([], timed, self.model.device, judged_cases=judged)
        cases = [
            Case(name, functools.partial(replay, run), run.expectation(steps)) for name, run in self.expected.items()
        ]
        return Trial(cases, timed, self.model.device)


class RepeatableStep:
    """The first step of decoding after a random prompt, for any runner."""

    def __init__(self, parts: Parts, prefill: ModelRunner, batch: int, context: int | None = None) -> None:
        self.parts = parts
        self.prefill = prefill
        self.prompt = timing_prompt(parts.model, batch, context)
        self._prepare()

    def __call__(self, runner: Any) -> None:
        if self.epoch != self.parts.executor.cache.epoch:
            self._prepare()
        for spans in self.steps:
            self.parts.executor.run(runner, spans)

    def _prepare(self) -> None:
        tokens = self.prompt.inputs[:, :1].expand(-1, 2)
        engine, sampler = forced(self.parts, Runners(self.prefill, self.prefill), self.prompt, tokens)
        while not sampler.logits:
            engine.step()
        self.steps: list[list[Span]] = list(iter(engine.scheduler.schedule, []))
        self.epoch = self.parts.executor.cache.epoch


def timing_prompt(model: Any, batch: int, length: int | None = None) -> Prompt:
    ids = random_prompt(model, length or _prompt_tokens(model), [0] * batch)["input_ids"]
    return Prompt(ids, (0,) * batch, 1)


def _prompt_tokens(model: Any) -> int:
    # Past this length Phi-3's stock generate() loses its context, and is no reference.
    original = getattr(model.config, "original_max_position_embeddings", None) or 2**31
    return max(1, min(PROMPT_TOKENS, min(positions_of(model.config), original) - STEPS))


def _prompt_shapes(parts: Parts) -> Iterator[tuple[str, int, list[int]]]:
    """Each case's name, length and padding. Every row of one is padded, because the engine takes the padding away."""
    model = parts.model
    length = _prompt_tokens(model)
    for batch in parts.verified_sizes:
        pads = [0] * batch
        if batch == max(parts.batch_sizes):
            pads = [min(length - 1, LEAST_PADDING + row * length // batch) for row in range(batch)]
        yield f"batch {batch}", length, pads

    window = min(filter(None, parts.spec.windows), default=0)
    on_gpu = model.device.type == "cuda"
    affordable = (
        window <= 4096 and 8 * parts.spec.bytes_held(window) < torch.cuda.mem_get_info()[0] if on_gpu else False
    )
    past = window + window // 8
    if length < past < positions_of(model.config) - STEPS and (affordable or window <= 256):
        yield "past the sliding window", past, [0]

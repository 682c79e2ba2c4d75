"""Tunes a causal language model: the generic search, run for its prefill and decode graphs."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationMixin

from hotlap.backends import Backend, Runner
from hotlap.backends.eager import Eager
from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.graphs.graph import Graph
from hotlap.llm.backends import step_backends
from hotlap.llm.condition import examine
from hotlap.llm.decoders import Decoder, PlainDecoder, Prompt, StaticDecoder
from hotlap.llm.forward import Forward
from hotlap.llm.generate import Plan, TunedGenerate
from hotlap.llm.limit import fastest_step
from hotlap.llm.mode import inference
from hotlap.llm.state import Layout
from hotlap.llm.steps import Step
from hotlap.llm.stock import Transcript, layout_of, positions_of, random_prompt, record_graphs
from hotlap.tuning.reference import evaluating
from hotlap.tuning.report import Choice, Findings
from hotlap.tuning.search import Case, Trial, search
from hotlap.tuning.strategy import HIGHEST_THROUGHPUT, Strategies, Strategy
from hotlap.tuning.throughput import batch_sizes_to_try
from hotlap.tuning.verify import TRUSTED_STOCK_ERROR

log = logging.getLogger("hotlap")

CACHES = ("static", "dynamic", "no_cache")
STEPS = 8  # verified per case
PROMPT_TOKENS = 128
WARM_UP_TOKENS = 8
BATCH_SIZES = (1, 2)
PREFILL, DECODE = slice(0, 1), slice(1, None)


def is_causal_lm(model: Any) -> bool:
    return isinstance(model, GenerationMixin) and not model.config.is_encoder_decoder


def tune_language_model(
    model: Any, *, cache: str, batch_sizes: Sequence[int] | None, backends: Sequence[Any] | None, strategies: Strategies
) -> TunedGenerate:
    if cache not in CACHES:
        raise HotlapError(f"unknown cache {cache!r}: choose from {', '.join(CACHES)}")
    if unknown := set(strategies.keys) - {"decode"}:
        raise HotlapError(f'strategy names {min(unknown)!r}, but a language model has a choice only for "decode"')
    strategy = strategies.choose("decode")
    candidates = step_backends(backends if strategy.backend is None else [strategy.backend])
    if cache != "static":
        if strategy.backend not in (None, "eager"):
            raise HotlapError(f'backend {strategy.backend!r} needs cache="static"')
        candidates = [Eager()]

    findings, start = Findings(type(model).__name__), time.perf_counter()
    plan: Plan | str
    try:
        with _tuning_mode(model, findings.notes):
            plan = _plan(model, findings, cache, batch_sizes, candidates, strategy)
    except Unsupported as reason:
        if strategy.backend is not None:
            raise HotlapError(f"backend {strategy.backend!r} cannot run this model: {reason}") from None
        plan = str(reason)
        findings.notes.append(f"generate() runs the original code, because {reason}.")
        log.warning("hotlap cannot speed this model up: %s", reason)
    findings.seconds = time.perf_counter() - start
    return TunedGenerate(model, findings, plan)


def build_unverified(model: Any, cache: str, batch_sizes: Sequence[int], winner: str) -> Plan:
    """The plan of an earlier search on this model and machine, warmed up."""
    with _tuning_mode(model, []):
        examine(model)
        backend, graph = step_backends([winner])[-1], Graph("decode")
        decoder_for = _decoders(model, layout_of(model), cache)
        plan = _plan_of(model, backend, graph, backend.build(Step(model), graph), decoder_for, batch_sizes)
        for batch in batch_sizes:
            prompt = _prompt(model, batch, min(WARM_UP_TOKENS, _prompt_tokens(model)))
            plan.decoder.advance(plan.decoder.start(prompt).argmax(-1))
        plan.decoder.release(everything=True)
    return plan


@contextlib.contextmanager
def _tuning_mode(model: Any, notes: list[str]) -> Iterator[None]:
    with evaluating([model], notes), inference(model.device), torch.autocast(model.device.type, enabled=False):
        yield


def _decoders(model: Any, layout: Layout, cache: str) -> Callable[[Runner], Decoder]:
    if cache == "static":
        return functools.partial(StaticDecoder, Forward(model), layout)
    return lambda _: PlainDecoder(Forward(model), use_cache=cache == "dynamic")


def _prompt(model: Any, batch: int, length: int) -> Prompt:
    return Prompt(random_prompt(model, length, [0] * batch)["input_ids"], (0,) * batch, 1)


def _plan(
    model: Any,
    findings: Findings,
    cache: str,
    asked_sizes: Sequence[int] | None,
    backends: list[Backend],
    strategy: Strategy,
) -> Plan:
    batch_sizes = tuple(asked_sizes or BATCH_SIZES)
    examine(model)
    log.info("recording the stock generate()")
    with _stock_must_work():
        layout = layout_of(model)
        graphs = record_graphs(model, cache, batch_sizes)
        transcripts = dict(_transcripts(model, layout, batch_sizes))
    step, decoder_for = Step(model), _decoders(model, layout, cache)

    def trial(steps: slice, timed: Callable[[Runner], object], fastest: float | None = None) -> Trial:
        cases = [
            Case(name, functools.partial(_replay, transcript, steps, decoder_for), transcript.expectation(steps))
            for name, transcript in transcripts.items()
        ]
        return Trial(cases, timed, model.device, fastest)

    batch, length = batch_sizes[0], _prompt_tokens(model)
    prompt = _prompt(model, batch, length)
    timing = decoder_for(step.forward)
    prefill, _ = search(step, _graph(graphs, "prefill"), [Eager()], trial(PREFILL, lambda _: timing.start(prompt)))
    findings.choices.append(prefill)
    _winner(prefill)

    decoding = trial(DECODE, _repeatable_step(timing, prompt), fastest_step(model, layout, batch, length))
    if strategy.name == HIGHEST_THROUGHPUT:

        def at_batch(size: int) -> Callable[[Runner], object]:
            return _repeatable_step(decoder_for(step.forward), _prompt(model, size, length))

        sizes = asked_sizes or batch_sizes_to_try(at_batch, step.forward, model.device, strategy)
        decoding = dataclasses.replace(decoding, at_batch=at_batch, batch_sizes=sizes)
    choice, runner = search(step, _graph(graphs, "decode"), backends, decoding, strategy)
    findings.choices += [choice, *(Choice(graph) for graph in graphs if graph.name not in ("prefill", "decode"))]
    backend = next(backend for backend in backends if backend.name == _winner(choice))
    assert runner is not None

    worst = max(case.expectation.stock_error or 0 for case in decoding.cases)
    if worst > TRUSTED_STOCK_ERROR:
        findings.notes.append(
            f"In {model.dtype} the stock model is itself {worst:.1%} off its reference, so the check is a loose one."
        )
    return _plan_of(model, backend, choice.graph, runner, decoder_for, batch_sizes)


def _plan_of(
    model: Any,
    backend: Backend,
    graph: Graph,
    runner: Runner,
    decoder_for: Callable[[Runner], Decoder],
    batch_sizes: Sequence[int],
) -> Plan:
    # A compiled step takes the weights as they are at each call. Only a fused one holds on to them.
    rebuilt = (lambda: backend.build(Step(model), graph)) if backend.name == "fused" else (lambda: runner)
    return Plan(decoder_for(runner), lambda: decoder_for(rebuilt()), examine(model), tuple(batch_sizes))


@contextlib.contextmanager
def _stock_must_work() -> Iterator[None]:
    try:
        yield
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except Exception as error:
        log.debug("recording failed", exc_info=True)
        raise Unsupported(f"the stock model failed while it was recorded ({describe(error)})") from error


def _graph(graphs: list[Graph], name: str) -> Graph:
    """Without a cache, a decode step is one more prefill."""
    return next((graph for graph in graphs if graph.name == name), Graph(name, graphs[0].calls))


def _winner(choice: Choice) -> str:
    if choice.winner is None:
        raise Unsupported(f"no candidate passed for {choice.graph.name} ({choice.candidates['eager'].reason})")
    return choice.winner


def _replay(transcript: Transcript, steps: slice, decoder_for: Callable[[Runner], Decoder], runner: Runner) -> object:
    return transcript.replay(decoder_for(runner), steps)


def _prompt_tokens(model: Any) -> int:
    # Past this length Phi-3's stock generate() loses its context, and is no reference.
    positions = min(positions_of(model), getattr(model.config, "original_max_position_embeddings", None) or 2**31)
    return max(1, min(PROMPT_TOKENS, positions - STEPS))


def _transcripts(model: Any, layout: Layout, batch_sizes: Sequence[int]) -> Iterator[tuple[str, Transcript]]:
    length = _prompt_tokens(model)
    for batch in batch_sizes:
        pads = [row * length // batch for row in range(batch)]
        yield f"batch {batch}", Transcript.take(model, length, pads, STEPS)

    window = min(filter(None, layout.windows), default=0)
    on_gpu = model.device.type == "cuda"
    affordable = window <= 4096 and 8 * layout.bytes_held(window) < torch.cuda.mem_get_info()[0] if on_gpu else False
    past = window + window // 8
    if length < past < positions_of(model) - STEPS and (affordable or window <= 256) and 1 in batch_sizes:
        yield "past the sliding window", Transcript.take(model, past, [0], STEPS)


def _repeatable_step(decoder: Decoder, prompt: Prompt) -> Callable[[Runner], object]:
    decoder.start(prompt)
    if isinstance(decoder, StaticDecoder):
        state = decoder.state
        return lambda runner: runner(state)
    assert isinstance(decoder, PlainDecoder)
    return lambda _: decoder.fork().advance(prompt.inputs[:, 0])

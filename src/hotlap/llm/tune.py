"""Tunes a causal language model: the generic search, run for its prefill and decode graphs."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationMixin

from hotlap.engine.mode import inference
from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.graphs.graph import Graph
from hotlap.hf.checkpoints import runs_in_its_library
from hotlap.hf.trainers import unmarked
from hotlap.llm import tuning_cache
from hotlap.llm.backends import Eager, LanguageBackend, Source, step_backends
from hotlap.llm.in_place import quantize_in_place, rounding_of
from hotlap.llm.obstacles import check_model
from hotlap.llm.parts import Parts
from hotlap.llm.plan import Plan, Winner
from hotlap.llm.quantize import check_format, has_adapted_experts
from hotlap.llm.reference_run import forced, record_graphs
from hotlap.llm.routing import TunedGenerate
from hotlap.llm.trials import Trials, timing_prompt
from hotlap.tuning.report import Choice, Findings
from hotlap.tuning.search import Trial, build_and_verify, search
from hotlap.tuning.strategy import HIGHEST_THROUGHPUT, Strategies, Strategy

log = logging.getLogger("hotlap")

CACHES = ("static", "dynamic", "no_cache")
WARM_UP_TOKENS = 8
BATCH_SIZES = (1, 2)
NO_GAIN = "The quantised step is no faster than the original one in eager: leave `quantize` out."
ADAPTED_EXPERTS = "The experts are not quantised, because an adapter changes them: call merge_and_unload() first."
SLOW_STEPS = "Each step dequantises all weights in plain PyTorch: that saves memory, but is slower than the originals."


def is_causal_lm(model: Any) -> bool:
    return isinstance(model, GenerationMixin) and not model.config.is_encoder_decoder


def tune_language_model(
    model: Any,
    *,
    cache: str,
    batch_sizes: Sequence[int] | None,
    backends: Sequence[Any] | None,
    strategies: Strategies,
    quantize: str | None = None,
    keep_original: bool = True,
) -> TunedGenerate:
    check_format(quantize, keep_original)
    if cache not in CACHES:
        raise HotlapError(f"unknown cache {cache!r}: choose from {', '.join(CACHES)}")
    if unknown := set(strategies.keys) - {"decode"}:
        raise HotlapError(f'strategy names {min(unknown)!r}, but a language model has a choice only for "decode"')
    strategy, findings, start = strategies.choose("decode"), Findings(type(model).__name__), time.perf_counter()
    candidates = step_backends(backends if strategy.backend is None else [strategy.backend])
    if cache != "static":
        if quantize or strategy.backend not in (None, "eager"):
            asked = "quantize" if quantize else f"backend {strategy.backend!r}"
            raise HotlapError(f'{asked} needs cache="static"')
        candidates = [Eager()]

    plan: Plan | str
    try:
        with checked_for_tuning(model, quantize, keep_original) as twins_format:
            with _stock_must_work():
                parts = Parts(model, cache, twins_format, batch_sizes or BATCH_SIZES)
            if needs_fused := strategy.backend is None and runs_in_its_library(model):
                candidates = [one for one in candidates if one.name in ("eager", "fused")]
            plan = _warmed_up(parts, findings, batch_sizes, candidates, strategy)
            if needs_fused and plan.backends[1].name != "fused":
                raise Unsupported("only fused gains on a quantised checkpoint's own code, and it did not win")
    except Unsupported as reason:
        if strategy.backend is not None:
            raise HotlapError(f"backend {strategy.backend!r} cannot run this model: {reason}") from None
        if quantize:
            raise HotlapError(f"this model cannot be quantised, because {reason}: leave `quantize` out") from None
        plan = str(reason)
        findings.notes.append(f"generate() runs the original code, because {reason}.")
        log.warning("hotlap cannot speed this model up: %s", reason)
    findings.seconds = time.perf_counter() - start
    return TunedGenerate(model, findings, plan)


def build_unverified(
    model: Any, cache: str, batch_sizes: Sequence[int], quantize: str | None, prefill: str, step: str
) -> Plan:
    """The plan of an earlier search on this model and machine, warmed up. Call it within `checked_for_tuning`."""
    parts = Parts(model, cache, quantize, batch_sizes)
    first, second = (step_backends([name])[-1] for name in (prefill, step))
    plan = Plan(parts, Winner(first, first.build(parts.for_prefill)), Winner(second, second.build(parts.for_decode)))
    for batch in parts.verified_sizes:
        prompt = timing_prompt(model, batch, WARM_UP_TOKENS)
        forced(parts, plan.runners, prompt, prompt.inputs[:, :2])[0].run()
    plan.warm_up()
    return plan


@contextlib.contextmanager
def checked_for_tuning(model: Any, quantize: str | None, keep_original: bool) -> Iterator[str | None]:
    """Yield the format of the twin that decodes, if any. If the block fails, the model has its weights again."""
    rounding = rounding_of(model)
    if rounding and quantize not in (None, rounding.format):
        raise HotlapError(
            f"this model holds only its {rounding.format} weights: load it again to quantise it to {quantize}"
        )
    with unmarked(model), inference(model.device), contextlib.ExitStack() as undo:
        check_model(model)
        if quantize and not keep_original and not rounding:
            with _stock_must_work():
                quantize_in_place(model, quantize, undo=undo)
        yield None if rounding_of(model) else quantize
        undo.pop_all()


@contextlib.contextmanager
def _stock_must_work() -> Iterator[None]:
    try:
        yield
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except Exception as error:
        log.debug("recording failed", exc_info=True)
        raise Unsupported(f"the stock model failed while it was recorded ({describe(error)})") from error


def _warmed_up(
    parts: Parts,
    findings: Findings,
    asked_sizes: Sequence[int] | None,
    backends: list[LanguageBackend],
    strategy: Strategy,
) -> Plan:
    """A winner may still fail while it is warmed up. Then the search is made again without it."""
    plan = _plan(parts, findings, asked_sizes, backends, strategy)
    try:
        plan.warm_up()
    except Exception as error:
        names = {backend.name for backend in plan.backends} - {"eager"}
        if not names or strategy.backend is not None:
            raise Unsupported(f"the winner failed while it was warmed up ({describe(error)})") from error
        findings.notes.append(f"{' and '.join(sorted(names))} won, but failed while warming up ({describe(error)}).")
        findings.choices.clear()
        parts.executor.drop_graphs()
        parts.executor.end_call(free_cache=True)
        others = [backend for backend in backends if backend.name not in names]
        return _warmed_up(parts, findings, asked_sizes, others, strategy)
    return plan


def _plan(
    parts: Parts,
    findings: Findings,
    asked_sizes: Sequence[int] | None,
    backends: list[LanguageBackend],
    strategy: Strategy,
) -> Plan:
    log.info("recording the stock generate()")
    with _stock_must_work():
        trials = Trials(parts)
    findings.notes += [note for note in trials.notes() if note not in findings.notes]
    findings.quantization = trials.quantization()
    if not strategy.out_of_time:
        for backend in backends:
            backend.search_at(parts.batch_sizes)

    memo = tuning_cache.memo_for(parts, asked_sizes, backends, strategy)
    if (choices := tuning_cache.recall(memo)) and (plan := _verified_again(parts, trials, choices, backends)):
        findings.notes.append(f"The winners were verified again. The timings are an earlier run's, from {memo.path}.")
    else:
        choices, plan = _searched(parts, trials, asked_sizes, backends, strategy)
        tuning_cache.remember(memo, choices)
    findings.choices += choices
    if parts.quantize and not plan.runners.decode.beats_compilers and not trials.beats_unquantized(plan):
        _warn(findings, NO_GAIN)
    if (parts.quantize or rounding_of(parts.model)) and has_adapted_experts(parts.model):
        _warn(findings, ADAPTED_EXPERTS)
    if rounding_of(parts.model) and plan.backends[1].name in ("eager", "cuda_graph"):
        _warn(findings, SLOW_STEPS)
    return plan


def _warn(findings: Findings, note: str) -> None:
    findings.notes.append(note)
    log.warning("hotlap: %s", note)


def _searched(
    parts: Parts, trials: Trials, asked_sizes: Sequence[int] | None, backends: list[LanguageBackend], strategy: Strategy
) -> tuple[list[Choice], Plan]:
    with _stock_must_work():
        graphs = record_graphs(parts.model, parts.cache, parts.batch_sizes)

    def choose(
        name: str, source: Source, among: list[LanguageBackend], trial: Trial, how: Strategy
    ) -> tuple[Choice, Winner]:
        # Without a cache, a decode step is one more prefill.
        graph = next((graph for graph in graphs if graph.name == name), Graph(name, graphs[0].calls))
        choice, runner = search(source, graph, among, trial, how)
        if runner is None:
            raise Unsupported(f"no candidate passed for {name} ({choice.candidates['eager'].reason})")
        return choice, Winner(next(backend for backend in among if backend.name == choice.winner), runner)

    able = [backend for backend in backends if backend.prefills]
    how = Strategy(deadline=strategy.deadline, preferred=strategy.backend)
    first, prefill = choose("prefill", parts.for_prefill, able, trials.prefill(), how)
    decoding = trials.decode(prefill.runner)
    if strategy.name == HIGHEST_THROUGHPUT:
        decoding = trials.with_batch_sizes(decoding, prefill.runner, asked_sizes, strategy)
    second, step = choose("decode", parts.for_decode, backends, decoding, strategy)
    others = [Choice(graph) for graph in graphs if graph.name not in ("prefill", "decode")]
    return [first, second, *others], Plan(parts, prefill, step)


def _verified_again(
    parts: Parts, trials: Trials, choices: list[Choice], backends: list[LanguageBackend]
) -> Plan | None:
    def again(choice: Choice, source: Source, trial: Trial) -> Winner | None:
        backend = next(backend for backend in backends if backend.name == choice.winner)
        candidate = choice.candidates[backend.name] = dataclasses.replace(choice.candidates[backend.name], error=None)
        runner = build_and_verify(source, choice.graph, backend, trial, candidate)
        return None if runner is None else Winner(backend, runner)

    prefill = again(choices[0], parts.for_prefill, trials.prefill())
    step = prefill and again(choices[1], parts.for_decode, trials.decode(prefill.runner))
    return Plan(parts, prefill, step) if prefill and step else None

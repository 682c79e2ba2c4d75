"""Chooses the drafter of a call, after verifying the step that checks its drafts."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from hotlap.engine.draft_model import ModelDrafter
from hotlap.engine.prompt_lookup import Lookup, PromptLookup
from hotlap.engine.request_sampler import RequestSampler
from hotlap.engine.sequence import Sequence
from hotlap.engine.speculation import MOST_DRAFTS, Bounds, Drafter, Tally
from hotlap.errors import Unsupported
from hotlap.hf import compat
from hotlap.hf.drafts import Assistance, read_drafts
from hotlap.hf.rectangle import RectangleSampler
from hotlap.hf.requests import Request
from hotlap.llm.assistant import Assistant
from hotlap.llm.late_checks import LateChecks
from hotlap.tuning.report import Findings

SLOW_CHECKS = "A call drafts nothing: the winner's plain steps are faster than checking drafts in eager."
RECURRENT = "A call drafts nothing: {} has recurrent state, which cannot take back a wrong draft."
TOO_LARGE = (
    "A call drafts nothing: the assistant_model is too slow to pay even if it is always right. Use a smaller one."
)

MakeDrafter = Callable[[RectangleSampler], Drafter | None]


class Drafting:
    """For a tuned model's `generate`. It keeps the runner of the latest `assistant_model`."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.assistant: Assistant | None = None

    def close(self) -> None:
        self.assistant = None

    def prepare(
        self, checks: LateChecks, config: Any, arguments: dict[str, Any], ids: torch.Tensor, pads: tuple[int, ...]
    ) -> MakeDrafter:
        """`ids` is the prompt as stock shows it. Raises `Unsupported` if the call needs the stock code."""
        asked = read_drafts(config, arguments)
        if isinstance(asked, Assistance) and len(ids) > 1:
            raise Unsupported("the call has an assistant_model and a batch: pass one prompt, or use prompt lookup")
        if asked is None or not _can_check(checks):
            return _no_drafter
        prompts = _known_tokens(checks.parts.model, ids, pads)
        if isinstance(asked, Assistance):
            return self._assisted(checks, asked, prompts[0])
        checks.check_drafts(1 + asked.num_drafts, in_batches=len(ids) > 1)
        return lambda _: _lookup(checks, self.findings, lambda _: asked, lambda row: prompts[row.index])

    def _assisted(self, checks: LateChecks, asked: Assistance, prompt: list[int]) -> MakeDrafter:
        assistant = self._assistant(checks, asked.model)
        if not assistant.draft_model.runner.checks_drafts:
            checks.parts.executor.note_once(RECURRENT.format("the assistant_model"))
            return _no_drafter
        model = checks.parts.model
        tables = [len(one.get_input_embeddings().weight) for one in (model, asked.model)]
        if {*tables, assistant.vocabulary} != {model.config.get_text_config().vocab_size}:
            raise Unsupported("the model or its assistant_model has another number of embeddings than its vocab_size")
        costs = replace(checks.costs, drafting=assistant.step_cost)
        if not costs.best_depth([1.0], [asked.num_drafts]):
            checks.parts.executor.note_once(TOO_LARGE)
            return _no_drafter
        checks.check_drafts(1 + asked.num_drafts)
        tally = _tally(self.findings, "assistant_model")
        return lambda sampler: ModelDrafter(
            assistant.draft_model, prompt, asked.num_drafts, sampler.foresight(), _bounds(checks), costs, tally
        )

    def _assistant(self, checks: LateChecks, model: Any) -> Assistant:
        if self.assistant is None or self.assistant.model is not model or not self.assistant.is_current():
            self.assistant = None  # Its memory is free for the next one.
            wants_fused = model.device.type == "cuda" or not checks.runners.decode.wraps_forward
            self.assistant = Assistant(model, checks.parts.policy, wants_fused, self.findings.notes)
        return self.assistant


def without_drafts_if_recurrent(checks: LateChecks, arguments: dict[str, Any]) -> dict[str, Any]:
    """The `generate` of transformers 5.17 would refuse the call, which plain steps can serve."""
    if not checks.parts.spec.recurrent:
        return arguments
    config = arguments.get("generation_config") or checks.parts.model.generation_config
    names = ("assistant_model", "prompt_lookup_num_tokens")
    asked = [name for name in names if arguments.get(name, getattr(config, name, None)) is not None]
    if asked:
        checks.parts.executor.note_once(RECURRENT.format("the model"))
    return arguments | dict.fromkeys(asked)


def check_lookups(checks: LateChecks, requests: list[Request]) -> None:
    """One verification serves all later requests, because each would empty a stream's cache."""
    if any(request.params.lookup for request in requests) and _can_check(checks):
        checks.check_drafts(1 + MOST_DRAFTS, in_batches=checks.parts.policy.max_rows > 1)


def lookup_for_requests(checks: LateChecks, findings: Findings, sampler: RequestSampler) -> Drafter | None:
    if not _can_check(checks):
        return None
    return _lookup(checks, findings, sampler.lookup_of, lambda sequence: sequence.tokens[: sequence.prompt_len])


def _lookup(
    checks: LateChecks,
    findings: Findings,
    lookup_of: Callable[[Sequence], Lookup | None],
    prompt_of: Callable[[Sequence], Iterable[int]],
) -> Drafter:
    return PromptLookup(lookup_of, prompt_of, _bounds(checks), checks.costs, _tally(findings, "prompt_lookup"))


def _tally(findings: Findings, source: str) -> Tally:
    findings.count_drafts(source, Counter())  # A call that ends with its first token reports zeros.
    return functools.partial(findings.count_drafts, source)


def _can_check(checks: LateChecks) -> bool:
    if checks.parts.cache != "static":
        raise Unsupported('the call asks for drafts, which need tuning with cache="static"')
    if not checks.runners.decode.checks_drafts:
        checks.parts.executor.note_once(RECURRENT.format("the model") if checks.parts.spec.recurrent else SLOW_CHECKS)
    return checks.runners.decode.checks_drafts


def _known_tokens(model: Any, ids: torch.Tensor, pads: tuple[int, ...]) -> list[list[int]]:
    """Without padding, and without the ids past the table that stand for images."""
    known = len(model.get_input_embeddings().weight)
    return [[token for token in row[pad:] if 0 <= token < known] for row, pad in zip(ids.tolist(), pads, strict=True)]


def _bounds(checks: LateChecks) -> Bounds:
    config = checks.parts.model.config
    return Bounds(compat.positions_of(config), compat.long_rope_switch(config))


def _no_drafter(_: RectangleSampler) -> None:
    return None

"""Verifies a mixture of experts in reduced precision, where rounding decides a router's near-ties.

A token that gets other experts is far off. If it is in the prompt, all that follows it is a little off too. So tokens
are judged by their rank, and a failure brings further prompts: chance differs among them, and a bug does not.
"""

import functools
from collections.abc import Callable

import torch

from hotlap.engine.runner import Runners
from hotlap.hf.experts import experts_of
from hotlap.llm.parts import Parts
from hotlap.llm.reference_run import DECODE, PREFILL, ReferenceRun
from hotlap.tuning.reference import reference_dtype
from hotlap.tuning.verify import TokenErrors, Verdict

MOST_PROMPTS = 5
PREFILL_TOKENS = 5  # Each costs one more prefill.


def has_near_ties(parts: Parts) -> bool:
    model = parts.model
    return reference_dtype(model.dtype, model.device) is not None and bool(experts_of(model))


class ReferenceRuns:
    """Runs of one shape, by their seed. Each is made once, when it is first needed."""

    def __init__(self, parts: Parts, take: Callable[[int], ReferenceRun]) -> None:
        self.parts = parts
        self.stock = stock = functools.cache(take)
        self.expected = functools.cache(lambda seed: parts.expected(stock(seed)))


def judge_mixture(runs: ReferenceRuns, runners: Runners, steps: slice, as_drafts: bool = False) -> Verdict:
    """`steps` is `PREFILL`, `DECODE` or both. They are judged apart, or one could outvote the other."""
    verdicts = []
    if steps != DECODE:
        verdicts.append(_over_prompts(lambda seed: _prefilled(runs.stock(seed), runs.parts, runners)))
    if steps != PREFILL:
        verdicts.append(_over_prompts(lambda seed: _decoded(runs.expected(seed), runs.parts, runners, as_drafts)))
    return max(verdicts, key=_badness)


def _prefilled(run: ReferenceRun, parts: Parts, runners: Runners) -> list[TokenErrors]:
    """A prefill gives one token, so the prompt is read again with one more token each time."""
    count = min(PREFILL_TOKENS, run.tokens.shape[1])
    found = [run.after(step).replay(parts, runners, PREFILL) for step in range(count)]
    return _errors_by_row(torch.cat(found, 1), run, slice(count))


def _decoded(run: ReferenceRun, parts: Parts, runners: Runners, as_drafts: bool) -> list[TokenErrors]:
    return _errors_by_row(run.replay(parts, runners, DECODE, as_drafts), run, DECODE)


def _errors_by_row(found: torch.Tensor, run: ReferenceRun, steps: slice) -> list[TokenErrors]:
    rows = zip(found, run.logits[:, steps], run.best_logits[:, steps], strict=True)
    return [TokenErrors.of(*row) for row in rows]


def _over_prompts(rows_for: Callable[[int], list[TokenErrors]]) -> Verdict:
    """Each row's median has to pass with one of the prompts, and the upper quartile over all of them."""
    medians: list[list[Verdict]] = []  # by prompt and row
    pooled = TokenErrors([], [])
    for seed in range(MOST_PROMPTS):
        rows = rows_for(seed)
        medians.append([row.judge_median() for row in rows])
        for row in rows:
            pooled.found.extend(row.found)
            pooled.stock.extend(row.stock)
        best = [min(verdicts, key=_badness) for verdicts in zip(*medians, strict=True)]
        worst, quartile = max(best, key=_badness), pooled.judge_quartile()
        if not (worst.problem or quartile.problem):
            return worst
    if worst.problem:
        return worst._replace(problem=f"in row {best.index(worst)}, at best of {MOST_PROMPTS} prompts, {worst.problem}")
    return quartile._replace(problem=f"over {MOST_PROMPTS} prompts, {quartile.problem}")


def _badness(verdict: Verdict) -> tuple[bool, float]:
    return verdict.problem is not None, verdict.error / verdict.allowed

"""Saves and loads a language model's choice of step. A step reads the model's own weights, so none are saved."""

from typing import Any

from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.guard.digest import settings_digest
from hotlap.llm.routing import TunedGenerate
from hotlap.llm.tune import build_unverified, tune_language_model
from hotlap.llm.tuning_cache import config_digest
from hotlap.tuning.report import Findings
from hotlap.tuning.strategy import Strategies


def dump(tuned: TunedGenerate) -> dict[str, Any]:
    plan = tuned.plan
    if isinstance(plan, str):
        return {"no_plan": plan}
    parts = plan.parts
    return {
        "cache": parts.cache,
        "batch_sizes": parts.batch_sizes,
        "quantize": parts.quantize,
        "prefill": plan.backends[0].name,
        "winner": plan.backends[1].name,
        "config": config_digest(tuned.owner),
        "settings": plan.settings,
    }


def restore(model: Any, data: dict[str, Any], findings: Findings, changes: str) -> TunedGenerate:
    """`changes` says how the machine or the libraries differ from those of the search."""
    if "no_plan" in data:
        return TunedGenerate(model, findings, data["no_plan"])
    if not changes and data["config"] != config_digest(model):
        changes = "the model's config differs"
    if not changes and data.get("settings") != settings_digest(model):  # A file may lack it.
        changes = "the model's code or settings may differ"
    cache, sizes, winner = data["cache"], data["batch_sizes"], data["winner"]
    quantize, prefill = data.get("quantize"), data.get("prefill", "eager")  # A file may lack these two.
    if not changes:
        try:
            return TunedGenerate(model, findings, build_unverified(model, cache, sizes, quantize, prefill, winner))
        except Unsupported as reason:
            changes = describe(reason)

    notes = [f"Built and verified again from the saved choices, because {changes}."]
    options = {"cache": cache, "batch_sizes": sizes, "backends": [prefill], "quantize": quantize}
    try:
        tuned = tune_language_model(model, strategies=Strategies.of(winner), **options)
    except HotlapError as error:
        notes.append(f"The saved choice is not used: {error}.")
        tuned = tune_language_model(model, strategies=Strategies(), **options)
    tuned.findings.notes += notes
    return tuned

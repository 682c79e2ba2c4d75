"""Saves and loads a language model's choice of step. A step reads the model's own weights, so none are saved."""

import hashlib
import json
from typing import Any

from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.guard.digest import settings_digest
from hotlap.llm.in_place import rounding_of
from hotlap.llm.original_state import original_shapes
from hotlap.llm.quantize import LINEAR, check_format, quantizable
from hotlap.llm.routing import TunedGenerate
from hotlap.llm.tune import build_unverified, checked_for_tuning, tune_language_model
from hotlap.llm.tuning_cache import config_digest
from hotlap.tuning import saved
from hotlap.tuning.report import Findings
from hotlap.tuning.strategy import Strategies

_BACKENDS_OF_1 = ("eager", "fused", "inductor")
_FORMATS_OF_1 = (None, "int8", "fp8")


def dump(tuned: TunedGenerate) -> dict[str, Any]:
    plan = tuned.plan
    if isinstance(plan, str):
        return {"no_plan": plan}
    parts, rounding = plan.parts, rounding_of(tuned.owner)
    return {
        "cache": parts.cache,
        "batch_sizes": parts.batch_sizes,
        "quantize": rounding.format if rounding else parts.quantize,
        "keep_original": rounding is None,
        "prefill": plan.backends[0].name,
        "winner": plan.backends[1].name,
        "config": config_digest(tuned.owner),
        "settings": plan.settings,
    }


def version_for(model: Any, data: dict[str, Any]) -> int:
    """The oldest format whose readers take what `dump` gave as it is meant."""
    if "no_plan" in data:
        return 1
    if not data["keep_original"] or data["winner"] not in _BACKENDS_OF_1 or data["quantize"] not in _FORMATS_OF_1:
        return 2
    # Readers of version 1 leave experts as they are.
    return 2 if data["quantize"] and any(type(layer) not in LINEAR for layer in quantizable(model)) else 1


def architecture_of(model: Any, data: dict[str, Any]) -> str:
    """A model that gave up its original weights has to match one that still has them."""
    if data.get("keep_original", True):
        return saved.architecture_digest({"": model})
    described = type(model).__name__, str(model.dtype), sorted(original_shapes(model).items())
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def restore(model: Any, data: dict[str, Any], findings: Findings, changes: str) -> TunedGenerate:
    """`changes` says how the machine or the libraries differ from those of the search."""
    if "no_plan" in data:
        return TunedGenerate(model, findings, data["no_plan"])
    # A file may lack these three.
    quantize, keep_original = data.get("quantize"), data.get("keep_original", True)
    prefill = data.get("prefill", "eager")
    cache, sizes, winner = data["cache"], data["batch_sizes"], data["winner"]
    check_format(quantize, keep_original)
    if not changes:
        try:
            with checked_for_tuning(model, quantize, keep_original) as twins_format:
                _check_unchanged(model, data)
                plan = build_unverified(model, cache, sizes, twins_format, prefill, winner)
            return TunedGenerate(model, findings, plan)
        except Unsupported as reason:
            changes = describe(reason)

    notes = [f"Built and verified again from the saved choices, because {changes}."]
    options = {"cache": cache, "batch_sizes": sizes, "backends": [prefill]}
    options |= {"quantize": quantize, "keep_original": keep_original}
    try:
        tuned = tune_language_model(model, strategies=Strategies.of(winner), **options)
    except HotlapError as error:
        notes.append(f"The saved choice is not used: {error}.")
        tuned = tune_language_model(model, strategies=Strategies(), **options)
    tuned.findings.notes += notes
    return tuned


def _check_unchanged(model: Any, data: dict[str, Any]) -> None:
    if data["config"] != config_digest(model):
        raise Unsupported("the model's config differs")
    if data.get("settings") != settings_digest(model):  # A file may lack it.
        raise Unsupported("the model's code or settings may differ")

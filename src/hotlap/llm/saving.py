"""Saves and loads a language model's choice of step. A step reads the model's own weights, so none are saved."""

import hashlib
import json
from typing import Any

from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.llm.decoders import PlainDecoder
from hotlap.llm.generate import TunedGenerate
from hotlap.llm.tune import build_unverified, tune_language_model
from hotlap.tuning.report import Findings
from hotlap.tuning.strategy import Strategies

_NO_EFFECT = ("_name_or_path", "transformers_version", "architectures", "dtype")


def dump(tuned: TunedGenerate) -> dict[str, Any]:
    plan = tuned.plan
    if isinstance(plan, str):
        return {"no_plan": plan}
    cache = "static"
    if isinstance(plan.decoder, PlainDecoder):
        cache = "dynamic" if plan.decoder.use_cache else "no_cache"
    winner = next(choice.winner for choice in tuned.findings.choices if choice.graph.name == "decode")
    return {"cache": cache, "batch_sizes": plan.batch_sizes, "winner": winner, "config": _config_digest(tuned.owner)}


def restore(model: Any, data: dict[str, Any], findings: Findings, changes: str) -> TunedGenerate:
    """`changes` says how the machine or the libraries differ from those of the search."""
    if "no_plan" in data:
        return TunedGenerate(model, findings, data["no_plan"])
    if not changes and data["config"] != _config_digest(model):
        changes = "the model's config differs"
    cache, sizes, winner = data["cache"], data["batch_sizes"], data["winner"]
    if not changes:
        try:
            return TunedGenerate(model, findings, build_unverified(model, cache, sizes, winner))
        except Unsupported as reason:
            changes = describe(reason)

    notes = [f"Built and verified again from the saved choices, because {changes}."]
    options = {"cache": cache, "batch_sizes": sizes, "backends": ["eager"]}
    try:
        tuned = tune_language_model(model, strategies=Strategies.of(winner), **options)
    except HotlapError as error:
        notes.append(f"The saved choice is not used: {error}.")
        tuned = tune_language_model(model, strategies=Strategies(), **options)
    tuned.findings.notes += notes
    return tuned


def _config_digest(model: Any) -> str:
    settings = {key: value for key, value in model.config.to_dict().items() if key not in _NO_EFFECT}
    return hashlib.sha256(json.dumps(settings, default=str).encode()).hexdigest()

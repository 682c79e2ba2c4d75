"""Remembers a search that `fused` won by far, so that the next process only has to verify the winners."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from hotlap.llm.backends import LanguageBackend
from hotlap.llm.parts import Parts
from hotlap.tuning import saved
from hotlap.tuning.memo import Memo
from hotlap.tuning.report import Choice
from hotlap.tuning.strategy import Strategy

CLEAR_WIN = 2.0  # times eager's speed, which no noise explains
_NO_EFFECT = ("_name_or_path", "transformers_version", "architectures", "dtype")


def config_digest(model: Any) -> str:
    settings = {key: value for key, value in model.config.to_dict().items() if key not in _NO_EFFECT}
    return hashlib.sha256(json.dumps(settings, default=str).encode()).hexdigest()


def memo_for(
    parts: Parts, batch_sizes: Sequence[int] | None, backends: Sequence[LanguageBackend], strategy: Strategy
) -> Memo:
    model = parts.model
    asked = parts.cache, parts.quantize, batch_sizes, strategy.name, strategy.latency_budget
    machine = saved.environment([model]), saved.architecture_digest({"": model}), config_digest(model)
    return Memo("searches", asked, [backend.name for backend in backends], machine)


def remember(memo: Memo, choices: list[Choice]) -> None:
    graphs = [choice.to_dict() for choice in choices]
    is_trusted = _fused_won(choices) and not any(choice.busy for choice in choices)
    if is_trusted and (graphs[1]["speedup"] or 0) >= CLEAR_WIN:
        memo.write({"graphs": graphs})


def recall(memo: Memo) -> list[Choice]:
    """Prefill's choice, decode's and any others, or none."""
    try:
        choices = [Choice.from_dict(graph) for graph in memo.read()["graphs"]]
    except (KeyError, TypeError, AttributeError):
        return []
    return choices if _fused_won(choices) else []


def _fused_won(choices: list[Choice]) -> bool:
    return [choice.winner for choice in choices[:2]] == ["fused", "fused"]

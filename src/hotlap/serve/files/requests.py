"""Makes a request for the engine of a row and the command's flags."""

import contextlib
import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Any

from hotlap.bench.limits import MOST_CHARACTERS_PER_POSITION
from hotlap.bench.prompts import characters
from hotlap.errors import HotlapError
from hotlap.hf.requests import OPTIONS
from hotlap.serve.files.rows import ADDED, Row, given, has_ids, prompt_or_ids
from hotlap.serve.files.settings import Settings

_FILTERS = ("top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
# Other tools' options, of which a user may expect an effect.
_NOT_READ = (
    "max_tokens", "max_completion_tokens", "stop", "stop_strings", "n", "num_return_sequences", "num_beams",
    "presence_penalty", "frequency_penalty", "adapter", "system",
)  # fmt: skip


def default_options(settings: Settings) -> dict[str, Any]:
    return _with_do_sample(settings.options, {})


def request_of(row: Row, settings: Settings, tokenizer: Any, positions: float) -> dict[str, Any]:
    fields = given(row.record)
    own = {name: _option(value) for name, value in fields.items() if name in OPTIONS}
    request = _with_do_sample(own, settings.options)
    if settings.seed is not None:
        request.setdefault("seed", row_seed(settings.seed, row.number))

    prompt: Any = prompt_or_ids(row.record)
    if has_ids(row.record):
        return request | {"input_ids": prompt, "attention_mask": fields.get("attention_mask")}
    if (count := characters(prompt)) > positions * MOST_CHARACTERS_PER_POSITION:  # Tokenizing it would take long.
        raise HotlapError(f"it has {count:,} characters, and the model has {positions} positions: shorten it")
    if isinstance(prompt, list) and not tokenizer.chat_template:
        raise HotlapError('it is a chat, but the tokenizer has no chat template: give it as a "prompt"')
    if isinstance(prompt, str) and settings.chat_template and tokenizer.chat_template:
        prompt = [{"role": "user", "content": prompt}]
    return request | {"prompt": prompt}


def row_seed(seed: int, number: int) -> int:
    """With `seed + number`, a run with the next seed would draw the same noise, one row further on."""
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest()[:8])


def remarks_on(names: Collection[str]) -> Iterator[str]:
    """What becomes of the input's fields, where a user could expect otherwise."""
    lowered = {name.strip().lower() for name in names}
    if found := sorted(lowered & OPTIONS):
        yield f"these fields are options of their rows, and outrank the flags: {', '.join(found)}"
    if found := sorted(lowered.intersection(_NOT_READ) - OPTIONS):
        yield f"warning: these fields are only copied, and have no effect on the answers: {', '.join(found)}"
    if found := [name for name in ADDED if name in names]:
        yield f'the answers need the names of these fields, so "input_" is put before them: {", ".join(found)}'


def _with_do_sample(options: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Whoever gives a temperature or a filter wants it used, also if the model's own default is greedy."""
    if "do_sample" in options:
        return options
    if "temperature" in options:
        return options | {"do_sample": options["temperature"] != 0}
    if "temperature" not in flags and any(name in options for name in _FILTERS):
        return options | {"do_sample": True}
    return options


def _option(value: Any) -> Any:
    """A table's cell is a text, and pandas writes 8 as 8.0 in a column with gaps."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    return int(value) if isinstance(value, float) and value.is_integer() else value

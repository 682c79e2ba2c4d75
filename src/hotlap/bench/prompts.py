"""Reads a file of prompts: one per line, as text or as JSON, however an editor saved it."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from hotlap.errors import HotlapError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16",
}  # fmt: skip
_KEYS = ("prompt", "text")


def read_prompts(path: Path) -> list[str]:
    try:
        return parse_prompts(path.read_bytes(), is_json=path.suffix.lower() in (".json", ".jsonl", ".ndjson"))
    except OSError as error:
        raise HotlapError(f'--prompts "{path}": {error.strerror}, so check the path') from None
    except HotlapError as error:
        raise HotlapError(f'--prompts "{path}": {error}') from None


def parse_prompts(data: bytes, is_json: bool = False) -> list[str]:
    text = _decode(data)
    numbered = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    lines = {number: line for number, raw in numbered if (line := raw.strip("\ufeff\x1a").strip())}
    values = {number: _json(line) for number, line in lines.items()}
    objects = [number for number, value in values.items() if isinstance(value, dict)]
    if isinstance(whole := _json(text), list) and (is_json or all(isinstance(item, dict) for item in whole)):
        prompts = [_prompt(item, f"item {number}") for number, item in enumerate(whole, 1)]
    elif not is_json and not objects and _looks_like_json(whole, list(lines.values())):
        raise HotlapError("it looks like JSON, but not like one object on each line: write it so, or as plain text")
    elif is_json or objects:
        for number, value in values.items():
            if value is None or not (is_json or number in objects):
                other = f", though line {objects[0]} is" if objects else ""
                raise HotlapError(f"line {number} is not a JSON object{other}: write all lines as JSON, or all as text")
        prompts = [_prompt(value, f"line {number}") for number, value in values.items()]
    else:
        prompts = list(lines.values())
    if not prompts:
        raise HotlapError("it holds no prompt: write one on each line")
    return prompts


def _looks_like_json(whole: Any, lines: list[str]) -> bool:
    of_texts = isinstance(whole, list) and any(isinstance(item, str) for item in whole)
    return isinstance(whole, dict) or of_texts or any(line.startswith('{"') for line in lines)


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise HotlapError(f"line {line} is in an encoding that cannot be told for sure: save it as UTF-8") from None
    if "\0" in text:
        raise HotlapError("it is not text, or is UTF-16 without a byte order mark: save it as UTF-8")
    return text


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _prompt(value: Any, where: str) -> str:
    if isinstance(value, dict):
        found = [item for key, item in value.items() if key.strip().lower() in _KEYS]
        if len(found) != 1:
            raise HotlapError(f'{where} has {len(found)} of the keys "prompt" and "text": give it exactly one')
        value = found[0]
    if not isinstance(value, str) or not value.strip():
        raise HotlapError(f"the prompt of {where} is empty or not a string: correct or remove it")
    return value.encode(errors="replace").decode()

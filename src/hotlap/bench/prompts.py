"""Reads a file of prompts: lines of text, JSON Lines, a JSON array or CSV. What could be two of those is refused."""

import json
import re
from pathlib import Path
from typing import Any

from hotlap.bench.limits import MOST_PROMPT_CHARACTERS, MOST_PROMPTS
from hotlap.bench.reading import Sheet, decode, delimiter_of, read_bytes
from hotlap.bench.spec import Chat, Prompt
from hotlap.errors import HotlapError
from hotlap.gpus.text import plain

_KEYS = ("prompt", "text")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_JSON_LINE = re.compile(r"""[\[\]{}],?$|[\[\s]*\{\s*["']|\[\s*["'].*["']\s*[,\]]$""")
_YAML_HEAD = re.compile(r"#.*|---|%YAML.*|[\w-]+:")


def read_prompts(path: Path) -> list[Prompt]:
    try:
        return parse_prompts(read_bytes(path), path.suffix.lower())
    except HotlapError as error:
        raise HotlapError(f'--prompts "{path}": {error}') from None


def parse_prompts(data: bytes, suffix: str = ".txt") -> list[Prompt]:
    text = decode(data)
    if suffix in (".yaml", ".yml"):
        raise HotlapError("YAML is not read: write the prompts as JSON Lines, as CSV, or one on each line of a .txt")
    if suffix in (".csv", ".tsv"):
        prompts = _from_sheet(Sheet.parse(text, _KEYS))
    else:
        prompts = _from_lines(text, is_json=suffix in (".json", ".jsonl", ".ndjson"))
    if not prompts:
        raise HotlapError("it holds no prompt: write one on each line")
    return prompts


def characters(prompt: Prompt) -> int:
    return len(prompt) if isinstance(prompt, str) else sum(len(message["content"]) for message in prompt)


def _from_sheet(sheet: Sheet) -> list[Prompt]:
    columns = [index for index, name in enumerate(sheet.names) if name in _KEYS]
    if len(columns) > 1:
        raise HotlapError(f'it has {len(columns)} columns named "prompt" or "text": rename all but one')
    return [_prompt(re.sub(r"\r\n?", "\n", cells[columns[0]]), f"line {line}") for line, cells in sheet.rows.items()]


def _from_lines(text: str, is_json: bool) -> list[Prompt]:
    whole = _json(text)
    if isinstance(whole, list) and (is_json or all(isinstance(item, dict) for item in whole)):
        if len(whole) > MOST_PROMPTS:
            raise HotlapError(f"it is over the limit of {MOST_PROMPTS:,} prompts: give a part of it")
        return [_prompt(item, f"item {number}") for number, item in enumerate(whole, 1)]

    raw_lines = [line.strip("\ufeff\x1a") for line in re.split(r"\r\n|\r|\n", text)]
    lines = {number: line for number, raw in enumerate(raw_lines, 1) if (line := raw.strip())}
    values = {number: _json(line) for number, line in lines.items() if is_json or line.startswith("{")}
    first_object = next((number for number, value in values.items() if isinstance(value, dict)), None)
    if not is_json and first_object is None:
        _check_plain(lines, raw_lines, whole)
        return [_prompt(line, f"line {number}") for number, line in lines.items()]

    if is_json and whole is None and text.lstrip().startswith("["):
        _check_array(text)
    for number in lines:
        if values.get(number) is None:
            other = f", though line {first_object} is" if first_object else ""
            raise HotlapError(f"line {number} is not a JSON object{other}: write one whole object on each line")
    return [_prompt(value, f"line {number}") for number, value in values.items()]


def _check_plain(lines: dict[int, str], raw_lines: list[str], whole: Any) -> None:
    """Refuse text whose lines are parts of a structure, and not prompts."""
    for number, line in lines.items():
        if isinstance(whole, dict | list) or _JSON_LINE.match(line):
            raise HotlapError(
                f"line {number} looks like JSON, but not like one object on each line: "
                'write each prompt as {"prompt": "..."} on one line'
            )
    if _is_yaml_list(raw_lines):
        raise HotlapError('it looks like a YAML list: write one prompt on each line with no "- ", or use JSON Lines')
    first = next(iter(lines.values()), "")
    if len(lines) > 1 and _is_header(first):
        raise HotlapError("its first line looks like the header of a table: name the file .csv, or remove that line")


def _is_header(line: str) -> bool:
    delimiter = delimiter_of(line, _KEYS)
    return delimiter is not None and all(len(name.split()) < 3 for name in line.split(delimiter))


def _is_yaml_list(raw_lines: list[str]) -> bool:
    body = [line for line in raw_lines if line.strip() and not _YAML_HEAD.fullmatch(line.strip())]
    if not body or not re.match(r"\s*-(\s|$)", body[0]):
        return False
    return all(re.match(r"\s|-(\s|$)|\.\.\.$", line) for line in body)


def _check_array(text: str) -> None:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":  # That is JSON Lines.
            raise HotlapError(f"line {error.lineno} is not valid JSON ({error.msg}): correct it") from None
    except (ValueError, RecursionError):
        raise HotlapError("its JSON is nested too deeply, or has a number that is too long: correct it") from None


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _prompt(value: Any, where: str) -> Prompt:
    if isinstance(value, dict):
        value = _field(value, where)
    prompt = _chat(value, where) if isinstance(value, list) else _text(value, where)
    if (count := characters(prompt)) > MOST_PROMPT_CHARACTERS:
        raise HotlapError(
            f"the prompt of {where} has {count:,} characters, over the limit of {MOST_PROMPT_CHARACTERS:,}: "
            "shorten it, or put each prompt on a line of its own"
        )
    return prompt


def _field(record: dict[str, Any], where: str) -> Any:
    """Data sets that have both a prompt and messages put the answer into the messages, so the prompt comes first."""
    fields = [(key.strip().lower(), value) for key, value in record.items()]
    found = [value for key, value in fields if key in _KEYS] or [value for key, value in fields if key == "messages"]
    if len(found) != 1:
        raise HotlapError(f'{where} has {len(found)} of the keys "prompt", "text" and "messages": give it exactly one')
    if isinstance(found[0], list) and record.get("tools"):
        raise HotlapError(f'{where} has "tools", which are not read: apply the chat template, and give it as "prompt"')
    return found[0]


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise HotlapError(f"the prompt of {where} is empty or not a string: correct or remove it")
    return _without_surrogates(value)


def _chat(messages: list[Any], where: str) -> Chat:
    chat = [_message(message, f"message {number} of {where}") for number, message in enumerate(messages, 1)]
    if not chat:
        raise HotlapError(f"{where} has no messages: correct or remove it")
    if chat[-1]["role"] == "assistant":
        raise HotlapError(
            f"the messages of {where} end with the assistant's, which may be an answer or the start of one: remove it"
        )
    return chat


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise HotlapError(f'{where} has no role: write it as {{"role": "user", "content": "..."}}')
    role = message["role"].strip().lower()
    if role not in _ROLES:  # Some templates would drop the message.
        raise HotlapError(f'{where} has the role "{plain(role, 40)}": use one of {", ".join(_ROLES)}')
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        parts = [part["text"] for part in content]
    else:
        parts = [content]
    if not all(isinstance(part, str) for part in parts):
        raise HotlapError(f'the "content" of {where} is not text: correct or remove it')
    return message | {"role": role, "content": _without_surrogates("".join(parts))}


def _without_surrogates(text: str) -> str:
    """JSON can hold half of a pair, which a tokenizer refuses."""
    return text.encode(errors="replace").decode()

"""Reads the prompt of each record in a file: a text, or chat messages."""

import io
from pathlib import Path
from typing import Any

from hotlap.bench.limits import MOST_PROMPT_CHARACTERS, MOST_PROMPTS
from hotlap.bench.reading import decode, read_bytes
from hotlap.bench.records import KEYS, Record, json_or_none, read_records
from hotlap.bench.spec import Chat, Prompt
from hotlap.errors import HotlapError
from hotlap.gpus.text import plain

NO_PROMPT = "it holds no prompt: write one on each line"
_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_prompts(path: Path) -> list[Prompt]:
    try:
        return parse_prompts(read_bytes(path), path.suffix.lower())
    except HotlapError as error:
        raise HotlapError(f'--prompts "{path}": {error}') from None


def parse_prompts(data: bytes, suffix: str = ".txt") -> list[Prompt]:
    prompts: list[Prompt] = []
    for record in read_records(io.StringIO(decode(data), newline=""), suffix):
        if len(prompts) == MOST_PROMPTS:
            raise HotlapError(f"it is over the limit of {MOST_PROMPTS:,} prompts: give a part of it")
        prompts.append(prompt_of(record))
    if not prompts:
        raise HotlapError(NO_PROMPT)
    return prompts


def characters(prompt: Prompt) -> int:
    return len(prompt) if isinstance(prompt, str) else sum(len(message["content"]) for message in prompt)


def prompt_of(record: Record) -> Prompt:
    if record.problem:
        raise HotlapError(record.problem)
    where = record.where
    value = _field(record.fields, where)
    prompt = _chat(value, where) if isinstance(value, list) else _text(value, where)
    if (count := characters(prompt)) > MOST_PROMPT_CHARACTERS:
        raise HotlapError(
            f"the prompt of {where} has {count:,} characters, over the limit of {MOST_PROMPT_CHARACTERS:,}: "
            "shorten it, or put each prompt on a line of its own"
        )
    return prompt


def _field(record: dict[str, Any], where: str) -> Any:
    """Data sets that have both a prompt and messages put the answer into the messages, so the prompt comes first."""
    # A table that is saved as JSON has null for what a row lacks.
    fields = [(key.strip().lower(), value) for key, value in record.items() if value is not None]
    found = [value for key, value in fields if key in KEYS]
    found = found or [_message_list(value, where) for key, value in fields if key == "messages"]
    if len(found) != 1:
        raise HotlapError(f'{where} has {len(found)} of the keys "prompt", "text" and "messages": give it exactly one')
    if isinstance(found[0], list) and record.get("tools"):
        raise HotlapError(f'{where} has "tools", which are not read: apply the chat template, and give it as "prompt"')
    return found[0]


def _message_list(value: Any, where: str) -> list[Any]:
    """A database or a table saves a list as a string of JSON."""
    if isinstance(value, str):
        value = json_or_none(value)
    if not isinstance(value, list):
        raise HotlapError(f'the "messages" of {where} are no JSON list: write [{{"role": "user", "content": "..."}}]')
    return value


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

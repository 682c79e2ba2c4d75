"""A row of the input, and the fields of it that its answer keeps."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hotlap.bench.prompts import prompt_of
from hotlap.bench.records import Record
from hotlap.bench.spec import Prompt
from hotlap.errors import HotlapError
from hotlap.serve.files.jsonl import encode

ADDED = ("text", "finish_reason", "prompt_tokens", "completion_tokens", "output_ids", "token_logprobs", "error")

Fields = dict[str, Any]


class Row(NamedTuple):
    number: int  # from 0, in the whole input
    record: Record
    size: int = 0  # bytes

    def encode(self) -> bytes:
        return encode([self.number, *self.record])


class Answer(NamedTuple):
    number: int
    fields: Fields  # a row of the output


def decode_rows(lines: Iterable[bytes]) -> Iterator[Row]:
    for line in lines:
        number, *record = json.loads(line)
        yield Row(number, Record(*record), len(line))


def given(record: Record) -> Fields:
    """The fields that have a value, by their names in lower case. A table has an empty cell or null for the others."""
    return {name.strip().lower(): value for name, value in record.fields.items() if not _is_blank(value)}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def prompt_or_ids(record: Record) -> Prompt | list[int]:
    ids = given(record).get("input_ids")
    if not isinstance(ids, list):  # In a CSV it is a text, beside the prompt.
        return prompt_of(record)
    if not ids or any(type(token) is not int for token in ids):
        raise HotlapError(f'the "input_ids" of {record.where} are not a list of token ids: correct or remove it')
    return ids


def has_ids(record: Record) -> bool:
    return isinstance(given(record).get("input_ids"), list)


def kept(record: Record) -> Fields:
    """A field whose name an answer needs becomes "input_" and that name."""
    fields = {}
    for name, value in record.fields.items():
        new_name = name
        while new_name in ADDED or (new_name != name and new_name in record.fields):
            new_name = f"input_{new_name}"
        fields[new_name] = value
    return fields


def is_answer_to(fields: Fields, record: Record) -> bool:
    """They are compared as JSON, where NaN equals itself and 1 is not true."""
    echoed = {name: value for name, value in fields.items() if name not in ADDED}
    return json.dumps(echoed, sort_keys=True) == json.dumps(kept(record), sort_keys=True)

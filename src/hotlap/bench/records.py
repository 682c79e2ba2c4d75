"""Splits a file of prompts into records: lines of text, JSON Lines, a JSON array or CSV.

What could be two of those is refused. The file is read more than once, and is never in memory whole.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from hotlap.bench.json_array import BrokenArray, NoArray, array_items
from hotlap.bench.reading import Header, UnpairedQuotes, delimiter_of, lines_of
from hotlap.errors import HotlapError

KEYS = ("prompt", "text")
TABLES = (".csv", ".tsv")
_JSON_LINE = re.compile(r"""[\[\]{}],?$|[\[\s]*\{\s*["']|\[\s*["'].*["']\s*[,\]]$""")
_NAME = r'"?[A-Za-z_][\w .-]*"?'
_NAMES = re.compile(rf"(?:{_NAME})?([,;\t]){_NAME}(?:\1(?:{_NAME})?)*")
_YAML_HEAD = re.compile(r"#.*|---|%YAML.*|[\w-]+:")


class Record(NamedTuple):
    where: str  # like "line 3"
    fields: dict[str, Any]
    problem: str | None = None  # why it has no fields but "input", which is what stood there


def read_records(file: TextIO, suffix: str) -> Iterator[Record]:
    """`file` keeps its line endings. A fault that leaves the other records in no doubt is a record's `problem`.

    With no `suffix`, as from a pipe, a table is known by its header.
    """
    if suffix in (".yaml", ".yml"):
        raise HotlapError("YAML is not read: write the prompts as JSON Lines, as CSV, or one on each line of a .txt")
    if suffix in TABLES:
        return _from_table(file)
    is_json = suffix in (".json", ".jsonl", ".ndjson")
    kinds = _kinds_in_array(file, is_json)
    if kinds is not None and (is_json or kinds <= {dict}):
        return (_record(f"item {number}", item) for number, item in enumerate(array_items(file), 1))
    if not suffix and _is_table(file):
        return _from_table(file)

    objects = (number for number, line in _lines(file) if line.startswith("{") and isinstance(json_or_none(line), dict))
    first_object = next(objects, None)
    if is_json or first_object:
        return _from_json_lines(file, is_json, first_object)
    _check_plain(file, is_array=kinds is not None)
    return (_record(f"line {number}", line) for number, line in _lines(file, str.rstrip))


def _record(where: str, value: Any) -> Record:
    if isinstance(value, dict):
        return Record(where, value)
    return Record(where, {"messages" if isinstance(value, list) else "prompt": value})


def _from_table(file: TextIO) -> Iterator[Record]:
    header = Header.read(file, KEYS)
    prompt, *others = (column for column, name in enumerate(header.names) if name in KEYS)
    if others:
        raise HotlapError(f'it has {1 + len(others)} columns named "prompt" or "text": rename all but one')
    nameless = next((column for column in range(prompt, len(header.cells)) if not header.cells[column].strip()), None)
    names = _distinct(header.cells)
    for line, cells in header.rows(file):
        if problem := header.misfit(line, cells) or _split_prompt(header, prompt, nameless, line, cells):
            yield Record(f"line {line}", {"input": cells}, problem)
            continue
        named = enumerate(zip(names, cells, strict=False))
        fields = {name: cell for column, (name, cell) in named if column < len(header.names) or cell.strip()}
        yield Record(f"line {line}", {name: re.sub(r"\r\n?", "\n", cell) for name, cell in fields.items()})


def _split_prompt(header: Header, prompt: int, nameless: int | None, line: int, cells: list[str]) -> str | None:
    """A delimiter in an unquoted prompt moves the later cells on, which a nameless column or an empty cell can hide."""
    cure = f"put quotes around a cell that holds {header.delimiter!r}"
    if nameless is not None and nameless < len(cells) and cells[nameless].strip():
        return f"line {line} has text in column {nameless + 1}, which has no name: name it, or {cure}"
    if len(cells) > len(header.cells) and cells[prompt + 1].startswith(" ") and cells[prompt + 1].strip():
        return f"line {line} has {len(cells)} cells, and the header {len(header.cells)}: {cure}"
    return None


def _distinct(cells: list[str]) -> list[str]:
    """A column whose name is missing or taken gets its number too."""
    names: dict[str, None] = {}
    for number, cell in enumerate(cells, 1):
        name = cell.strip()
        while not name or name in names:
            name = f"{name or 'column'} {number}"
        names[name] = None
    return list(names)


def _kinds_in_array(file: TextIO, is_json: bool) -> set[type] | None:
    """The types of the items, if the whole file is one array."""
    try:
        return {type(item) for item in array_items(file)}
    except NoArray:
        return None
    except BrokenArray:
        if is_json:
            raise
        return None


def _from_json_lines(file: TextIO, is_json: bool, first_object: int | None) -> Iterator[Record]:
    other = f", though line {first_object} is" if first_object else ""
    for count, (number, line) in enumerate(_lines(file)):
        value = json_or_none(line) if is_json or line.startswith("{") else None
        if value is not None:
            yield _record(f"line {number}", value)
            continue
        problem = f"line {number} is not a JSON object{other}: write one whole object on each line"
        if count == 0 and line.endswith(("{", "[")):  # Its objects span lines, of which some would pass for records.
            raise HotlapError(problem)
        yield Record(f"line {number}", {"input": line}, problem)


def _raw_lines(file: TextIO) -> Iterator[str]:
    return (line.rstrip("\r\n").strip("\ufeff\x1a") for line in lines_of(file))


def _lines(file: TextIO, strip: Callable[[str], str] = str.strip) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, raw in enumerate(_raw_lines(file), 1) if (line := strip(raw)))


def _check_plain(file: TextIO, is_array: bool) -> None:
    """Refuse text whose lines are parts of a structure, and not prompts."""
    for number, line in _lines(file):
        if is_array or _JSON_LINE.match(line):
            raise HotlapError(
                f"line {number} looks like JSON, but not like one object on each line: "
                'write each prompt as {"prompt": "..."} on one line'
            )
    if _is_yaml_list(file):
        raise HotlapError('it looks like a YAML list: write one prompt on each line with no "- ", or use JSON Lines')
    if len(list(itertools.islice(_lines(file), 2))) > 1 and _likely_header(file):
        raise HotlapError("its first line looks like the header of a table: name the file .csv, or remove that line")


def _is_table(file: TextIO) -> bool:
    """Refuse what could be a table as well as lines of text."""
    first = next((line for _, line in _lines(file, str.rstrip)), "")
    if first.lstrip().startswith(("{", "[")):
        return False
    otherwise = 'If it is a prompt, write each line as {"prompt": "..."}'
    if header := _likely_header(file):
        if header.spaced and any(" " in name for name in header.names):
            raise HotlapError(f"its first line could be a header: remove the spaces between its cells. {otherwise}")
        return True
    if (names := _NAMES.fullmatch(first)) and _fits_next_row(Header(first.split(names[1]), names[1]), file):
        raise HotlapError(f'its first line could be a header: name one of its columns "prompt". {otherwise}')
    return False


def _likely_header(file: TextIO) -> Header | None:
    """The first row, if it has a column of prompts and is not a sentence like "Read this audio, text, or video"."""
    if delimiter_of(file, KEYS) is None:
        return None
    header = Header.read(file, KEYS)
    is_sentence = header.spaced and any(len(name.split()) > 2 for name in header.names)
    return None if is_sentence and not _fits_next_row(header, file) else header


def _fits_next_row(header: Header, file: TextIO) -> bool:
    try:
        return header.misfit(*next(header.rows(file))) is None
    except (UnpairedQuotes, StopIteration):
        return False


def _is_yaml_list(file: TextIO) -> bool:
    body = (line for line in _raw_lines(file) if line.strip() and not _YAML_HEAD.fullmatch(line.strip()))
    if not re.match(r"\s*-(\s|$)", next(body, "")):
        return False
    return all(re.match(r"\s|-(\s|$)|\.\.\.$", line) for line in body)


def json_or_none(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None

"""Results in a .csv, .json or .html file. Each can be read back, so that a sweep can be resumed from it."""

import json
import re
import sys
import typing
from pathlib import Path
from typing import Any

from hotlap.bench.page import page
from hotlap.bench.reading import decode, read_bytes
from hotlap.bench.results import Results, Row
from hotlap.bench.results_csv import from_csv, to_csv
from hotlap.errors import HotlapError
from hotlap.files import check_writable, is_stream, keep_copy, write_atomically
from hotlap.gpus.text import plain

VERSION = 2
_SINCE_VERSION_2 = ("workload", "requests")
_OPTIONAL = dict.fromkeys(["quantize", "logit_change", "same_top_token", *_SINCE_VERSION_2])
_TYPES = {name: typing.get_args(hint) or (hint,) for name, hint in typing.get_type_hints(Row).items()}


class Output:
    """A file that results are written to again and again. What it held before is kept under another name."""

    def __init__(self, path: Path, resume: bool = False) -> None:
        if path.suffix.lower() not in (".csv", ".json", ".html"):
            raise HotlapError(f'--output "{path}": the name must end in .csv, .json or .html')
        check_writable(path)
        if is_stream(path):
            raise HotlapError(
                f'--output "{path}" is a pipe, a device or this command\'s own output, but it is rewritten after each '
                "row: give a file of its own"
            )
        self.path = path
        self.ours = False
        self.results = read(path) if resume and path.exists() else Results()

    def add(self, results: Results) -> None:
        self.results.add(results)
        if not self.ours and self.path.exists():
            print(f"kept the earlier {self.path} as {keep_copy(self.path)}", file=sys.stderr)
        self.ours = True
        write(self.results, self.path)


def write(results: Results, path: Path) -> None:
    # A reader of version 1 would take a workload for a pair of lengths. Other files stay readable for it.
    version = VERSION if any(row.workload for row in results.rows) else 1
    names = [name for name in _TYPES if version > 1 or name not in _SINCE_VERSION_2]
    rows = [{name: getattr(row, name) for name in names} | {"speedup": results.speedup(row)} for row in results.rows]
    data = {"version": version, "environment": results.environment, "rows": rows, "reports": results.reports}
    if path.suffix.lower() == ".json":
        text = json.dumps(data, indent=2) + "\n"
    elif path.suffix.lower() == ".html":
        text = page(results, json.dumps(data).replace("<", "\\u003c"))
    else:
        text = to_csv([*names, "speedup", "version"], ([*row.values(), version] for row in rows))
    write_atomically(path, text.encode(errors="backslashreplace"))


def read(path: Path) -> Results:
    try:
        text = decode(read_bytes(path))
        if path.suffix.lower() == ".csv":
            return _read_csv(text)
        return _read_json(_data_of_page(text) if path.suffix.lower() == ".html" else text)
    except HotlapError as error:
        raise HotlapError(f"{path}: {error}, or leave out --resume") from None


def _read_csv(text: str) -> Results:
    rows = from_csv(text, _TYPES | {"version": (int,)})
    for where, fields in rows.items():
        _check_version(fields.get("version"), where)
    return Results(rows=[_row(fields, where) for where, fields in rows.items()])


def _data_of_page(text: str) -> str:
    if not (found := re.search(r'<script type="application/json" id="results">([^<]*)', text)):
        raise HotlapError("this page holds no results: give one that hotlap wrote")
    return found[1]


def _read_json(text: str) -> Results:
    foreign = HotlapError("it does not hold results: give a file that hotlap wrote")
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        raise HotlapError(f"line {error.lineno} of its JSON is not valid ({error.msg}): correct it") from None
    except (ValueError, RecursionError):
        raise foreign from None
    if not isinstance(data, dict):
        raise foreign
    _check_version(data.get("version"), "it")
    if not _has(data, environment=dict, rows=list, reports=list) or not all(map(_has, data["rows"])):
        raise foreign
    if not all(_has(entry, model=str, batch_size=int, report=dict) for entry in data["reports"]):
        raise foreign
    rows = [_row(fields, f"row {number}") for number, fields in enumerate(data["rows"], 1)]
    return Results(data["environment"], rows, data["reports"])


def _has(record: Any, **types: type) -> bool:
    return isinstance(record, dict) and all(isinstance(record.get(name), kind) for name, kind in types.items())


def _check_version(version: Any, where: str) -> None:
    if not isinstance(version, int) or version < 1:
        raise HotlapError(f'{where} has no "version": keep only what hotlap wrote')
    if version > VERSION:
        raise HotlapError(f"it has format version {version}: upgrade hotlap to read it")


def _row(fields: dict[str, Any], where: str) -> Row:
    fields = _OPTIONAL | fields
    for name, kinds in _TYPES.items():
        value = fields.get(name)
        if name not in fields or (value is None and type(None) not in kinds):
            raise HotlapError(f'{where} has no "{name}": put it back')
        if not isinstance(value, (*kinds, int) if float in kinds else kinds):
            raise HotlapError(f'{where} has {plain(repr(value), 40)} as its "{name}": correct it')
    row = Row(**{name: fields[name] for name in _TYPES})
    if row.workload and row.requests is None:
        raise HotlapError(f'{where} has no "requests": put it back')
    return row

"""Results in a .csv, .json or .html file. Each can be read back, so that a sweep can be resumed from it."""

import csv
import io
import json
import re
import sys
import typing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hotlap.bench.page import page
from hotlap.bench.results import Results, Row
from hotlap.errors import HotlapError
from hotlap.files import check_writable, move_aside, write_atomically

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
        self.path, self.ours = path, False
        self.results = read(path) if resume and path.exists() else Results()

    def add(self, results: Results) -> None:
        self.results.add(results)
        if not self.ours and self.path.exists():
            print(f"kept the earlier {self.path} as {move_aside(self.path)}", file=sys.stderr)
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
        writer = csv.writer(sheet := io.StringIO())
        writer.writerow([*names, "speedup", "version"])
        writer.writerows([*map(_as_text, row.values()), version] for row in rows)
        text = sheet.getvalue()
    write_atomically(path, text.encode(errors="backslashreplace"))


def read(path: Path) -> Results:
    try:
        data = _parse(path.read_bytes().decode("utf-8-sig"), path.suffix.lower())
        if data["version"] not in (1, VERSION):
            raise HotlapError(f"{path} has format version {data['version']}: upgrade hotlap to read it")
        rows = [Row(**{name: (_OPTIONAL | row)[name] for name in _TYPES}) for row in data["rows"]]
        if not all(isinstance(value, (*_TYPES[name], int)) for row in rows for name, value in asdict(row).items()):
            raise ValueError
        return Results(dict(data["environment"]), rows, list(data["reports"]))
    except (OSError, ValueError, LookupError, TypeError, csv.Error, RecursionError):
        raise HotlapError(f"{path} does not hold results as hotlap wrote them: leave out --resume") from None


def _parse(text: str, suffix: str) -> Any:
    if suffix == ".json":
        return json.loads(text)
    if suffix == ".html":
        return json.loads(re.findall(r'<script type="application/json" id="results">([^<]*)', text)[0])
    lines = list(csv.DictReader(io.StringIO(text, newline="")))
    rows = [{name: _from_text(line[name], _TYPES[name]) for name in _TYPES if name in line} for line in lines]
    return {"version": int(lines[0]["version"]), "environment": {}, "rows": rows, "reports": []}


def _as_text(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in tuple("'\t\r"))
    return f"'{value}" if risky else value


def _from_text(text: str, kinds: tuple[type, ...]) -> object:
    if not text:
        return None
    if bool in kinds:
        return {"true": True, "false": False}[text.lower()]
    return text.removeprefix("'") if str in kinds else kinds[0](text)

"""Rows of results as CSV, and back from it after a spreadsheet has saved it."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hotlap.bench.reading import Sheet
from hotlap.errors import HotlapError
from hotlap.gpus.text import plain

_WHOLE = re.compile(r"-?[0-9]{1,30}(\.0)?")
_ROUNDED_WHOLE = re.compile(r"[0-9](\.[0-9]+)?[eE]\+[0-9]{1,2}")  # how a spreadsheet shows a large one
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]+([eE][+-]?[0-9]+)?")


def to_csv(names: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(names)
    writer.writerows(map(_as_text, row) for row in rows)
    return text.getvalue()


def from_csv(text: str, types: Mapping[str, tuple[type, ...]]) -> dict[str, dict[str, Any]]:
    """The values in the columns that `types` names, by the row's place in the file."""
    sheet = Sheet.parse(text, ["model"])
    columns = {name: index for index, name in enumerate(sheet.names) if name in types}
    if twice := [name for name in columns if sheet.names.count(name) > 1]:
        raise HotlapError(f'it has more than one column "{twice[0]}": keep one')
    numbers = [index for name, index in columns.items() if str not in types[name]]
    decimal_comma = sheet.delimiter == ";" and any(
        _DECIMAL_COMMA.fullmatch(cells[index].strip()) for cells in sheet.rows.values() for index in numbers
    )
    rows: dict[str, dict[str, Any]] = {}
    for line, cells in sheet.rows.items():
        row = rows[f"line {line}"] = {}
        for name, index in columns.items():
            try:
                row[name] = _from_text(cells[index], types[name], decimal_comma)
            except (ValueError, KeyError):
                expected = "true or false" if bool in types[name] else "a plain number, with no grouping or unit"
                raise HotlapError(
                    f'line {line} has "{plain(cells[index], 40)}" as its {name}: write {expected}'
                ) from None
    return rows


def _as_text(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in tuple("' \t\r"))
    return f"'{value}" if risky else value


def _from_text(text: str, kinds: tuple[type, ...], decimal_comma: bool) -> object:
    if str in kinds:
        return text.removeprefix("'") if text else None
    if not (text := text.strip()):
        return None
    if bool in kinds:
        return {"true": True, "false": False}[text.lower()]
    if decimal_comma:
        if "." in text:
            raise ValueError("a point among decimal commas may group thousands")
        text = text.replace(",", ".")
    if float in kinds:
        return float(text)
    if not (_WHOLE.fullmatch(text) or _ROUNDED_WHOLE.fullmatch(text)):
        raise ValueError("not a whole number")
    return round(float(text))

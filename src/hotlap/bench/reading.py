"""Reads a user's file as text, and text as a table. An error gives the cause, and its caller names the file."""

import csv
import io
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from hotlap.bench.limits import MOST_FILE_BYTES, MOST_LINES
from hotlap.errors import HotlapError

DELIMITERS = ",;\t"
_NO_DELIMITER = "\x1f"


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_FILE_BYTES + 1)
    except OSError as error:
        raise HotlapError(f"{error.strerror}, so check the path") from None
    if len(data) > MOST_FILE_BYTES:
        raise HotlapError(f"it is over the limit of {MOST_FILE_BYTES // 10**6} MB: give a part of it")
    return data


def decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise HotlapError("it is not Unicode text: save it as UTF-8") from None
    if "\0" in text:
        raise HotlapError("it is not text: save it as UTF-8")
    if max(text.count("\n"), text.count("\r")) > MOST_LINES:
        raise HotlapError(f"it is over the limit of {MOST_LINES:,} lines: give a part of it")
    return text.rstrip("\x1a")


@dataclass(frozen=True)
class Sheet:
    """A table with a header, as a program or a spreadsheet saves it."""

    names: list[str]  # in lower case
    rows: dict[int, list[str]]  # by the line on which each starts; empty ones are left out
    delimiter: str

    @classmethod
    def parse(cls, text: str, wanted: Collection[str]) -> "Sheet":
        """The header is the first row, and has one of the `wanted` names."""
        csv.field_size_limit(max(csv.field_size_limit(), MOST_FILE_BYTES))
        if (delimiter := delimiter_of(text, wanted)) is None:
            names = " or ".join(f'"{name}"' for name in wanted)
            raise HotlapError(f"its first row has no column named {names}: start it with a header that has one")
        records = _records(text, delimiter)
        _, header = next(records)
        rows = dict(records)
        width = len(header)
        while not header[width - 1].strip():
            width -= 1
        for line, cells in rows.items():
            overflows = len(cells) != len(header) and any(cell.strip() for cell in cells[width:])
            if len(cells) < width or overflows:
                raise HotlapError(
                    f"line {line} has {len(cells)} cells, and the header {width}: "
                    f"put quotes around a cell that holds {delimiter!r} or a line break"
                )
        return cls([name.strip().lower() for name in header[:width]], rows, delimiter)


def delimiter_of(text: str, wanted: Collection[str]) -> str | None:
    """That with which the first row has one of the `wanted` names."""
    for delimiter in _NO_DELIMITER + DELIMITERS:  # In a single column, a comma is part of the text.
        try:
            _, header = next(_records(text, delimiter))
        except (HotlapError, StopIteration):
            continue
        if any(name.strip().lower() in wanted for name in header):
            return delimiter
    return None


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            excel_hint = line == 1 and delimiter.join(cells) in [f"sep={one}" for one in DELIMITERS]
            if any(cell.strip() for cell in cells) and not excel_hint:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise HotlapError(
            f'the quotes from line {line} on do not pair up: close each cell\'s, and write "" for a quote within it'
        ) from None

"""Reads a user's file as text, and text as a table. An error gives the cause, and its caller names the file."""

import contextlib
import csv
import functools
import io
import itertools
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from hotlap.bench.limits import MOST_FILE_BYTES, MOST_LINES
from hotlap.errors import HotlapError

DELIMITERS = ",;\t"
_NO_DELIMITER = "\x1f"
_NOT_TEXT = "line {} has a NUL, so it is not text: correct it, or save the file as UTF-8"


class UnpairedQuotes(HotlapError):
    pass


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
    except UnicodeDecodeError as error:
        raise _not_unicode(error, io.BytesIO(data), len(data)) from None
    if (nul := text.find("\0")) >= 0:
        raise HotlapError(_NOT_TEXT.format(1 + max(text.count(ending, 0, nul) for ending in "\r\n")))
    if max(text.count("\n"), text.count("\r")) > MOST_LINES:
        raise HotlapError(f"it is over the limit of {MOST_LINES:,} lines: give a part of it")
    return text.rstrip("\x1a")


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """As `decode`, for a file of any size. Read it with `lines_of`."""
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            with io.TextIOWrapper(file, encoding, newline="") as text:
                try:
                    yield text
                except UnicodeDecodeError as error:
                    raise _not_unicode(error, file, file.tell()) from None
    except OSError as error:
        raise HotlapError(f"{error.strerror}, so check the path") from None


def _not_unicode(error: UnicodeDecodeError, file: BinaryIO, end: int) -> HotlapError:
    """`error` holds only the last bytes that were read, which reach up to `end` in `file`."""
    fault = end - len(error.object) + error.start
    counts = {ending.encode(error.encoding): 0 for ending in "\r\n"}
    file.seek(0)
    while chunk := file.read(min(fault - file.tell(), 2**20)):
        for ending in counts:
            counts[ending] += chunk.count(ending)
    return HotlapError(
        f"line {1 + max(counts.values())} is not {error.encoding.upper()}, or is cut inside a character: "
        "correct it, or save the file as UTF-8"
    )


def lines_of(file: TextIO) -> Iterator[str]:
    """From the file's start, with their endings."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MOST_FILE_BYTES + 1), ""), 1):
        if "\0" in line:
            raise HotlapError(_NOT_TEXT.format(number))
        if len(line) > MOST_FILE_BYTES:
            raise HotlapError(f"line {number} is over the limit of {MOST_FILE_BYTES // 10**6} MB: shorten it")
        yield line.rstrip("\x1a")


@dataclass(frozen=True)
class Header:
    """The first row of a table, as a program or a spreadsheet saves it."""

    cells: list[str]
    delimiter: str
    spaced: bool = False  # as in "id, prompt": spaces before a cell are then no part of it

    @classmethod
    def read(cls, file: TextIO, wanted: Collection[str]) -> "Header":
        """It has one of the `wanted` names."""
        csv.field_size_limit(max(csv.field_size_limit(), MOST_FILE_BYTES))
        if (delimiter := delimiter_of(file, wanted)) is None:
            names = " or ".join(f'"{name}"' for name in wanted)
            raise HotlapError(f"its first row has no column named {names}: start it with a header that has one")
        cells = _first_row(file, delimiter, spaced=True)
        return cls(cells, delimiter, spaced=cells != _first_row(file, delimiter, spaced=False))

    @functools.cached_property
    def names(self) -> list[str]:
        """In lower case, without the empty ones at the end."""
        names = [cell.strip().lower() for cell in self.cells]
        while not names[-1]:
            names.pop()
        return names

    def rows(self, file: TextIO) -> Iterator[tuple[int, list[str]]]:
        """Each with the line on which it starts. Empty ones are left out."""
        return itertools.islice(_records(file, self.delimiter, self.spaced), 1, None)

    def misfit(self, line: int, cells: list[str]) -> str | None:
        width = len(self.names)
        overflows = len(cells) != len(self.cells) and any(cell.strip() for cell in cells[width:])
        if len(cells) >= width and not overflows:
            return None
        return (
            f"line {line} has {len(cells)} cells, and the header {width}: "
            f"put quotes around a cell that holds {self.delimiter!r} or a line break, with no space before them"
        )


@dataclass(frozen=True)
class Sheet:
    """A whole table."""

    names: list[str]  # in lower case
    rows: dict[int, list[str]]  # by the line on which each starts
    delimiter: str

    @classmethod
    def parse(cls, text: str, wanted: Collection[str]) -> "Sheet":
        file = io.StringIO(text, newline="")
        header = Header.read(file, wanted)
        rows = dict(header.rows(file))
        for line, cells in rows.items():
            if misfit := header.misfit(line, cells):
                raise HotlapError(misfit)
        return cls(header.names, rows, header.delimiter)


def delimiter_of(file: TextIO, wanted: Collection[str]) -> str | None:
    """That with which the first row has one of the `wanted` names."""
    for delimiter in _NO_DELIMITER + DELIMITERS:  # In a single column, a comma is part of the text.
        if any(name.strip().lower() in wanted for name in _first_row(file, delimiter, spaced=True)):
            return delimiter
    return None


def _first_row(file: TextIO, delimiter: str, spaced: bool) -> list[str]:
    try:
        return next(_records(file, delimiter, spaced))[1]
    except (UnpairedQuotes, StopIteration):
        return []


def _records(file: TextIO, delimiter: str, spaced: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines_of(file), delimiter=delimiter, strict=True, skipinitialspace=spaced)
    line = 1
    try:
        for cells in reader:
            excel_hint = line == 1 and delimiter.join(cells) in [f"sep={one}" for one in DELIMITERS]
            if any(cell.strip() for cell in cells) and not excel_hint:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise UnpairedQuotes(
            f'the quotes from line {line} on do not pair up: close each cell\'s, and write "" for a quote within it'
        ) from None

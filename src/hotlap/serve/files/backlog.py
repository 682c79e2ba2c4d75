"""Reads the whole input before any work starts, and sets aside the rows that have no answer yet.

So a fault in the file is found before the wait for a GPU, and a later change to the file cannot mix two inputs.
"""

import contextlib
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hotlap.bench.prompts import NO_PROMPT
from hotlap.bench.reading import open_text
from hotlap.bench.records import Record, read_records
from hotlap.errors import HotlapError
from hotlap.serve.files.jsonl import encode
from hotlap.serve.files.output import AFRESH, KEPT, Output
from hotlap.serve.files.parts import Parts
from hotlap.serve.files.rows import Answer, Row, has_ids, is_answer_to, prompt_or_ids

STANDARD_INPUT = Path("-")
MOST_NAMES = 10_000


@dataclass
class Backlog:
    path: Path  # of the rows to do
    to_do: int = 0
    # The rest is of all rows.
    total: int = 0
    has_text: bool = False
    has_ids: bool = False
    first_problem: str = ""
    names: set[str] = field(default_factory=set)

    def note(self, record: Record) -> None:
        self.total += 1
        if len(self.names) < MOST_NAMES:
            self.names.update(record.fields)
        kind_is_known = self.has_ids if has_ids(record) else self.has_text
        if kind_is_known:
            return
        try:
            prompt_or_ids(record)
        except HotlapError as error:
            self.first_problem = self.first_problem or str(error)
        else:
            self.has_ids |= has_ids(record)
            self.has_text |= not has_ids(record)


@contextlib.contextmanager
def read_backlog(source: Path, output: Output) -> Iterator[Backlog]:
    backlog = Backlog(output.run / "rows.jsonl")
    try:
        _sort_rows(source, output, backlog)
        if not backlog.has_text and not backlog.has_ids:
            raise HotlapError(f'"{source}": {backlog.first_problem or NO_PROMPT}')
        yield backlog
    finally:
        backlog.path.unlink(missing_ok=True)


def _sort_rows(source: Path, output: Output, backlog: Backlog) -> None:
    """An answer repeats its row's fields, which shows whether the row is still the one that was answered."""
    written = output.earlier_rows()
    unwritten = Parts(output.earlier_parts)
    with backlog.path.open("wb") as rows, (output.run / KEPT).open("wb") as kept:
        for number, record in enumerate(_records(source, output.run)):
            backlog.note(record)
            if fields := next(written, None):
                if not is_answer_to(fields, record):
                    raise HotlapError(
                        f'line {number + 1} of {output.path} does not answer {record.where} of "{source}": '
                        f"give the input that it was begun with, or delete the lines from that one on; {AFRESH}"
                    )
            elif (fields := unwritten.take(number)) and is_answer_to(fields, record):
                kept.write(encode(Answer(number, fields)))
            else:
                rows.write(Row(number, record).encode())
                backlog.to_do += 1
    if next(written, None):
        raise HotlapError(f'{output.path} has more rows than "{source}": give the input that it was begun with')


def _records(source: Path, folder: Path) -> Iterator[Record]:
    with _rereadable(source, folder / "input") as path:
        try:
            with open_text(path) as file:
                yield from read_records(file, source.suffix.lower())
        except HotlapError as error:
            raise HotlapError(f'"{source}": {error}') from None


@contextlib.contextmanager
def _rereadable(source: Path, copy: Path) -> Iterator[Path]:
    if source != STANDARD_INPUT and not source.is_fifo():
        if source.is_char_device():
            raise HotlapError(f'"{source}" is a device: give a file, a pipe, or - for standard input')
        yield source
        return
    with contextlib.ExitStack() as stack:
        stack.callback(copy.unlink, missing_ok=True)
        pipe = sys.stdin.buffer if source == STANDARD_INPUT else stack.enter_context(source.open("rb"))
        with copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        yield copy

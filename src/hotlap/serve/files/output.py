"""The output file, and the hidden folder beside it from which a run is resumed.

The output only ever grows by rows, in order, so its whole lines say how far a run has come. The folder has the
settings, a lock, and a folder for each run that was cut short with answers that had not reached the output.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from hotlap.errors import HotlapError
from hotlap.files import write_atomically
from hotlap.serve.files.jsonl import encode, whole_lines
from hotlap.serve.files.parts import Parts
from hotlap.serve.files.rows import Fields
from hotlap.serve.files.settings import Settings

VERSION = 1  # of all that is in the folder
KEPT = "kept.jsonl"  # in a run's folder: what it took over from earlier runs
ANSWERS = "answers.jsonl"  # in a job's folder
TASK = "task.json"  # in a job's folder; the job ends when it is gone
AFRESH = "to start afresh, delete it or choose another --output"


@contextlib.contextmanager
def open_output(path: Path, settings: Settings, resume: bool) -> Iterator["Output"]:
    """Nothing that is there changes until `Output.begin`."""
    real = path.resolve()
    home = real.with_name(f".{real.name}.hotlap")
    home.mkdir(mode=0o700, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(FileLock(home / "lock", timeout=0))
        except Timeout:
            raise HotlapError(f"another run is writing {path}: wait for it, or choose another --output") from None
        output = Output(path, home, settings, stack)
        stack.callback(output.tidy)
        output.check(resume)
        yield output


class Output:
    file: BinaryIO

    def __init__(self, path: Path, home: Path, settings: Settings, stack: contextlib.ExitStack) -> None:
        self.path = path
        self.home = home
        self.settings = settings
        self.stack = stack
        self.earlier_runs = list(home.glob("run-*"))
        self.run = Path(tempfile.mkdtemp(prefix="run-", dir=home))
        # Whoever deletes the output wants none of its answers.
        self.earlier_parts = [part for run in self.earlier_runs for part in _parts_in(run) if path.exists()]
        self.is_started = bool(self.earlier_parts) or (path.exists() and path.stat().st_size > 0)
        self.count = 0
        self.size = 0  # of the whole lines that it had
        self.failed = 0
        self.first_error = ""

    def check(self, resume: bool) -> None:
        if not self.is_started:
            return
        if not resume:
            raise HotlapError(f"{self.path} exists: add --resume to go on with it; {AFRESH}")
        if differences := self.settings.differences(self._earlier_settings()):
            raise HotlapError(f"{self.path} was begun otherwise: {'; '.join(differences)}. Give the same; {AFRESH}")

    def earlier_rows(self) -> Iterator[Fields]:
        """Read them all before `begin`."""
        if not self.is_started:
            return
        with self.path.open("rb") as file:
            for line in whole_lines(file):
                fields = _object(line)
                if "finish_reason" not in fields and "error" not in fields:
                    raise HotlapError(
                        f"line {self.count + 1} of {self.path} is not an answer: delete it and the lines after it"
                    )
                self.size += len(line)
                self._count(fields)
                yield fields

    def begin(self) -> None:
        """Take over from the earlier runs, whose jobs then end."""
        for run in self.earlier_runs:
            _remove(run)
        record = {"version": VERSION, "settings": self.settings.deciding()}
        write_atomically(self.home / "settings.json", json.dumps(record, indent=2).encode())
        self.file = self.stack.enter_context(self.path.open("ab"))
        if self.path.stat().st_size > self.size:
            self.file.truncate(self.size)

    def append(self, fields: Fields) -> None:
        self.file.write(encode(fields))
        self._count(fields)

    def append_from(self, parts: Parts) -> None:
        """As many as follow without a gap."""
        while fields := parts.take(self.count):
            self.append(fields)

    def finish(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
        if not (self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self.file.fileno()))):
            raise HotlapError(f"{self.path} was moved, replaced or deleted while it was written: run it again")
        _remove(self.run)

    def tidy(self) -> None:
        if not (self.home / "settings.json").exists():
            shutil.rmtree(self.home, ignore_errors=True)
        elif not _parts_in(self.run):
            _remove(self.run)

    def _count(self, fields: Fields) -> None:
        self.count += 1
        if "error" in fields:
            self.failed += 1
            self.first_error = self.first_error or f"row {self.count}: {fields['error']}"

    def _earlier_settings(self) -> dict[str, Any]:
        file = self.home / "settings.json"
        record = _object(file.read_bytes()) if file.exists() else {}
        if record.get("version", VERSION) != VERSION:
            raise HotlapError(f"{self.path} was begun by another version of hotlap: resume it with that; {AFRESH}")
        if not isinstance(settings := record.get("settings"), dict):
            raise HotlapError(f"{self.path} cannot be resumed without {file}, which says how it was begun; {AFRESH}")
        return settings


def _parts_in(run: Path) -> list[Path]:
    paths = [run / KEPT, *(task.with_name(ANSWERS) for task in run.glob(f"*/{TASK}"))]
    return [path for path in paths if path.exists() and path.stat().st_size]


def _remove(run: Path) -> None:
    """A job that is still writing may keep its folder from going, but without its task that counts for nothing."""
    for task in list(run.glob(f"*/{TASK}")):
        task.unlink()
    shutil.rmtree(run, ignore_errors=True)


def _object(data: bytes) -> Fields:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}

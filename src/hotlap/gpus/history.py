"""This user's detached and listed jobs on this machine: a file for each, written by the process that watches it."""

import json
import os
import platform
import re
import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import get_type_hints

from hotlap.errors import HotlapError
from hotlap.gpus.family import Family, identity, vitals
from hotlap.gpus.text import plain

VERSION = 1

_ID = re.compile(r"[0-9]{1,10}(?:\.[0-9]{1,10})?")
_KEPT_SECONDS = 30 * 86400


class State(StrEnum):
    PENDING = "pending"  # in a list, and not yet in the queue
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TIMED_OUT = "timed out"
    LOST = "lost"  # its watcher was killed, so how it ended is not known


@dataclass
class JobRecord:
    id: str  # the pid that `grab --detach` prints; for a listed job, its list's id, a dot, and its line
    command: str
    log: str
    state: State = State.PENDING
    status: int | None = None  # as a shell has it: 128 and the number for a signal
    submitted: float = field(default_factory=time.time)
    started: float | None = None
    ended: float | None = None
    watcher: int = field(default_factory=os.getpid)
    watcher_born: int = field(default_factory=lambda: identity(os.getpid())[1])
    pid: int | None = None  # None for a list, and for a job that has no process here
    born: int = 0
    entry: str | None = None  # in the queue

    @property
    def has_ended(self) -> bool:
        return self.state not in (State.PENDING, State.WAITING, State.RUNNING)

    @property
    def family(self) -> Family | None:
        return None if self.pid is None else Family(self.pid, self.born, self.entry)

    @property
    def outcome(self) -> str:
        return f"failed with status {self.status}" if self.state is State.FAILED and self.status else self.state

    def start(self) -> None:
        self.state = State.RUNNING
        self.started = time.time()

    def end(self, state: State, status: int | None) -> None:
        self.state = state
        self.status = status
        self.ended = time.time()


_TYPES = get_type_hints(JobRecord)


def dump(record: JobRecord) -> str:
    return json.dumps({"version": VERSION, **asdict(record)})


def parse(content: bytes) -> JobRecord | None:
    """None for junk and for other versions."""
    try:
        data = json.loads(content)
        values = {name: data[name] for name in _TYPES}
        values["state"] = State(data["state"])
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    if data.get("version") != VERSION or not all(isinstance(values[name], kind) for name, kind in _TYPES.items()):
        return None
    moments = (values[name] or 0 for name in ("submitted", "started", "ended"))
    sound = _ID.fullmatch(values["id"]) and all(0 <= moment < 2**35 for moment in moments)
    return JobRecord(**values) if sound else None


def home() -> Path:
    """By machine, since a home folder may be shared and a pid is not."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))  # noqa: PTH111 (never raises)
    return state.absolute() / "hotlap" / "jobs" / platform.node()


def make_room(job_id: str) -> None:
    """Forget an earlier job with this id, and those that ended long ago."""
    shutil.rmtree(_folder(job_id), ignore_errors=True)
    for folder in home().glob("*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS and all(job.has_ended for job in _read_all(folder)):
                shutil.rmtree(folder)


def save(record: JobRecord) -> None:
    folder = _folder(record.id)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    draft = folder / "draft"
    draft.write_text(dump(record))
    draft.replace(folder / f"{record.id}.json")


def find(job_id: str) -> JobRecord:
    if _ID.fullmatch(job_id) and (record := _read(_folder(job_id) / f"{job_id}.json")):
        return record
    raise HotlapError(f'you have no job "{plain(job_id)}" on this machine: `hotlap jobs` shows the ids')


def with_listed(job_id: str) -> list[JobRecord]:
    """A job, and if it is a list, its jobs."""
    record = find(job_id)
    return [record] if "." in job_id else _read_all(_folder(job_id))


def everything() -> list[JobRecord]:
    """Oldest first, with each list before its jobs."""
    groups = filter(None, map(_read_all, home().glob("*")))
    return [record for group in sorted(groups, key=lambda group: group[0].submitted) for record in group]


def ask_to_cancel(job_id: str) -> None:
    try:
        (_folder(job_id) / f"{job_id}.cancel").touch()
    except OSError as error:
        raise HotlapError(f"can't write in {_folder(job_id)} ({error.strerror}): mend that, or use kill") from None


def is_cancelled(job_id: str) -> bool:
    return os.access(_folder(job_id) / f"{job_id}.cancel", os.F_OK)


def _folder(job_id: str) -> Path:
    return home() / job_id.partition(".")[0]


def _read_all(folder: Path) -> list[JobRecord]:
    records = filter(None, map(_read, folder.glob("*.json")))
    return sorted(records, key=lambda record: int(record.id.partition(".")[2] or 0))


def _read(path: Path) -> JobRecord | None:
    record = _load(path)
    if record is None or record.has_ended:
        return record
    if record.state is State.PENDING and is_cancelled(record.id):
        record.state = State.CANCELLED
    elif not vitals(record.watcher, record.watcher_born) and not (record.pid and vitals(record.pid, record.born)):
        record = _load(path) or record  # The watcher may have written the ending just before it left.
        if not record.has_ended:
            record.state = State.CANCELLED if is_cancelled(record.id) else State.LOST
    return record


def _load(path: Path) -> JobRecord | None:
    try:
        return parse(path.read_bytes())
    except OSError:
        return None

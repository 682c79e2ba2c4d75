"""A list's Slurm jobs outlive a watcher that is killed. A note in each one's folder lets the next run find them."""

import json
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hotlap.errors import HotlapError
from hotlap.gpus.joblist import Successes
from hotlap.gpus.progress import say
from hotlap.gpus.slurm import ENDED, LATE_FILES_SECONDS, Submission, exit_status

VERSION = 1

_NOTE = "submitted.json"


@dataclass(frozen=True)
class _Job:
    folder: Path
    command: str
    submission: Submission


def folder_for(log: Path) -> Path:
    """Its watcher removes it when the job has ended."""
    return log.with_name(f".{log.stem}")


def leave_note(folder: Path, command: str, submission: Submission) -> None:
    note = {"version": VERSION, "command": command, "id": submission.id, "cluster": submission.cluster}
    with suppress(OSError):  # The job is submitted, so a full disk must not keep it from being watched.
        (folder / _NOTE).write_text(json.dumps(note))


def settle(logs: Path, successes: Successes) -> None:
    """Give the jobs that earlier runs left their logs and their successes. Raise if one may still run."""
    jobs = [job for note in sorted(logs.glob(f"*/.*/{_NOTE}")) if (job := _read(note))]
    can_ask = shutil.which("squeue") is not None
    states = [job.submission.state() if can_ask else None for job in jobs]
    if None in states:
        raise HotlapError(
            f"a list with its logs in {logs} left jobs on Slurm, and squeue can't say whether they have ended: "
            "try again where it answers, or give another --log"
        )
    if alive := [job.submission for job, state in zip(jobs, states, strict=True) if state not in ENDED]:
        words = " ".join([*alive[0].options, *(submission.id for submission in alive)])
        raise HotlapError(
            f"a list with its logs in {logs} still has jobs on Slurm: wait for them, or end them with `scancel {words}`"
        )
    # A job that Slurm has forgotten ended minutes ago, and one that was cut short may have left no status.
    _wait_for_statuses([job for job, state in zip(jobs, states, strict=True) if state in ("COMPLETED", "FAILED")])
    for job in jobs:
        try:
            _collect(job, successes)
        except OSError as error:
            raise HotlapError(f"can't keep logs in {logs} ({error.strerror}): mend that, and run it again") from None


def _wait_for_statuses(jobs: list[_Job]) -> None:
    """A shared file system may show them late, and a job without one would be run again."""
    if late := [job for job in jobs if exit_status(job.folder) is None]:
        ids = " ".join(job.submission.id for job in late)
        say(f"waiting up to {LATE_FILES_SECONDS:.0f} s for the files of ended Slurm jobs: {ids}")
        deadline = time.monotonic() + LATE_FILES_SECONDS
        while time.monotonic() < deadline and any(exit_status(job.folder) is None for job in late):
            time.sleep(1)


def _collect(job: _Job, successes: Successes) -> None:
    """How much of the output had reached the log is not known, so the log is written anew."""
    status = exit_status(job.folder)
    with job.folder.with_name(f"{job.folder.name[1:]}.log").open("wb") as log:
        for name in ("stdout", "stderr"):
            with suppress(FileNotFoundError), (job.folder / name).open("rb") as output:
                shutil.copyfileobj(output, log)
    (job.folder / _NOTE).unlink()  # first, since a success that is noted twice would stand for two lines
    if status == 0:
        successes.add(job.command)
    shutil.rmtree(job.folder, ignore_errors=True)


def _read(path: Path) -> _Job | None:
    with suppress(OSError, ValueError, KeyError, TypeError):  # A crash may have cut it short.
        note = json.loads(path.read_bytes())
        if note["version"] != VERSION:
            raise HotlapError(f"{path} is from a newer hotlap: upgrade, or give another --log")
        if re.fullmatch(r"[0-9]+", note["id"]) and re.fullmatch(r"[!-~]*", note["cluster"]):
            return _Job(path.parent, str(note["command"]), Submission(note["id"], note["cluster"]))
    return None

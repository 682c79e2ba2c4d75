"""One job of `--parallel` or of Slurm: it takes a card, and answers its share of the rows into a file of its own."""

import contextlib
import itertools
import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from hotlap.bench import session
from hotlap.bench.spec import ModelSpec
from hotlap.errors import HotlapError
from hotlap.serve.files.jsonl import encode, whole_lines
from hotlap.serve.files.output import ANSWERS, TASK, VERSION
from hotlap.serve.files.progress import Tally
from hotlap.serve.files.rows import Answer, decode_rows
from hotlap.serve.files.settings import Settings

TALLY = "tally.json"
TALLY_SECONDS = 1.0


@dataclass(frozen=True)
class Share:
    """Every `step`th row from `start` on, so that a file that is sorted by length is shared evenly too."""

    settings: Settings
    has_text: bool
    rows: str  # the backlog's file
    start: int
    step: int

    @property
    def spec(self) -> ModelSpec:
        return self.settings.spec

    def command(self, folder: Path, own_gpu: bool) -> list[str]:
        share = vars(self) | {"settings": self.settings.to_dict()}
        (folder / TASK).write_text(json.dumps({"version": VERSION, "share": share, "own_gpu": own_gpu}))
        # -P keeps a user's files in the current folder from standing in for modules.
        return [sys.executable, "-P", "-m", "hotlap.serve.files.worker", str(folder)]


def read_tally(folder: Path) -> Tally | None:
    """None before the job's first step, and while it writes the file."""
    with contextlib.suppress(OSError, ValueError):
        return Tally(*json.loads((folder / TALLY).read_text()))
    return None


def work(folder: Path) -> None:
    try:
        task = json.loads((folder / TASK).read_text())
    except FileNotFoundError:
        raise HotlapError(f"{folder} is gone: a later run has taken over, or the nodes do not share it") from None
    if task["version"] != VERSION:
        raise HotlapError("this job was started by another version of hotlap: give the nodes the same one")
    share = Share(**task["share"] | {"settings": Settings.from_dict(task["share"]["settings"])})
    with Path(share.rows).open("rb") as backlog, (folder / ANSWERS).open("a+b") as file:
        writer = _Writer(folder, file)
        lines = itertools.islice(backlog, share.start + writer.earlier * share.step, None, share.step)
        session.quiet_imports()
        with session.reserved(share.spec.device, own=task["own_gpu"]), session.reporting(), session.memory_errors():
            writer.check_wanted()
            from hotlap.serve.files.answering import answer_rows

            answer_rows(share.settings, share.has_text, decode_rows(lines), writer.store)
        writer.write_tally()


class _Writer:
    def __init__(self, folder: Path, file: BinaryIO) -> None:
        """A job that Slurm runs again goes on after the rows that it has."""
        self.folder = folder
        self.file = file
        self.parent = os.getppid()
        self.earlier = sum(1 for _ in whole_lines(file))
        file.truncate(sum(map(len, whole_lines(file))))
        self.tally = Tally()
        self.next_tally = 0.0

    def store(self, answers: list[Answer], tally: Tally) -> None:
        self.file.writelines(map(encode, answers))
        self.file.flush()
        self.tally = tally
        if time.monotonic() >= self.next_tally:
            self.next_tally = time.monotonic() + TALLY_SECONDS
            self.check_wanted()
            self.write_tally()

    def check_wanted(self) -> None:
        """After `kill -9` nobody cancels this job. A thread that watched for that would rule out CUDA graphs."""
        if os.getppid() != self.parent or not (self.folder / TASK).exists():
            raise HotlapError("the run that started this job has ended, so the job ends too")

    def write_tally(self) -> None:
        (self.folder / TALLY).write_text(json.dumps([self.earlier + self.tally.rows, self.tally.tokens]))


if __name__ == "__main__":
    try:
        work(Path(sys.argv[1]))
    except (HotlapError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

"""Runs tasks as jobs of one GPU each, here or on Slurm."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from hotlap.bench.spec import ModelSpec
from hotlap.gpus.jobs import Job, LocalJob

if TYPE_CHECKING:
    from hotlap.gpus.slurm import SlurmOptions

POLL_SECONDS = 0.2


class Work(Protocol):
    @property
    def spec(self) -> ModelSpec: ...

    def command(self, folder: Path, own_gpu: bool) -> list[str]:
        """`folder` is the job's own. With `own_gpu`, it must not share the card of the process that starts it."""


AnyWork = TypeVar("AnyWork", bound=Work)


@dataclass(frozen=True)
class Local:
    parallel: int

    def lanes(self) -> list[dict[str, str]]:
        """The environment of each job that may run at once. Outside Slurm, each job queues for a GPU itself."""
        if self.parallel > 1 and sys.platform == "linux":
            from hotlap.gpus.allocation import allocation, pointing_at

            if names := allocation():
                return [pointing_at([name]) for name in names[: self.parallel]]
        return [{}] * self.parallel

    def start(self, task: Work, folder: Path, lane: dict[str, str]) -> Job:
        return LocalJob(task.command(folder, own_gpu=self.parallel > 1), os.environ | lane)


@dataclass(frozen=True)
class OnSlurm:
    parallel: int
    options: "SlurmOptions"

    def lanes(self) -> list[dict[str, str]]:
        return [{}] * self.parallel

    def start(self, task: Work, folder: Path, lane: dict[str, str]) -> Job:
        from hotlap.gpus.slurm import SlurmJob

        return SlurmJob(task.command(folder, own_gpu=False), int(task.spec.device != "cpu"), self.options, folder)


@dataclass
class Started(Generic[AnyWork]):
    task: AnyWork
    folder: Path
    lane: dict[str, str]
    job: Job
    status: int | None = None  # once it has ended by itself


def run_jobs(
    tasks: Sequence[AnyWork], executor: Local | OnSlurm, scratch: Path, look: Callable[[Started[AnyWork]], None]
) -> None:
    """`look` gets each job while it runs, and a last time when it has ended or was cancelled.

    The folder of a job is its task's index, in `scratch`.
    """
    waiting = list(enumerate(tasks))
    lanes = executor.lanes()
    running: list[Started[AnyWork]] = []
    try:
        while waiting or running:
            if waiting and lanes:
                index, task = waiting.pop(0)
                lane = lanes.pop(0)
                folder = scratch / str(index)
                folder.mkdir()
                running.append(Started(task, folder, lane, executor.start(task, folder, lane)))
                continue
            time.sleep(POLL_SECONDS)
            for one in running.copy():
                one.status = one.job.poll()
                if one.status is not None:
                    running.remove(one)
                    lanes.append(one.lane)
                look(one)
                if one.status is not None and len(tasks) > 1:
                    ended = len(tasks) - len(waiting) - len(running)
                    print(f"{ended} of {len(tasks)} jobs have ended", file=sys.stderr)
    finally:
        for one in running:
            one.job.cancel()
        for one in running:
            look(one)

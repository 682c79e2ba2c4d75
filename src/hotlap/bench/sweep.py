"""Runs a grid of benchmarks as jobs, here or on Slurm, and stores each row as it arrives."""

import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hotlap.bench import storage
from hotlap.bench.results import Results
from hotlap.bench.spec import Kind, Load
from hotlap.bench.worker import Task
from hotlap.errors import HotlapError
from hotlap.files import scratch_folder
from hotlap.gpus.jobs import Job, LocalJob, interruptible

if TYPE_CHECKING:
    from hotlap.gpus.slurm import SlurmOptions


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

    def start(self, task: Task, folder: Path, lane: dict[str, str]) -> Job:
        return LocalJob(replace(task, own_gpu=self.parallel > 1).command(folder), os.environ | lane)


@dataclass(frozen=True)
class OnSlurm:
    parallel: int
    options: "SlurmOptions"

    def lanes(self) -> list[dict[str, str]]:
        return [{}] * self.parallel

    def start(self, task: Task, folder: Path, lane: dict[str, str]) -> Job:
        from hotlap.gpus.slurm import SlurmJob

        return SlurmJob(task.command(folder), int(task.spec.device != "cpu"), self.options, folder)


def sweep(tasks: Sequence[Task], executor: Local | OnSlurm, output: storage.Output) -> None:
    """Run what `output` lacks. A task has one card to itself, so the rows that are compared come from the same one."""
    waiting = [resumed for task in tasks if (resumed := _remaining(task, output))]
    lanes, total = executor.lanes(), len(waiting)
    running: list[_Running] = []
    with interruptible(), scratch_folder(output.path.parent, is_draft=True) as scratch:
        try:
            while waiting or running:
                if waiting and lanes:
                    task, lane, folder = waiting.pop(0), lanes.pop(0), scratch / str(len(waiting))
                    folder.mkdir()
                    running.append(_Running(task, folder, lane, executor.start(task, folder, lane), Results()))
                    continue
                time.sleep(0.2)
                for one in [one for one in running if one.collect(output)]:
                    running.remove(one)
                    lanes.append(one.lane)
                    if total > 1:
                        print(f"{total - len(waiting) - len(running)} of {total} jobs have ended", file=sys.stderr)
        finally:
            for one in running:
                one.job.cancel()
            for one in running:
                one.take_rows(output)


@dataclass
class _Running:
    task: Task
    folder: Path
    lane: dict[str, str]
    job: Job
    seen: Results

    def collect(self, output: storage.Output) -> bool:
        """Store its new rows, and tell whether it has ended."""
        ended = self.job.poll() is not None
        self.take_rows(output)
        if ended:
            have = {(row.size, row.name) for row in self.seen.rows + self.task.done}
            if lost := [row for row in self.task.rows(error=self.job.ending) if (row.size, row.name) not in have]:
                output.add(Results(rows=lost))
        return ended

    def take_rows(self, output: storage.Output) -> None:
        for path in sorted(self.folder.glob("row-*.json")):
            found = storage.read(path)
            self.seen.add(found)
            output.add(found)
            path.unlink()


def _remaining(task: Task, output: storage.Output) -> Task | None:
    wanted = {(row.size, row.name) for row in task.rows()}
    sizes = {size for size, _ in wanted}
    done = [row for row in output.results.rows if row.size in sizes and not row.error]
    setup = task.scenarios[0].setup(task.spec)
    for row in output.results.rows:
        if row.setup != setup and not row.error:
            raise HotlapError(f'{output.path} was measured with "{row.setup}", not "{setup}": leave out --resume')
    # Earlier rows that are not asked for now are still compared with the new ones, so they follow to another card.
    others: dict[Kind, list[Load]] = {}
    for row in done:
        if (row.size, row.name) not in wanted:
            others.setdefault(row.kind, []).append(row.load)
    fellows = [replace(task.scenarios[0].of_kind(kind), lengths=loads) for kind, loads in others.items()]
    task = replace(task, scenarios=[*task.scenarios, *fellows], done=done)
    return None if all(task.is_complete(load) for one in task.scenarios for load in one.lengths) else task

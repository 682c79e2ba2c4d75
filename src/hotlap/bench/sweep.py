"""Runs a grid of benchmarks as jobs, here or on Slurm, and stores each row as it arrives."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hotlap.bench import storage
from hotlap.bench.executors import Local, OnSlurm, Started, run_jobs
from hotlap.bench.results import Results
from hotlap.bench.spec import Kind, Load
from hotlap.bench.worker import Task
from hotlap.errors import HotlapError
from hotlap.files import scratch_folder
from hotlap.gpus.jobs import interruptible


def sweep(tasks: Sequence[Task], executor: Local | OnSlurm, output: storage.Output) -> None:
    """Run what `output` lacks. A task has one card to itself, so the rows that are compared come from the same one."""
    waiting = [resumed for task in tasks if (resumed := _remaining(task, output))]
    seen: dict[Path, Results] = defaultdict(Results)
    with interruptible(), scratch_folder(output.path.parent, is_draft=True) as scratch:
        run_jobs(waiting, executor, scratch, lambda one: _collect(one, seen[one.folder], output))


def _collect(one: Started[Task], seen: Results, output: storage.Output) -> None:
    """Store a job's new rows. Once it has ended, those that it still lacks are failures."""
    for path in sorted(one.folder.glob("row-*.json")):
        found = storage.read(path)
        seen.add(found)
        output.add(found)
        path.unlink()
    if one.status is not None:
        have = {(row.size, row.name) for row in seen.rows + one.task.done}
        if lost := [row for row in one.task.rows(error=one.job.ending) if (row.size, row.name) not in have]:
            output.add(Results(rows=lost))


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

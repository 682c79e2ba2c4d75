"""`hotlap jobs`, `logs`, `wait` and `cancel`."""

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from hotlap.cli import options
from hotlap.errors import HotlapError
from hotlap.gpus.text import duration, plain

if TYPE_CHECKING:
    from hotlap.gpus.history import JobRecord

JobId = Annotated[str, typer.Argument(metavar="ID", help="A job or a list, as `hotlap jobs` shows it.")]

_HEADINGS = ("ID", "State", "Status", "Submitted", "Waited", "Ran", "Command")


def jobs() -> None:
    """Show your detached and listed jobs.

    \b
    Example: hotlap jobs
    """
    options.require_linux("jobs")
    from hotlap.gpus.history import everything

    rows = [_row(record) for record in everything()]
    if not rows:
        print("You have no jobs here. `hotlap grab --detach` and `hotlap grab --jobs` start some.")
        return
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    for row in (_HEADINGS, *rows):
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def logs(
    job_id: JobId, follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False
) -> None:
    """Print a job's output.

    \b
    Example: hotlap logs 4121 --follow
    """
    options.require_linux("logs")
    from hotlap.gpus.control import copy_log

    copy_log(job_id, sys.stdout.buffer, follow)


def wait(job_id: JobId) -> None:
    """Wait for a job, and exit with its status.

    \b
    Example: hotlap wait 4121
    """
    options.require_linux("wait")
    from hotlap.gpus.control import wait_for
    from hotlap.gpus.history import State

    record = wait_for(job_id)
    if record.state is State.LOST:
        raise HotlapError(
            f"the process that watched job {job_id} was killed: `hotlap logs {job_id}` may say how it went"
        )
    print(f"job {job_id} {record.outcome}")
    sys.exit(0 if record.state is State.SUCCEEDED else record.status or 1)


def cancel(job_id: JobId) -> None:
    """End a job, or all the jobs of a list.

    \b
    Example: hotlap cancel 4121
    """
    options.require_linux("cancel")
    from hotlap.gpus import control

    print(f"job {job_id} cancelled" if control.cancel(job_id) else f"job {job_id} had already ended")


def _row(record: "JobRecord") -> tuple[str, ...]:
    end = record.ended if record.has_ended else time.time()
    start = record.started or end
    return (
        record.id,
        record.state,
        "-" if record.status is None else str(record.status),
        time.strftime("%F %H:%M", time.localtime(record.submitted)),
        duration(start - record.submitted) if start else "-",
        duration(end - record.started) if end and record.started else "-",
        plain(record.command, 100),
    )

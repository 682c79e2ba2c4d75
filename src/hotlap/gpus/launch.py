"""Becoming the job. Nothing stands between it and its terminal, its signals or its exit status."""

import fcntl
import os
import resource
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from hotlap.errors import HotlapError
from hotlap.files import scratch_folder
from hotlap.gpus import background, history, overrides, slurm
from hotlap.gpus.allocation import allocated, pointing_at
from hotlap.gpus.attempts import LocalAttempt
from hotlap.gpus.command import Command, prepare, refuse_running_tmux
from hotlap.gpus.history import JobRecord
from hotlap.gpus.jobs import interruptible
from hotlap.gpus.keeper import kept
from hotlap.gpus.progress import say
from hotlap.gpus.queue import Ticket
from hotlap.gpus.request import Request
from hotlap.gpus.syntax import SimpleCommand
from hotlap.gpus.text import plain
from hotlap.gpus.waiter import join, wait
from hotlap.gpus.watcher import Watcher


def run(request: Request, words: list[str], detach: bool, log: Path | None) -> NoReturn:
    command, warnings = prepare(words, bool(request.max_time))
    for warning in warnings + overrides.warnings([SimpleCommand(words)]):
        say(f"warning: {warning}")
    if names := already_given(request, detach):
        become(command, pointing_at(names[: request.count]), [])
    with join(request, shlex.join(words)) as ticket:
        if detach:
            _detach(command, request, ticket, log or Path(f"hotlap-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"))
        start(command, request, ticket, wait(request, ticket)[1])


def already_given(request: Request, detach: bool) -> list[str] | None:
    """The GPUs that this process may use without queueing."""
    if request.max_time and os.getpid() == 1:
        raise HotlapError("--max_time cannot end a container's first process: start the container with --init")
    names = allocated(request.count)
    if names and detach:
        raise HotlapError("--detach cannot outlive the Slurm job or the share that this runs in: leave it out")
    if names and (request.max_time or request.memory):
        raise HotlapError("inside a Slurm job or a share there is no queue: leave out --max_time and --memory")
    return names


def start(
    command: Command,
    request: Request,
    ticket: Ticket,
    variables: dict[str, str],
    report: int | None = None,
    locks: Sequence[int] = (),
) -> NoReturn:
    """Become the job on its reserved cards. A watcher listens at `report`: see LocalAttempt."""
    refuse_running_tmux(command)  # one may have started during the wait
    listeners = [os.dup(2)]
    if report is not None:
        os.write(report, f"{ticket.name}\n".encode())
        listeners.append(report)
    with kept(ticket, request.max_time, listeners):
        become(command, variables, [*ticket.descriptors(), *locks])


def run_on_slurm(count: int, command: list[str], options: slurm.SlurmOptions) -> NoReturn:
    for warning in overrides.warnings([SimpleCommand(command)]):
        say(f"warning: {warning}")
    with interruptible(), scratch_folder(Path()) as folder:
        job = slurm.SlurmJob(command, count, options, folder)
        try:
            while (code := job.poll()) is None:
                time.sleep(0.2)
        finally:
            job.cancel()
    if code:
        say(job.ending)
    sys.exit(code)


def _detach(command: Command, request: Request, ticket: Ticket, log: Path) -> NoReturn:
    """Leave a watcher in the background, whose child takes over the place. So errors came before this."""
    announce = background.detach(log)
    adopted, signal_adopted = os.pipe()

    def as_job(report: int) -> NoReturn:
        ticket.adopt()
        os.close(signal_adopted)
        start(command, request, ticket, wait(request, ticket)[1], report)

    record = JobRecord("", shlex.join(command.arguments), str(log.absolute()))
    attempt = LocalAttempt(record, as_job)
    os.close(signal_adopted)
    os.read(adopted, 1)
    os.close(ticket.home.descriptor)  # or a watcher that lingers would keep the cards
    record.id = str(record.pid)
    history.make_room(record.id)
    watcher = Watcher()
    with watcher.heeding_signals():
        watcher.add(attempt)
        announce(record.id)
        watcher.finish()
    os._exit(0)  # without leaving the queue: the job's children may still have the place


def become(command: Command, variables: dict[str, str], locks: list[int]) -> NoReturn:
    # Inheritable copies, above the numbers that shell scripts redirect (`exec 3>log`, `9>lock`, `200>lock`).
    lowest = min(300, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    for descriptor in locks:
        fcntl.fcntl(descriptor, fcntl.F_DUPFD, lowest)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the job would inherit that
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    try:
        os.execve(command.program, command.arguments, os.environ | variables)
    except OSError as error:
        name = plain(command.program)
        raise HotlapError(f"can't run {name} ({error.strerror}): check that it runs by itself") from None

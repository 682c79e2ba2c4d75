"""Becoming the job. Nothing stands between it and its terminal, its signals or its exit status."""

import fcntl
import os
import resource
import shlex
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from hotlap.errors import HotlapError
from hotlap.files import scratch_folder
from hotlap.gpus import slurm
from hotlap.gpus.allocation import allocated, pointing_at
from hotlap.gpus.command import Command, prepare, refuse_running_tmux
from hotlap.gpus.jobs import interruptible
from hotlap.gpus.keeper import kept
from hotlap.gpus.progress import say
from hotlap.gpus.queue import Ticket
from hotlap.gpus.request import Request
from hotlap.gpus.text import plain
from hotlap.gpus.waiter import join, wait


def run(request: Request, words: list[str], detach: bool, log: Path | None) -> NoReturn:
    command, warnings = prepare(words)
    for warning in warnings:
        say(f"warning: {warning}")
    if names := allocated(request.count):
        if detach:
            raise HotlapError("--detach cannot outlive a Slurm job: leave it out")
        _become(command, pointing_at(names[: request.count]), [])
    with join(request, shlex.join(words)) as ticket:
        if detach:
            _detach(ticket, log or Path(f"hotlap-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"))
        _, variables = wait(request, ticket)
        refuse_running_tmux(command)  # one may have started during the wait
        with kept(ticket):
            _become(command, variables, ticket.descriptors())


def run_on_slurm(count: int, command: list[str], options: slurm.SlurmOptions) -> NoReturn:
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


def _detach(ticket: Ticket, log: Path) -> None:
    """Return in a child that a logout can't reach. The request is already queued, so errors came before this."""
    try:
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise HotlapError(f"can't write the log {log} ({error.strerror}): name another with --log") from None
    settled, signal_settled = os.pipe()
    if child := os.fork():
        os.close(signal_settled)
        os.read(settled, 1)
        say(f"waiting in the background, with the log in {log}; to cancel: kill {child}")
        print(child, flush=True)
        os._exit(0)  # without leaving the queue: the place is the child's now
    os.setsid()
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    ticket.adopt()
    for descriptor in (nothing, output, settled, signal_settled):
        os.close(descriptor)


def _become(command: Command, variables: dict[str, str], locks: list[int]) -> NoReturn:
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

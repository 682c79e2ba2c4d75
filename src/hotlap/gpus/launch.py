"""Becoming the job. Nothing stands between it and its terminal, its signals or its exit status."""

import errno
import fcntl
import os
import re
import resource
import shlex
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from hotlap.errors import HotlapError
from hotlap.files import scratch_folder
from hotlap.gpus import slurm
from hotlap.gpus.jobs import interruptible
from hotlap.gpus.progress import say
from hotlap.gpus.queue import Ticket
from hotlap.gpus.request import VISIBLE, Request
from hotlap.gpus.text import plain
from hotlap.gpus.waiter import join, wait

_DEEPSPEED = re.compile(r"(?:^|[\s/])deepspeed\s(?:.*?\s)?(--num_gpus|--include|--exclude)\b", re.MULTILINE)


def run(request: Request, command: list[str], detach: bool, log: Path | None) -> NoReturn:
    program = _find_program(command[0])
    script = _script_text(program)
    _check_interpreter(program, script)
    if match := _DEEPSPEED.search(shlex.join(command) + "\n" + script.replace("\\\n", " ")):
        say(f"warning: given {match[1]}, deepspeed ignores {VISIBLE} and may use other people's GPUs: drop {match[1]}")
    if names := slurm.allocated(request.count):
        if detach:
            raise HotlapError("--detach cannot outlive a Slurm job: leave it out")
        _become(program, command, os.environ | {VISIBLE: ",".join(names)}, [])
    with join(request, shlex.join(command)) as ticket:
        if detach:
            _detach(ticket, log or Path(f"hotlap-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"))
        _, variables = wait(request, ticket)
        _become(program, command, os.environ | variables, ticket.descriptors())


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


def _find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    path = Path(name if "/" in name else shutil.which(name, mode=os.F_OK) or "")
    shown = plain(name)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise HotlapError(f"{shown} is not executable: run chmod +x {shlex.quote(plain(str(path)))}")
    if os.path.isdir(name):  # noqa: PTH112
        raise HotlapError(f"{shown} is a folder: give a program to run")
    if "/" in name:
        raise HotlapError(f"{shown} does not exist: check the path")
    mend = f"write ./{shown} for the file in this folder" if os.access(name, os.F_OK) else "check its name, and PATH"
    raise HotlapError(f'command "{shown}" not found: {mend}')


def _script_text(program: str) -> str:
    """The start of a script; empty for a binary."""
    with suppress(OSError), Path(program).open("rb") as file:
        start = file.read(2**16)
        return "" if b"\0" in start else os.fsdecode(start)
    return ""


def _check_interpreter(program: str, script: str) -> None:
    if (match := re.match(r"#![ \t]*([^ \t\n]+)", script)) and not os.access(match[1], os.X_OK):
        mend = "convert its Windows line endings" if match[1].endswith("\r") else "correct that line"
        raise HotlapError(f'{plain(program)} starts with "#!{plain(match[1])}", which can\'t be run: {mend}')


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


def _become(program: str, command: list[str], environment: dict[str, str], locks: list[int]) -> NoReturn:
    # Inheritable copies, above the numbers that shell scripts redirect (`exec 3>log`, `9>lock`, `200>lock`).
    lowest = min(300, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
    for descriptor in locks:
        fcntl.fcntl(descriptor, fcntl.F_DUPFD, lowest)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the job would inherit that
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    try:
        try:
            os.execve(program, command, environment)
        except OSError as error:
            if error.errno != errno.ENOEXEC or not _script_text(program):
                raise
            os.execve("/bin/sh", ["sh", program, *command[1:]], environment)  # no "#!" line: as a shell would
    except OSError as error:
        raise HotlapError(f"can't run {plain(program)} ({error.strerror}): check that it runs by itself") from None

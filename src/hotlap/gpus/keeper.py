"""A job's keeper: a process that has the job's locks until the job's last process ends.

The job inherits the locks too, but launchers close what they inherit. The keeper also puts the entry back if the
state folder is lost. Until it has, its command line tells other requests which cards are taken. And it ends a job
whose time is up.
"""

import json
import math
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from hotlap.errors import HotlapError
from hotlap.gpus import family, helper
from hotlap.gpus.family import RESERVATION, Family, Vitals
from hotlap.gpus.folder import STATE, Folder
from hotlap.gpus.queue import Queue, Ticket, nearest_queue
from hotlap.gpus.record import dump, parse
from hotlap.gpus.termination import GRACE, Termination
from hotlap.gpus.text import duration

NAME = "hotlap-keep"

_MAIN = "import sys; sys.path.append(sys.argv[1]); from hotlap.gpus.keeper import main; main()"
_PERIOD = 0.25  # seconds between looks at the state folder


@contextmanager
def kept(ticket: Ticket, max_time: float | None = None, listeners: Sequence[int] = ()) -> Iterator[None]:
    """The keeper ends with the block. If this process execs or dies in it, the keeper stays for the job.

    When `max_time` is up, it says so to the descriptors in `listeners`.
    """
    if os.getpid() == 1:  # A container's first process would adopt the keeper, and all others end with it anyway.
        yield
        return
    keeper = _start(ticket, max_time, listeners if max_time else ())
    try:
        yield
    finally:
        while os.getpid() == ticket.record.pid and family.vitals(*keeper):
            with suppress(ProcessLookupError):
                os.kill(keeper[0], signal.SIGKILL)
            time.sleep(0.005)


def keepers(queue: Queue) -> dict[str, list[str]]:
    """The cards of each job in this queue that has a keeper, by its entry's name."""
    found = {}
    for process in family.everyone():
        if process.name == NAME:
            match os.fsdecode(family.read(process.pid, "cmdline")).split("\0"):
                case [*_, path, name, cards, ""] if path == str(queue.folder.path):
                    found[name] = cards.split(",")
    return found


def _start(ticket: Ticket, max_time: float | None, listeners: Sequence[int]) -> tuple[int, int]:
    queue = ticket.queue
    packages = Path(__file__).parents[2]
    arguments = ["-c", _MAIN, str(packages), str(queue.folder.path), ticket.name, ",".join(ticket.record.cards)]
    variables = {STATE: str(queue.root), RESERVATION: queue.address("")}
    brief = {
        "record": dump(ticket.record).decode(),
        "home": ticket.home.descriptor,
        "locks": ticket.locks,
        "max_time": max_time,
        "listeners": list(listeners),
    }
    descriptors = [*ticket.descriptors(), *listeners]
    try:
        starter = helper.start(NAME, arguments, variables, stderr=subprocess.STDOUT, pass_fds=descriptors, cwd="/")
    except OSError as error:
        raise HotlapError(f"can't start {sys.executable} to keep the reservation: {error.strerror}") from None
    answer, _ = starter.communicate(json.dumps(brief).encode())
    last = answer.decode(errors="replace").strip().rpartition("\n")[2]
    if not last.isdecimal():
        raise HotlapError(f"{sys.executable} failed to keep the reservation ({last}): check that it runs by itself")
    return family.identity(int(last))


def main() -> None:
    brief = json.load(sys.stdin)
    record = parse(brief["record"].encode())
    assert record
    name = sys.argv[-2]
    with nearest_queue() as queue:
        ticket = Ticket(queue, name, Folder(brief["home"], queue.folder.path / name), record)
        ticket.locks.update(brief["locks"])
        _leave_the_job()
        job = Family(record.pid, record.born, name)
        limit = _TimeLimit(job, brief["max_time"], brief["listeners"])
        member = family.vitals(record.pid, record.born) or _any_member(job)
        while member:
            _keep_during(member, ticket, limit)
            member = _any_member(job)
        if limit.termination:
            limit.termination.finish()
        os._exit(0)  # at once, since the next job is waiting for the locks


class _TimeLimit:
    def __init__(self, job: Family, seconds: float | None, listeners: list[int]) -> None:
        self.termination: Termination | None = None
        self._job = job
        self._seconds = seconds or math.inf
        self._listeners = listeners
        self._up_at = time.monotonic() + self._seconds

    def enforce(self) -> None:
        if self.termination:
            self.termination.is_over()
        elif time.monotonic() >= self._up_at:
            notice = f"--max_time {duration(self._seconds)} is up: sending SIGTERM, and SIGKILL after {duration(GRACE)}"
            for listener in select.select([], self._listeners, [], 0)[1]:  # A full pipe must not spare the job.
                with suppress(OSError):
                    os.write(listener, f"hotlap: {notice}\n".encode())
            self.termination = Termination(self._job)


def _leave_the_job() -> None:
    """A job that waits for all its children must not find the keeper among them."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(NAME)
    if child := os.fork():
        print(child, flush=True)
        os._exit(0)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nothing, descriptor)


def _any_member(job: Family) -> Vitals | None:
    for _ in range(20):
        unknown = False
        for process in family.everyone():
            unknown |= process.born >= job.born and family.is_starting(process)
            if job.has(process):
                return process
        if not unknown:
            break
        time.sleep(0.01)
    return None


def _keep_during(process: Vitals, ticket: Ticket, limit: _TimeLimit) -> None:
    ending = select.poll()
    descriptor = None
    period = _PERIOD
    try:
        descriptor = os.pidfd_open(process.pid)
        ending.register(descriptor, select.POLLIN)
    except (AttributeError, OSError):  # Linux before 5.3 does not announce a process's end.
        period /= 5
    while family.vitals(process.pid, process.born):
        with suppress(HotlapError):  # A full disk may pass, so this is tried again.
            ticket.restore()
        limit.enforce()
        ending.poll(period * 1000)
    if descriptor is not None:
        os.close(descriptor)

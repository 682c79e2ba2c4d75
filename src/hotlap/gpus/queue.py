"""The queue: one subfolder per request, locked for as long as the request lives.

Nobody edits another's entry and there is no lock on the whole, so a process that dies or is suspended
at any point can't jam it. A request made inside a job queues in that job's subfolder, for that job's cards.
"""

import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotlap.gpus import family
from hotlap.gpus.family import RESERVATION
from hotlap.gpus.folder import Folder, is_kept, state_folder
from hotlap.gpus.record import Phase, Record, dump, parse
from hotlap.gpus.text import plain

_NAME = re.compile(r"request-[0-9a-f]{16}")
_RECORD = "record.json"
_SILENCE = 15.0  # seconds, on top of three intervals


@dataclass(frozen=True)
class Entry:
    name: str
    uid: int  # from the file system: a record could claim any
    record: Record
    suspended: bool = False
    leftover: bool = False  # its process is gone or out of sight, and something else keeps its lock


class Queue:
    def __init__(self, folder: Folder, outer: "tuple[Queue, Entry] | None" = None) -> None:
        self.folder = folder
        self.outer = outer
        self._dead: set[str] = set()

    @property
    def job(self) -> Entry | None:
        """The running job whose cards this queue shares out; None for the machine's own queue."""
        return self.outer[1] if self.outer else None

    @property
    def root(self) -> Path:
        """The state folder."""
        return self.outer[0].root if self.outer else self.folder.path

    def address(self, name: str) -> str:
        return f"{self.outer[0].address(self.outer[1].name)}/{name}" if self.outer else name

    def names(self) -> set[str]:
        """Of the entries that are not known to be dead."""
        with self.folder.explained():
            return {name for name in self.folder.names() if name.startswith("request-")} - self._dead

    def entries(self) -> list[Entry]:
        """The live requests, first come first."""
        return in_order(entry for name in self.names() if (entry := self.entry(name)))

    def entry(self, name: str) -> Entry | None:
        if name in self._dead or not _NAME.fullmatch(name):
            return None
        try:
            with self.folder.subfolder(name) as home:
                # In this order: a record is written only under the lock, so one without it is dead for good.
                record = parse(home.read(_RECORD))
                locked = is_kept(home.descriptor)
                info = os.fstat(home.descriptor)
        except OSError:
            return None
        if record is None:
            return None
        vitals = family.vitals(record.pid, record.born)
        running = record.phase is Phase.RUNNING
        # A job that closes the descriptors it inherited, as sudo and ssh do, still has its process.
        if not locked and not (running and vitals):
            self._dead.add(name)
            return None
        if running:
            return Entry(name, info.st_uid, record, leftover=vitals is None)
        # Where its process can't be seen (another container, hidepid), a suspended waiter shows by its silence.
        suspended = vitals.stopped if vitals else time.time() - info.st_mtime > _SILENCE + 3 * record.interval
        return Entry(name, info.st_uid, record, suspended=suspended)

    @contextmanager
    def join(
        self, command: str, count: int, eligible: tuple[str, ...], max_used: int, interval: float, memory: int = 0
    ) -> Iterator["Ticket"]:
        name = f"request-{secrets.token_hex(8)}"
        with self.folder.explained():
            self._sweep()
            home = self.make_home(name)
        pid, born = family.identity(os.getpid())
        record = Record(
            time.monotonic_ns(),
            time.time(),
            pid,
            born,
            plain(command),
            count,
            eligible,
            max_used,
            interval,
            memory=memory,
        )
        ticket = Ticket(self, name, home, record)
        with home:
            try:
                with self.folder.explained():
                    home.write(_RECORD, dump(record))
                yield ticket
            finally:
                if ticket.record.pid == os.getpid():  # a forked child that leaves the block ends nothing
                    self._remove(name)
                    ticket.unlock()
                if ticket.home is not home:
                    os.close(ticket.home.descriptor)

    def make_home(self, name: str) -> Folder:
        """A new entry's folder, locked."""
        os.mkdir(name, dir_fd=self.folder.descriptor)
        home = self.folder.subfolder(name)
        os.fchmod(home.descriptor, 0o755)
        fcntl.flock(home.descriptor, fcntl.LOCK_EX)
        return home

    def reopen(self) -> None:
        """Follow the folder's path anew, after it was deleted or moved."""
        if self.outer:
            queue, job = self.outer
            queue.reopen()
            current = queue.folder.subfolder(job.name)
        else:
            current = state_folder(self.folder.path)
        with current:
            os.dup2(current.descriptor, self.folder.descriptor, inheritable=False)

    def _sweep(self) -> None:
        """Remove this user's dead entries. Those of others, which a sticky folder protects, are only ignored."""
        for name in filter(_NAME.fullmatch, self.folder.names()):
            with suppress(OSError):
                with self.folder.subfolder(name) as home:
                    info = os.fstat(home.descriptor)
                    abandoned = time.time() - info.st_mtime > 60 and not is_kept(home.descriptor)
                if info.st_uid == os.geteuid() and self.entry(name) is None and (abandoned or name in self._dead):
                    self._remove(name)

    def _remove(self, name: str) -> None:
        shutil.rmtree(name, ignore_errors=True, dir_fd=self.folder.descriptor)


class Ticket:
    """This process's own entry, and the locks on the cards that it was given."""

    def __init__(self, queue: Queue, name: str, home: Folder, record: Record) -> None:
        self.queue = queue
        self.name = name
        self.record = record
        self.home = home
        self.locks: dict[str, int] = {}  # by UUID

    def publish(self, **changes: Any) -> None:
        record = replace(self.record, **changes)
        if record != self.record:
            with self.queue.folder.explained():
                self.home.write(_RECORD, dump(record))
            self.record = record

    def touch(self) -> None:
        with suppress(OSError):  # A waiter that misses one sign of life is not yet taken for suspended.
            os.utime(self.home.descriptor)

    def restore(self) -> bool:
        """Put back what was deleted of the entry, in its old place. True if it had to be made anew."""
        folder = self.queue.folder
        with folder.explained():
            if lost := not self.home.is_in_place():
                self.queue.reopen()
                # The old one stays open and locked, or whoever is reading it now would remember this name as dead.
                self.home = self.queue.make_home(self.name)
            if not os.access(_RECORD, os.F_OK, dir_fd=self.home.descriptor):
                self.home.write(_RECORD, dump(self.record))
        for uuid, descriptor in list(self.locks.items()):
            if not folder.is_lock_of(uuid, descriptor) and self.lock(uuid):
                os.close(descriptor)
        return lost

    def adopt(self) -> None:
        """Make the entry this process's, after a fork."""
        pid, born = family.identity(os.getpid())
        self.publish(pid=pid, born=born)

    def lock(self, uuid: str) -> bool:
        descriptor = self.queue.folder.lock(uuid, shared=self.record.memory > 0)
        if descriptor is not None:
            self.locks[uuid] = descriptor
        return descriptor is not None

    def unlock(self) -> None:
        while self.locks:
            _, descriptor = self.locks.popitem()
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing alone would leave it to forked children
            os.close(descriptor)

    def start(self, uuids: list[str]) -> None:
        self.publish(phase=Phase.RUNNING, cards=tuple(uuids), since=time.time())

    def descriptors(self) -> list[int]:
        """What a job must inherit for the reservation to last as long as it does."""
        own = [self.home.descriptor, *self.locks.values()]
        return own if self.queue.job else [self.queue.folder.descriptor, *own]

    def environment(self) -> dict[str, str]:
        return {RESERVATION: self.queue.address(self.name)}


@contextmanager
def nearest_queue() -> Iterator[Queue]:
    """The queue of the job that this process runs in, or else the machine's."""
    with ExitStack() as stack:
        queue = Queue(stack.enter_context(state_folder()))
        for name in os.environ.get(RESERVATION, "").split("/"):
            job = queue.entry(name)
            if job is None or job.record.phase is not Phase.RUNNING:
                break
            with queue.folder.explained():
                queue = Queue(stack.enter_context(queue.folder.subfolder(name)), (queue, job))
        yield queue


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.record.arrived, entry.name))

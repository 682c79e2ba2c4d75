"""Which processes belong to a job. Read from /proc directly: a keeper has no psutil, and a waiter no time for it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

RESERVATION = "HOTLAP_RESERVATION"  # tells a job's processes which entry is theirs


@dataclass(frozen=True)
class Vitals:
    pid: int
    born: int  # clock ticks since boot: with the pid it names one process, whatever the wall clock does
    name: str
    stopped: bool
    parent: int
    group: int
    has_memory: bool  # false of kernel threads, and of a process that is exiting


@dataclass(frozen=True)
class Family:
    """A job's first process and all that came from it, also those whose parents have ended."""

    pid: int
    born: int
    entry: str | None  # the name of the job's entry in the queue, once it runs

    def members(self) -> list[Vitals]:
        found = {}
        others = []
        for process in everyone():
            if self.has(process):
                found[process.pid] = process
            else:
                others.append(process)
        for process in sorted(others, key=lambda process: (process.born, process.pid)):
            if process.parent in found:
                found[process.pid] = process
        return list(found.values())

    def has(self, process: Vitals) -> bool:
        """Whether it is the first process, or bears the job's mark. A descendant of one that does belongs too."""
        if process.born < self.born:
            return False
        if process.pid == self.pid:
            return process.born == self.born
        for variable in read(process.pid, "environ").split(b"\0"):
            name, _, address = os.fsdecode(variable).partition("=")
            if name == RESERVATION:
                return self.entry in address.split("/")
        return self._is_in_group(process)

    def _is_in_group(self, process: Vitals) -> bool:
        """For a worker with an environment of its own. A pipeline's other commands are the children of an elder."""
        if process.group != self.pid:
            return False
        leader = vitals(self.pid)
        if leader and leader.born != self.born:
            return False
        parent = vitals(process.parent)
        while parent and parent.group == self.pid and parent.pid != self.pid:
            parent = vitals(parent.parent)
        return parent is None or parent.pid == self.pid or _session(parent.pid) != _session(process.pid)


def vitals(pid: int, born: int | None = None) -> Vitals | None:
    """None if it has ended, is out of sight, or was not `born` then."""
    head, _, tail = read(pid, "stat").rpartition(b")")
    fields = tail.split()
    if not fields or fields[0] in b"ZX" or born not in (None, int(fields[19])):
        return None
    return Vitals(
        pid=pid,
        born=int(fields[19]),
        name=os.fsdecode(head.partition(b"(")[2]),
        stopped=fields[0] in b"Tt",
        parent=int(fields[1]),
        group=int(fields[2]),
        has_memory=fields[20] != b"0",
    )


def identity(pid: int) -> tuple[int, int]:
    found = vitals(pid)
    return pid, found.born if found else 0


def everyone() -> Iterator[Vitals]:
    """Lists again after a process has gone, since it may have left a child that the first list lacks."""
    seen: set[str] = set()
    while True:
        names = set(filter(str.isdecimal, os.listdir("/proc"))) - seen  # noqa: PTH208 (pathlib is slower)
        seen |= names
        complete = True
        for name in names:
            if process := vitals(int(name)):
                yield process
            else:
                complete = False
        if complete:
            return


def is_starting(process: Vitals) -> bool:
    """In the middle of `exec` a process shows neither arguments nor environment."""
    return process.has_memory and not read(process.pid, "cmdline")


def read(pid: int, name: str) -> bytes:
    """Empty if the process has ended, or may not be looked into."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is slower)
            return file.read()
    except OSError:
        return b""


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None

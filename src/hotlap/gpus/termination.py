"""Ending one of this user's own jobs: SIGTERM to each of its processes, and SIGKILL to those that stay."""

import os
import signal
import time
from contextlib import suppress

from hotlap.gpus.family import Family, vitals

GRACE = 30.0  # seconds to write a checkpoint, as Slurm gives


class Termination:
    def __init__(self, job: Family) -> None:
        self._job = job
        self._kill_at = time.monotonic() + GRACE
        self._members: set[tuple[int, int]] = set()  # remembered, since some are known only by their parents
        self._send(signal.SIGTERM)
        self._send(signal.SIGCONT)

    def hurry(self) -> None:
        self._kill_at = 0.0

    def is_over(self) -> bool:
        """Ask until it is."""
        self._send(signal.SIGKILL if time.monotonic() >= self._kill_at else 0)
        return not self._members

    def finish(self) -> None:
        while not self.is_over():
            time.sleep(0.1)

    def _send(self, number: int) -> None:
        known = self._members | {(member.pid, member.born) for member in self._job.members()}
        self._members = set()
        for pid, born in sorted(known, key=lambda member: member[::-1]):  # parents first, so that none restarts a child
            with suppress(ProcessLookupError, PermissionError):
                if vitals(pid, born):
                    os.kill(pid, number)
                    self._members.add((pid, born))

"""The process that starts detached and listed jobs, cancels them when asked, and records how they end."""

import errno
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from hotlap.gpus import history
from hotlap.gpus.attempts import INTERRUPTS, Attempt
from hotlap.gpus.history import JobRecord
from hotlap.gpus.progress import say

_PERIOD = 0.1


class Watcher:
    def __init__(self) -> None:
        self.active: list[Attempt] = []
        self.interrupts = 0
        self._unsaved: dict[str, JobRecord] = {}
        self._has_warned = False

    @contextmanager
    def heeding_signals(self) -> Iterator[None]:
        """The first Ctrl-C or `kill` cancels the jobs, and the second kills them. One that is ignored stays so."""
        before = {number: signal.getsignal(number) for number in INTERRUPTS}
        for number, handler in before.items():
            if handler is not signal.SIG_IGN:
                signal.signal(number, self._count_interrupt)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _count_interrupt(self, *_: object) -> None:
        self.interrupts += 1

    def note(self, record: JobRecord) -> None:
        """Store the record. If the disk is full, that is tried again later."""
        self._unsaved[record.id] = record
        self._save()

    def add(self, attempt: Attempt) -> None:
        self.active.append(attempt)
        self.note(attempt.record)

    def sleep(self) -> None:
        time.sleep(_PERIOD)

    def poll(self) -> list[JobRecord]:
        """The records that have changed."""
        changed = []
        for attempt in self.active:
            before = replace(attempt.record)
            attempt.poll()
            if not attempt.record.has_ended and (self.interrupts or history.is_cancelled(before.id)):
                attempt.cancel(at_once=self.interrupts > 1)
            if attempt.record != before:
                changed.append(attempt.record)
                self._unsaved[before.id] = attempt.record
        self.active = [attempt for attempt in self.active if not attempt.record.has_ended]
        self._save()
        return changed

    def finish(self) -> None:
        """Wait for the active jobs, and until a full disk has taken their records."""
        while self.active or (self._unsaved and not self.interrupts):
            self.sleep()
            self.poll()

    def _save(self) -> None:
        for record in list(self._unsaved.values()):
            try:
                history.save(record)
            except OSError as error:
                if not self._has_warned:
                    say(f"warning: can't write in {history.home()} ({error.strerror}), so `hotlap jobs` is out of date")
                self._has_warned = True
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    return
            del self._unsaved[record.id]

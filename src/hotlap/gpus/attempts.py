"""One run of a detached or listed job, as its watcher sees it. Each keeps its job's record up to date."""

import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Protocol

from hotlap.errors import HotlapError, describe
from hotlap.gpus import unwatched
from hotlap.gpus.command import shell
from hotlap.gpus.family import identity
from hotlap.gpus.history import JobRecord, State
from hotlap.gpus.slurm import SlurmJob, SlurmOptions
from hotlap.gpus.termination import Termination

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Attempt(Protocol):
    record: JobRecord

    def poll(self) -> None: ...

    def cancel(self, at_once: bool = False) -> None: ...


class LocalAttempt:
    """A child that waits in the queue, and then becomes the job."""

    def __init__(self, record: JobRecord, become: Callable[[int], NoReturn]) -> None:
        """`become` gets a descriptor for news: a line with its entry's name at the start, and one if time is up."""
        self.record = record
        self._said = b""
        self._status: int | None = None
        self._termination: Termination | None = None
        self._news, report = os.pipe()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # While it is ignored, a child's status is thrown away.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)  # until the child has shed the watcher's handlers
        try:
            self._pid = os.fork()
            if self._pid == 0:
                _as_child(become, report, mask)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.close(report)
        os.set_blocking(self._news, False)
        record.pid, record.born = identity(self._pid)
        record.state = State.WAITING

    def poll(self) -> None:
        if self._status is None:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                self._status = code if code >= 0 else 128 - code
        with suppress(BlockingIOError):
            self._said += os.read(self._news, 4096)
        news = self._said.splitlines()
        if news and self.record.started is None:
            self.record.entry = news[0].decode() or None
            self.record.start()
        if (self._termination and not self._termination.is_over()) or self._status is None:
            return
        os.close(self._news)
        if self._termination:
            self.record.end(State.CANCELLED, self._status)
        elif len(news) > 1:
            self.record.end(State.TIMED_OUT, self._status)
        else:
            self.record.end(State.FAILED if self._status else State.SUCCEEDED, self._status)

    def cancel(self, at_once: bool = False) -> None:
        assert self.record.family
        self._termination = self._termination or Termination(self.record.family)
        if at_once:
            self._termination.hurry()


class SlurmAttempt:
    def __init__(self, record: JobRecord, gpus: int, options: SlurmOptions) -> None:
        self.record = record
        self._cancelled = False
        log = Path(record.log)
        self._folder = unwatched.folder_for(log)
        self._folder.mkdir()
        self._job = SlurmJob([shell(), "-c", "--", record.command], gpus, options, self._folder, log)
        unwatched.leave_note(self._folder, record.command, self._job.submission)
        record.state = State.WAITING

    def poll(self) -> None:
        status = self._job.poll()
        if self.record.started is None and self._job.has_started:
            self.record.start()
        if status is None:
            return
        if status:
            with suppress(OSError), Path(self.record.log).open("a") as log:
                log.write(f"hotlap: {self._job.ending}\n")
        shutil.rmtree(self._folder, ignore_errors=True)
        failure = State.CANCELLED if self._cancelled else State.FAILED
        self.record.end(failure if status else State.SUCCEEDED, status)

    def cancel(self, at_once: bool = False) -> None:
        if not self._cancelled:
            self._job.cancel()
        self._cancelled = True
        if at_once:
            self.record.end(State.CANCELLED, None)


def _as_child(become: Callable[[int], NoReturn], report: int, mask: Iterable[int]) -> NoReturn:
    """Whatever happens, it must not return into the watcher's code."""
    try:
        os.setsid()
        for number in INTERRUPTS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        become(report)
    except (HotlapError, OSError) as error:
        print(f"error: {describe(error)}", file=sys.stderr, flush=True)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)

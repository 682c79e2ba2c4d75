"""`hotlap grab --jobs`: running a list of commands, here or on Slurm."""

import os
import shlex
import sys
import time
from collections import Counter, deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from hotlap.errors import HotlapError, describe
from hotlap.gpus import background, history, joblist, launch, unwatched
from hotlap.gpus.allocation import pointing_at
from hotlap.gpus.attempts import Attempt, LocalAttempt, SlurmAttempt
from hotlap.gpus.command import Command, refuse_ending_tmux, shell
from hotlap.gpus.history import JobRecord, State
from hotlap.gpus.progress import say
from hotlap.gpus.request import Request
from hotlap.gpus.slurm import SlurmOptions, require_slurm
from hotlap.gpus.text import plain
from hotlap.gpus.waiter import check_request, join, wait
from hotlap.gpus.watcher import Watcher

_ON_SLURM = 32  # jobs at once, unless --parallel says otherwise: each asks the controller for its state


@dataclass(frozen=True)
class ListOptions:
    path: Path
    logs: Path | None
    parallel: int | None
    resume: bool
    detach: bool
    slurm: SlurmOptions | None


class _Local:
    """Starts jobs on this machine. Only one is in the queue at a time, so other people's requests get their turns."""

    def __init__(self, request: Request, options: ListOptions) -> None:
        self._request = request
        self._lanes: dict[tuple[str, ...], JobRecord | None] = {}  # GPUs that need no queue, and who has them
        self.most = options.parallel or sys.maxsize
        if names := launch.already_given(request, options.detach):
            starts = range(0, len(names) - request.count + 1, request.count)
            self._lanes = {tuple(names[start : start + request.count]): None for start in starts}
            self.most = min(self.most, len(self._lanes))
        else:
            check_request(request)

    def has_room(self, active: list[Attempt]) -> bool:
        return len(active) < self.most and all(attempt.record.state is State.RUNNING for attempt in active)

    def start(self, record: JobRecord, lock: int) -> Attempt:
        lane = next((lane for lane, user in self._lanes.items() if user is None or user.has_ended), None)
        if lane:
            self._lanes[lane] = record
        return LocalAttempt(record, partial(self._become, record, lane, lock))

    def _become(self, record: JobRecord, lane: tuple[str, ...] | None, lock: int, report: int) -> NoReturn:
        command = Command(shell(), [shell(), "-c", "--", record.command])
        log = background.open_log(Path(record.log))
        if lane:
            background.redirect(log)
            os.write(report, b"\n")
            launch.become(command, pointing_at(list(lane)), [lock])
        try:
            with join(self._request, record.command) as ticket:
                _, variables = wait(self._request, ticket, redraw=False)
                background.redirect(log)
                launch.start(command, self._request, ticket, variables, report, [lock])
        except (HotlapError, OSError) as error:
            if not os.path.sameopenfile(log, 2):  # Until the job starts, its errors go to the list's output.
                _append(record.log, f"error: {describe(error)}")
            raise


class _OnSlurm:
    def __init__(self, request: Request, options: ListOptions, slurm: SlurmOptions) -> None:
        require_slurm()
        self._count = request.count
        self._slurm = slurm
        self.most = options.parallel or _ON_SLURM

    def has_room(self, active: list[Attempt]) -> bool:
        return len(active) < self.most

    def start(self, record: JobRecord, lock: int) -> Attempt:
        return SlurmAttempt(record, self._count, self._slurm)


def run_list(request: Request, options: ListOptions) -> NoReturn:
    commands = joblist.read(options.path)
    executor = _OnSlurm(request, options, options.slurm) if options.slurm else _Local(request, options)
    if request.max_time:
        refuse_ending_tmux("\n".join(commands.values()))
    for warning in joblist.check(commands, str(options.path), programs=options.slurm is None):
        say(f"warning: {warning}")
    logs = options.logs or joblist.default_logs(options.path)
    successes = joblist.Successes(logs)
    unwatched.settle(logs, successes)
    left = successes.missing(commands) if options.resume else commands
    folder = logs / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    try:
        folder.mkdir()
        if not options.resume:
            successes.forget(commands)
    except OSError as error:
        raise HotlapError(f"can't keep logs in {folder} ({error.strerror}): name another with --log") from None
    announce = background.detach(folder / "list.log") if options.detach else None

    own = JobRecord(str(os.getpid()), f"--jobs {shlex.quote(str(options.path))}", str(folder.absolute() / "list.log"))
    own.start()
    jobs = [JobRecord(f"{own.id}.{line}", text, str(folder.absolute() / f"{line}.log")) for line, text in left.items()]
    history.make_room(own.id)
    run = _Run(own, jobs, successes, executor, options.detach)
    with run.watcher.heeding_signals():
        for record in (own, *jobs):
            run.watcher.note(record)
        if announce:
            announce(own.id)
        run.tell(f"list {own.id}: {len(jobs)} to run, with the logs in {folder}")
        run.work()
        run.conclude(earlier=len(commands) - len(left))
    sys.exit(own.status)


class _Run:
    def __init__(
        self,
        own: JobRecord,
        jobs: list[JobRecord],
        successes: joblist.Successes,
        executor: _Local | _OnSlurm,
        detached: bool,
    ) -> None:
        self.watcher = Watcher()
        self._own = own
        self._jobs = jobs
        self._successes = successes
        self._executor = executor
        self._detached = detached

    def work(self) -> None:
        pending = deque(self._jobs)
        while pending or self.watcher.active:
            if pending and (self._is_cancelled() or history.is_cancelled(pending[0].id)):
                record = pending.popleft()
                record.end(State.CANCELLED, None)
                self.watcher.note(record)
                continue
            if pending and self._executor.has_room(self.watcher.active):
                self._start(pending)
            else:
                self.watcher.sleep()
            for record in self.watcher.poll():
                self._follow(record)

    def _is_cancelled(self) -> bool:
        return self.watcher.interrupts > 0 or history.is_cancelled(self._own.id)

    def _start(self, pending: deque[JobRecord]) -> None:
        record = pending.popleft()
        try:
            self.watcher.add(self._executor.start(record, self._successes.descriptor))
        except (HotlapError, OSError) as error:
            self.tell(f"job {record.id} could not be started: {error}")
            _append(record.log, f"error: {describe(error)}")
            record.end(State.FAILED, None)
            self.watcher.note(record)
            while pending and record is self._jobs[0]:  # The cause is in the options, so the others would fail too.
                pending[0].end(State.CANCELLED, None)
                self.watcher.note(pending.popleft())

    def _follow(self, record: JobRecord) -> None:
        if record.state is State.SUCCEEDED:
            try:
                self._successes.add(record.command)
            except OSError as error:
                self.tell(
                    f"warning: --resume will run job {record.id} again, since its success can't be noted: {error}"
                )
        self.tell(f"job {record.id} {record.outcome}: {plain(record.command, 60)}")

    def conclude(self, earlier: int) -> None:
        counts = Counter(record.state for record in self._jobs)
        parts = [f"{counts[State.SUCCEEDED]} of {len(self._jobs)} succeeded"]
        parts += [f"{count} {state}" for state, count in counts.items() if state is not State.SUCCEEDED]
        parts += [f"{earlier} had succeeded before"] if earlier else []
        lines = [
            f"{record.id} {record.outcome}: {plain(record.command, 60)} ({plain(os.path.relpath(record.log), 999)})"
            for record in self._jobs
            if record.state is not State.SUCCEEDED and (record.started or record.state is State.FAILED)
        ]
        summary = "\n".join([*lines, ", ".join(parts)])
        self._log(summary)
        with suppress(OSError):  # The terminal may be gone, or the disk full.
            print(summary, flush=True)
        if self._is_cancelled():
            self._own.end(State.CANCELLED, 130)
        elif counts[State.SUCCEEDED] < len(self._jobs):
            self._own.end(State.FAILED, 1)
        else:
            self._own.end(State.SUCCEEDED, 0)
        self.watcher.note(self._own)
        self.watcher.finish()

    def tell(self, message: str) -> None:
        message = f"{time.strftime('%F %T')} {message}"
        self._log(f"hotlap: {message}")
        try:
            say(message)
        except OSError:  # The connection has dropped, which ends a list that is not detached.
            self.watcher.interrupts = self.watcher.interrupts or 1

    def _log(self, text: str) -> None:
        if not self._detached:  # A detached list's output goes to its log already.
            _append(self._own.log, text)


def _append(log: str, text: str) -> None:
    """For text that is also shown elsewhere, so a full disk may lose it."""
    with suppress(OSError), Path(log).open("a", errors="replace") as file:
        file.write(text + "\n")

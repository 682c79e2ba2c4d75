"""Going into the background, where a logout can't reach."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from hotlap.errors import HotlapError
from hotlap.gpus.progress import say


def open_log(path: Path) -> int:
    try:
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise HotlapError(f"can't write the log {path} ({error.strerror}): name another with --log") from None


def redirect(log: int) -> None:
    """Standard output and error go to the log, and standard input is empty."""
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in ((nothing, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    os.close(nothing)


def detach(log: Path) -> Callable[[str], None]:
    """Return in a child. The parent stays until the child gives a job's id to the result, and prints it."""
    output = open_log(log)
    listening, speaking = os.pipe()
    if os.fork():
        os.close(speaking)
        job_id = os.read(listening, 64).decode()
        if job_id:
            say(f"job {job_id} is in the background, with the log in {log}; to cancel: hotlap cancel {job_id}")
            print(job_id, flush=True)
        else:
            print(f"error: the job could not be started: see {log}", file=sys.stderr, flush=True)
        os._exit(0 if job_id else 1)  # without cleaning up: what it had is the child's now
    os.setsid()
    redirect(output)
    os.close(output)
    os.close(listening)

    def announce(job_id: str) -> None:
        os.write(speaking, job_id.encode())
        os.close(speaking)

    return announce

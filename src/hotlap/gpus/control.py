"""Following, awaiting and cancelling a job from another process than its watcher."""

import shutil
import time
from pathlib import Path
from typing import BinaryIO

from hotlap.errors import HotlapError
from hotlap.gpus import history
from hotlap.gpus.family import vitals
from hotlap.gpus.history import JobRecord, State
from hotlap.gpus.termination import Termination

_PERIOD = 0.1


def wait_for(job_id: str) -> JobRecord:
    while not (record := history.find(job_id)).has_ended:
        time.sleep(_PERIOD)
    return record


def copy_log(job_id: str, output: BinaryIO, follow: bool) -> None:
    position = 0
    while True:
        record = history.find(job_id)  # first, so that the last copy comes after the end
        try:
            with Path(record.log).open("rb") as log:
                log.seek(position)
                shutil.copyfileobj(log, output)
                output.flush()
                position = log.tell()
        except BrokenPipeError:
            raise
        except OSError as error:
            if record.started or not isinstance(error, FileNotFoundError):
                raise HotlapError(f"can't read the log {record.log} ({error.strerror}): was it moved?") from None
        if record.has_ended or not follow:
            return
        time.sleep(_PERIOD)


def cancel(job_id: str) -> bool:
    """Return once it has ended. False if it had already."""
    known = history.with_listed(job_id)
    records = [record for record in known if not record.has_ended]
    if not records and any(record.state is State.LOST for record in known):
        raise HotlapError(
            f"job {job_id} is lost, because the process that watched it was killed: "
            "see `hotlap status`, or on Slurm `squeue --me`, for what may still run"
        )
    if not records:
        return False
    for record in records:
        history.ask_to_cancel(record.id)
    while not all(record.has_ended for record in records):
        watcher = vitals(records[0].watcher, records[0].watcher_born)
        if watcher is None or watcher.stopped:  # Nobody will read the request.
            terminations = [Termination(record.family) for record in records if record.family and not record.has_ended]
            for termination in terminations:
                termination.finish()
            break
        time.sleep(_PERIOD)
        records = history.with_listed(job_id)
    return True

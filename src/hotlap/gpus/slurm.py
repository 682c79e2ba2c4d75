"""Slurm: the GPUs of an allocation that we are in, and commands that run as jobs of their own."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotlap.errors import HotlapError
from hotlap.gpus.progress import say
from hotlap.gpus.request import VISIBLE
from hotlap.gpus.text import counted, plain

_LOOK_SECONDS = 2.0  # between questions to the controller, which everyone shares
_LATE_FILES_SECONDS = 6.0  # A shared file system may show a job's last files after the job has gone.
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


def allocation() -> list[str] | None:
    """The names by which CUDA knows the GPUs that Slurm gave this process, if it gave any."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    if os.environ.get(VISIBLE):
        return os.environ[VISIBLE].split(",")
    given = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    return [str(index) for index in range(given.count(",") + 1)] if given else None


def allocated(count: int) -> list[str] | None:
    """The first `count` GPUs of the allocation that we are in. Nobody else can take them, so nothing is held."""
    names = allocation()
    if names is not None and count > len(names):
        raise HotlapError(f"asked for {counted(count)}, but Slurm gave this job {len(names)}: ask Slurm for more")
    return names and names[:count]


@dataclass(frozen=True)
class SlurmOptions:
    sbatch: dict[str, str | bool]

    @classmethod
    def parse(cls, partition: str | None, limit: str | None, extra: Sequence[str]) -> "SlurmOptions":
        sbatch: dict[str, str | bool] = {}
        words = [*extra, *(f"{k}={v}" for k, v in (("partition", partition), ("time", limit)) if v is not None)]
        for word in words:
            match = re.fullmatch(r"(?:--)?([a-z][a-z_-]+)(?:=([^\x00-\x1f]+))?", word)
            if match is None:
                raise HotlapError(f'--sbatch "{plain(word)}": expected one long option, like "mem=64G" or "exclusive"')
            sbatch[match[1].replace("-", "_")] = match[2] or True
        return cls(sbatch)


class SlurmJob:
    """A command on one node. `folder` is a new one, on a file system that the nodes share."""

    def __init__(self, command: Sequence[str], gpus: int, options: SlurmOptions, folder: Path) -> None:
        self.folder, self.ending = folder, ""
        self._relayed = {"stdout": 0, "stderr": 0}
        self._next_look, self._state = 0.0, ""
        self._gone_at: float | None = None
        self._job = _submit(list(command), gpus, options, folder)
        say(f"submitted Slurm job {self._job.job_id}")

    def poll(self) -> int | None:
        """Pass on new output. Return the exit status once the job has ended; `ending` then says how."""
        status = self.folder / "status"
        code = int(status.read_text()) if status.exists() else 1 if self._is_gone() else None
        self._relay()
        if code is not None and not self.ending:
            self.ending = f"Slurm job {self._job.job_id} ended with status {code}"
        return code

    def cancel(self) -> None:
        if not (self.folder / "status").exists():
            subprocess.run(["scancel", self._job.job_id], check=False, capture_output=True)

    def _is_gone(self) -> bool:
        if self._gone_at is None and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            # submitit asks sacct, which not every cluster has.
            command = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={self._job.job_id}"]
            answer = subprocess.run(command, check=False, capture_output=True, text=True)
            state = answer.stdout.strip()
            if state in _ENDED or "Invalid job id" in answer.stderr or not (state or answer.returncode):
                self._gone_at, self._state = time.monotonic(), state or "gone"
        if self._gone_at is None or time.monotonic() < self._gone_at + _LATE_FILES_SECONDS:
            return False
        self.ending = f"Slurm job {self._job.job_id} ended early ({self._state})"
        if lines := (self._job.stderr() or "").strip().splitlines():
            self.ending += f": {plain(lines[-1])}"
        return True

    def _relay(self) -> None:
        for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            with suppress(FileNotFoundError), (self.folder / name).open("rb") as file:
                file.seek(self._relayed[name])
                stream.flush()
                shutil.copyfileobj(file, stream.buffer)
                stream.buffer.flush()
                self._relayed[name] = file.tell()


def _submit(command: list[str], gpus: int, options: SlurmOptions, folder: Path) -> Any:
    try:
        import submitit
    except ImportError:
        raise HotlapError("--executor slurm needs submitit: pip install submitit") from None
    if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise HotlapError("--executor slurm: Slurm's commands are not on PATH, so run it on the cluster's login node")
    sbatch = dict(options.sbatch)
    if gpus and not {"gres", "gpus", "gpus_per_node"} & set(sbatch):
        sbatch["gres"] = f"gpu:{gpus}"
    executor = submitit.SlurmExecutor(folder, python=f"{shlex.quote(sys.executable)} -P")
    # Without these, submitit sets a limit of five minutes, and ends the job 90 s before any limit.
    executor.update_parameters(job_name="hotlap", time=None, signal_delay_s=0, additional_parameters=sbatch)
    try:
        with submitit.helpers.clean_env() if "SLURM_JOB_ID" in os.environ else nullcontext():
            return executor.submit(_on_the_node, command, folder.resolve())
    except submitit.core.utils.FailedJobError as error:
        lines = [line for line in str(error).splitlines() if line.strip()]
        raise HotlapError(f"Slurm refused the job, so check its options: {plain(' '.join(lines), 400)}") from None


def _on_the_node(command: list[str], folder: Path) -> None:
    with (folder / "stdout").open("wb") as stdout, (folder / "stderr").open("wb") as stderr:
        ended = []  # Slurm signals the command too, which may take its time to stop.
        signal.signal(signal.SIGTERM, lambda *_: ended.append(True))
        try:
            code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
        except OSError as error:
            stderr.write(f"error: can't run {plain(command[0])} on the node: {error.strerror}\n".encode())
            code = 127
    if not ended:
        (folder / "draft").write_text(str(code if code >= 0 else 128 - code))
        (folder / "draft").replace(folder / "status")

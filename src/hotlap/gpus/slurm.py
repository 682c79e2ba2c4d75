"""Commands that run as Slurm jobs."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hotlap.errors import HotlapError
from hotlap.gpus.family import RESERVATION
from hotlap.gpus.progress import say
from hotlap.gpus.request import VISIBLE
from hotlap.gpus.text import plain

_LOOK_SECONDS = 2.0  # between questions to the controller, which everyone shares
LATE_FILES_SECONDS = 75.0  # NFS may hide a new file for 60 s.
_RAN_TO_ITS_END = {"COMPLETED", "FAILED", "gone"}
_CUT_SHORT = {"BOOT_FAIL", "CANCELLED", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
ENDED = _RAN_TO_ITS_END | _CUT_SHORT
_GPU_OPTIONS = {"gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"}
_REFUSED = {
    "array": "would run the command several times",
    "test-only": "would run nothing",
    "wait": "is what hotlap does itself",
    "wrap": "would replace the command",
}
_SETTINGS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_HINT")  # not of one job
_RANKS = ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")

# Slurm runs a batch script once, however many tasks the job has. A requeued job adds to the first run's output.
_SCRIPT = """#!/bin/bash
#SBATCH --job-name=hotlap
folder=$1
shift
rm -f "$folder/status"
trap 'cut_short=yes' TERM
(exec -- "$@") </dev/null >>"$folder/stdout" 2>>"$folder/stderr"
status=$?
[ -n "$cut_short" ] || { echo $status >"$folder/draft" && mv "$folder/draft" "$folder/status"; }
exit $status
"""


@dataclass(frozen=True)
class SlurmOptions:
    sbatch: dict[str, str | None]

    @classmethod
    def parse(cls, partition: str | None, limit: str | None, extra: Sequence[str]) -> "SlurmOptions":
        sbatch: dict[str, str | None] = {}
        words = [*extra, *(f"{k}={v}" for k, v in (("partition", partition), ("time", limit)) if v is not None)]
        for word in words:
            match = re.fullmatch(r"(?:--)?([a-z][a-z_-]+)(?:=([^\x00-\x1f]+))?", word)
            if match is None:
                raise HotlapError(f'--sbatch "{plain(word)}": expected one long option, like "mem=64G" or "exclusive"')
            name = match[1].replace("_", "-")
            if name in _REFUSED:
                raise HotlapError(f"--sbatch {name} {_REFUSED[name]}: leave it out")
            sbatch[name] = match[2]
        return cls(sbatch)


@dataclass(frozen=True)
class Submission:
    """How Slurm knows a job."""

    id: str
    cluster: str  # empty for the default one

    @property
    def options(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []

    def state(self) -> str | None:
        """It is "gone" once Slurm has forgotten the job, and None if Slurm does not answer."""
        # Not sacct, which some clusters lack.
        answer = _ask("squeue", *self.options, "--noheader", "--states=all", "--format=%T", f"--jobs={self.id}")
        states = [line.strip() for line in answer.stdout.splitlines() if line.strip() and "CLUSTER:" not in line]
        if states:
            return states[0]
        return "gone" if answer.returncode == 0 or "Invalid job id" in answer.stderr else None


class SlurmJob:
    """A command that runs once. `folder` is a new one, on a file system that the nodes share."""

    def __init__(
        self, command: Sequence[str], gpus: int, options: SlurmOptions, folder: Path, log: Path | None = None
    ) -> None:
        """The job's output goes to `log`, or else to this process's own."""
        self.folder = folder
        self._log = log
        self.ending = ""
        self._relayed = {"stdout": 0, "stderr": 0}
        self._state = ""
        self._next_look = 0.0
        self._ended_at: float | None = None
        self.submission = _submit(command, gpus, options, folder.resolve())
        say(f"submitted Slurm job {self.submission.id}")

    def poll(self) -> int | None:
        """Pass on new output. Return the exit status once the job has ended; `ending` then says how."""
        code = self._outcome()
        self._relay()
        return code

    @property
    def has_started(self) -> bool:
        return self._state == "RUNNING" or (self.folder / "stdout").exists()

    def cancel(self) -> None:
        if not self.ending:
            _ask("scancel", *self.submission.options, self.submission.id)

    def _outcome(self) -> int | None:
        """Only Slurm knows whether a command that has ended will be run again."""
        now = time.monotonic()
        if now >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            self._look()
        if self._state not in ENDED:
            self._ended_at = None
            return None
        if self._ended_at is None:
            self._ended_at = now
        if self._state in _CUT_SHORT:
            if now < self._ended_at + 2 * _LOOK_SECONDS:  # A job may show such a state just before it is requeued.
                return None
        elif (code := exit_status(self.folder)) is not None:
            self.ending = f"Slurm job {self.submission.id} ended with status {code}"
            return code
        elif now < self._ended_at + LATE_FILES_SECONDS:
            return None
        self.ending = f"Slurm job {self.submission.id} ended early ({self._state}){self._last_words()}"
        return exit_status(self.folder) or 1

    def _look(self) -> None:
        state = self.submission.state()
        if state and not (state == "gone" and self._state in _CUT_SHORT):
            self._state = state

    def _last_words(self) -> str:
        with suppress(OSError, IndexError):
            return ": " + plain((self.folder / "slurm.log").read_text(errors="replace").strip().splitlines()[-1])
        return ": check that the nodes share this folder" if self._state in _RAN_TO_ITS_END else ""

    def _relay(self) -> None:
        for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            # A log on a full disk gets the output at a later look.
            with suppress(OSError if self._log else FileNotFoundError), (self.folder / name).open("rb") as file:
                file.seek(self._relayed[name])
                if self._log:
                    with self._log.open("ab") as log:
                        shutil.copyfileobj(file, log)
                else:
                    stream.flush()
                    shutil.copyfileobj(file, stream.buffer)
                    stream.buffer.flush()
                self._relayed[name] = file.tell()


def exit_status(folder: Path) -> int | None:
    """Of the command of the job with this folder, if it ran to its end."""
    with suppress(OSError):  # A change to the folder makes NFS forget which files were missing.
        (folder / "probe").touch()
        (folder / "probe").unlink()
    with suppress(OSError, ValueError):
        return int((folder / "status").read_text())
    return None


def require_slurm() -> None:
    if not all(map(shutil.which, ("sbatch", "squeue", "scancel"))):
        raise HotlapError("--executor slurm: Slurm's commands are not on PATH, so run it on the cluster's login node")


def _submit(command: Sequence[str], gpus: int, options: SlurmOptions, folder: Path) -> Submission:
    """Options go on the command line, where they outrank SBATCH_* variables."""
    require_slurm()
    sbatch = dict(options.sbatch)
    if gpus and _GPU_OPTIONS.isdisjoint(sbatch):
        sbatch["gres"] = f"gpu:{gpus}"
    if "SBATCH_OUTPUT" not in os.environ:
        sbatch.setdefault("output", str(folder / "slurm.log").replace("%", "%%"))
    words = [f"--{name}" if value is None else f"--{name}={value}" for name, value in sbatch.items()]
    script = folder / "job.sh"
    try:
        script.write_text(_SCRIPT)
    except OSError as error:
        raise HotlapError(f"cannot write {script} ({error.strerror}): run it in another folder") from None
    # --parsable comes last, so that an option that lacks its value can't take the script for one.
    answer = _run(["sbatch", *words, "--parsable", str(script), str(folder), *command], _job_environment())
    said = plain(" ".join(answer.stderr.split()), 400)
    match = re.search(r"^(?:Submitted batch job )?([0-9]+)(?:(?:;| on cluster )(\S+))?$", answer.stdout, re.MULTILINE)
    if answer.returncode or match is None:
        raise HotlapError(f"Slurm refused the job, so check its options: {said}")
    if said:
        say(said)
    return Submission(match[1], match[2] or "")


def _job_environment() -> dict[str, str]:
    """Without what describes the job that this runs in, if there is one: the new job would take it for its own."""
    dropped = {"SBATCH_ARRAY_INX", "SBATCH_WAIT", RESERVATION}
    if "SLURM_JOB_ID" in os.environ:
        dropped |= {name for name in os.environ if name.startswith(("SLURM_", "SLURMD_", "SRUN_"))} - set(_SETTINGS)
        dropped |= {VISIBLE, *_RANKS}
    return {name: value for name, value in os.environ.items() if name not in dropped}


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    """Without the user's filters, which would hide the job."""
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    return _run(command, unfiltered)


def _run(command: Sequence[str], environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")

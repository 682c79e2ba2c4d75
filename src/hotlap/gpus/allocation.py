"""The GPUs that this process has without queueing: those of the Slurm job, or the `--memory` job, that it runs in."""

import os

from hotlap.errors import HotlapError
from hotlap.gpus.family import RESERVATION
from hotlap.gpus.nvml import Driver
from hotlap.gpus.queue import nearest_queue
from hotlap.gpus.request import ORDER, VISIBLE
from hotlap.gpus.text import counted, plain


def allocation() -> list[str] | None:
    """The names by which CUDA knows the job's GPUs. None outside such a job."""
    if "SLURM_JOB_ID" not in os.environ:
        return _shared_cards()
    if VISIBLE in os.environ:
        return [name for name in os.environ[VISIBLE].split(",") if name not in ("", "-1", "NoDevFiles")]
    given = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")
    if not given:
        return []
    names = given.split(",")
    # Slurm numbers the node's cards. Where it hides the others from the job, CUDA counts what is left from 0.
    with Driver() as driver:
        return [str(index) for index in range(len(names))] if driver.count == len(names) else names


def allocated(count: int) -> list[str] | None:
    """All the job's GPUs, if they are enough."""
    names = allocation()
    if names is None or count <= len(names):
        return names
    if "SLURM_JOB_ID" not in os.environ:
        raise HotlapError(f"asked for {counted(count)}, but the job that this runs in has {len(names)}: ask for fewer")
    if not names and VISIBLE in os.environ:
        raise HotlapError(
            f'{VISIBLE}="{plain(os.environ[VISIBLE])}" hides every GPU from this Slurm job: '
            "unset it, or ask Slurm for GPUs with --gres"
        )
    unmanaged = "" if names else ", or unset SLURM_JOB_ID if this cluster does not hand out GPUs"
    raise HotlapError(
        f"asked for {counted(count)}, but Slurm gave this job {len(names) or 'none'}: "
        f"ask Slurm for --gres=gpu:{count}{unmanaged}"
    )


def pointing_at(names: list[str]) -> dict[str, str]:
    """The variables that give a command these GPUs of the allocation."""
    order = {} if VISIBLE in os.environ else {ORDER: "PCI_BUS_ID"}
    return {VISIBLE: ",".join(names), **order}


def _shared_cards() -> list[str] | None:
    """A request inside such a job can't wait for its cards to empty, since other jobs are on them."""
    if RESERVATION not in os.environ:
        return None
    with nearest_queue() as queue:
        if queue.job is None or not queue.job.record.memory:
            return None
        return list(filter(None, os.environ.get(VISIBLE, ",".join(queue.job.record.cards)).split(",")))

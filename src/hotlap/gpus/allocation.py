"""The GPUs of the Slurm job that this process runs in. Nobody else can take them, so nothing is queued or held."""

import os

from hotlap.errors import HotlapError
from hotlap.gpus.nvml import Driver
from hotlap.gpus.request import ORDER, VISIBLE
from hotlap.gpus.text import counted, plain


def allocation() -> list[str] | None:
    """The names by which CUDA knows the job's GPUs. None outside Slurm."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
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
    if not names and VISIBLE in os.environ:
        raise HotlapError(
            f'{VISIBLE}="{plain(os.environ[VISIBLE])}" hides every GPU from this Slurm job: '
            "unset it, or ask Slurm for GPUs with --gres"
        )
    raise HotlapError(
        f"asked for {counted(count)}, but Slurm gave this job {len(names) or 'none'}: ask Slurm for --gres=gpu:{count}"
    )


def pointing_at(names: list[str]) -> dict[str, str]:
    """The variables that give a command these GPUs of the allocation."""
    order = {} if VISIBLE in os.environ else {ORDER: "PCI_BUS_ID"}
    return {VISIBLE: ",".join(names), **order}

"""`hotlap grab`."""

from pathlib import Path
from typing import Annotated

import typer

from hotlap.cli import options
from hotlap.errors import HotlapError


def grab(
    command: Annotated[
        list[str] | None, typer.Argument(metavar="COMMAND", help="What to run, after --.", show_default=False)
    ] = None,
    n: Annotated[int, typer.Option("--n", "-n", metavar="COUNT", help="How many GPUs.")] = 1,
    gpus: Annotated[
        str | None, typer.Option("--gpus", metavar="LIST", help="Choose only among these, like 0,2,5.")
    ] = None,
    min_memory: Annotated[
        str | None, typer.Option("--min_memory", metavar="SIZE", help="Choose only cards this large, like 40GB.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option("--memory", metavar="SIZE", help="Share cards, needing this much of each, like 20GB.")
    ] = None,
    max_used: Annotated[
        str, typer.Option("--max_used", metavar="SIZE", help="A card is busy once this much is in use.")
    ] = "100MiB",
    timeout: Annotated[
        str | None, typer.Option("--timeout", metavar="TIME", help="Give up after this long, like 90, 10m or 2h.")
    ] = None,
    interval: Annotated[str, typer.Option("--interval", metavar="TIME", help="Time between looks.")] = "0.5s",
    max_hold: Annotated[
        str, typer.Option("--max_hold", metavar="TIME", help="Release an incomplete set for a while after this long.")
    ] = "1h",
    otime: Annotated[
        str, typer.Option("--otime", metavar="TIME", help="Keep the whole set held this long before starting.")
    ] = "0",
    spath: Annotated[
        Path | None,
        typer.Option("--spath", metavar="SCRIPT", help="Run this script, with the count as its one argument."),
    ] = None,
    uuids: Annotated[bool, typer.Option("--uuids", help="Name the GPUs by UUID, not by index.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Wait and run in the background, past a logout.")] = False,
    log: Annotated[
        Path | None, typer.Option("--log", metavar="PATH", help="The file for --detach, or the folder for --jobs.")
    ] = None,
    max_time: Annotated[
        str | None, typer.Option("--max_time", metavar="TIME", help="End the job once it has run this long.")
    ] = None,
    jobs: Annotated[
        Path | None, typer.Option("--jobs", metavar="FILE", help="Run each line of this file as a job of its own.")
    ] = None,
    parallel: Annotated[
        int | None, typer.Option("--parallel", min=1, metavar="COUNT", help="Run at most this many of --jobs at once.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Run only those of --jobs that have not succeeded.")] = False,
    executor: options.ExecutorOption = options.Executor.local,
    partition: options.Partition = None,
    time: options.Time = None,
    sbatch: options.Sbatch = None,
) -> None:
    """Wait for free GPUs, then run a command on them.

    \b
    Example: hotlap grab --n 3 -- python train.py
    """
    options.require_linux("grab")
    from hotlap.gpus.launch import run, run_on_slurm
    from hotlap.gpus.lists import ListOptions, run_list
    from hotlap.gpus.request import parse_request

    request = parse_request(
        "--",
        n=n,
        gpus=gpus,
        min_memory=min_memory,
        max_used=max_used,
        timeout=timeout,
        interval=interval,
        max_hold=max_hold,
        otime=otime,
        uuids=uuids,
        max_time=max_time,
        memory=memory,
    )
    slurm = options.parse_slurm(executor, partition, time, sbatch)
    if slurm and (
        gpus or min_memory or memory or timeout or uuids or request.otime or max_time or (detach and not jobs)
    ):
        raise HotlapError(
            "Slurm chooses the GPUs and does the waiting: leave out --gpus, --min_memory, --memory, --timeout, "
            "--otime, --uuids, --max_time and (without --jobs) --detach, and use --partition, --time or --sbatch"
        )
    if jobs:
        if command or spath:
            raise HotlapError("got both --jobs and a command: put the command in the file, on a line of its own")
        run_list(request, ListOptions(jobs, log, parallel, resume, detach, slurm))
    if parallel or resume:
        raise HotlapError("--parallel and --resume are for a list of commands: add --jobs FILE")
    if spath and command:
        raise HotlapError("got both --spath and a command: give one of them")
    if spath:
        command = [str(spath) if spath.is_absolute() else f"./{spath}", str(n)]
    if not command:
        raise HotlapError("nothing to run: add a command, as in `hotlap grab --n 2 -- python train.py`")
    if log and not detach:
        raise HotlapError("--log is where --detach writes: add --detach, or redirect the output yourself")
    if slurm:
        run_on_slurm(n, command, slurm)
    run(request, command, detach, log)

"""`hotlap run` and `hotlap inspect`, which both run a script as it is."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hotlap.cli import options
from hotlap.errors import HotlapError
from hotlap.files import REPORT_START, check_replaceable, is_stream, write_atomically
from hotlap.scripts.program import find_program, rank

Script = Annotated[str, typer.Argument(help="A Python script, or an installed Python command.")]
IsModule = Annotated[bool, typer.Option("-m", "--module", help="Run a module, as python -m does.")]
Arguments = Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")]
ReportFile = Annotated[Path | None, typer.Option(help="Also write the reports to this file, as JSON.")]


def run(
    script: Script,
    arguments: Arguments = None,
    module: IsModule = False,
    backends: Annotated[
        str | None, typer.Option(metavar="NAMES", help='The backends to try, like "inductor". Default: all.')
    ] = None,
    time_budget: Annotated[
        float | None,
        typer.Option(
            "--time_budget", min=0, metavar="SECONDS", help="Seconds per model after which no candidate starts."
        ),
    ] = None,
    retune: Annotated[bool, typer.Option("--retune", help="Ignore what earlier runs found.")] = False,
    report: ReportFile = None,
) -> None:
    """Run a script unchanged, tune the models that it calls for inference, and keep the result for its next run.

    \b
    Example: hotlap run classify.py photos/
    On several GPUs: torchrun --nproc_per_node 2 -m hotlap run train.py
    """
    report = _checked(report)
    program = find_program(script, arguments or [], module)
    from hotlap.scripts.autotune import Autotuner
    from hotlap.scripts.host import listening

    tuner = Autotuner(program, options.parse_backends(backends), time_budget, retune, _say)
    try:
        with listening(tuner):
            program.run()
    finally:
        reports = tuner.finish()
        if report:
            _write(report, reports)


def inspect(script: Script, arguments: Arguments = None, module: IsModule = False, report: ReportFile = None) -> None:
    """Run a script unchanged, and then show where its models' time goes and which modules are worth tuning.

    \b
    Example: hotlap inspect classify.py photos/
    """
    report = _checked(report)
    program = find_program(script, arguments or [], module)
    from hotlap.scripts.collect import Collector
    from hotlap.scripts.host import listening

    collector = Collector()
    try:
        with listening(collector):
            program.run()
    except SystemExit as stop:
        if stop.code:
            raise
    inspections = collector.inspect()
    if not inspections:
        raise HotlapError(f"{script} called no model in eval mode: call model.eval() before the calls to inspect")
    for inspection in inspections:
        options.show(inspection)
    if report:
        _write(report, [inspection.to_dict() for inspection in inspections])


def _write(report: Path, models: list[dict[str, Any]]) -> None:
    check_replaceable(report, REPORT_START)  # The script may have written a file of that name meanwhile.
    write_atomically(report, json.dumps({"version": 1, "models": models}, indent=2).encode())


def _checked(report: Path | None) -> Path | None:
    """The report's path, made safe from other ranks, and from a script that changes the working folder."""
    if report is None:
        return None
    check_replaceable(report, REPORT_START)
    if rank() and not is_stream(report):
        report = report.with_name(f"{report.stem}.rank{rank()}{report.suffix}")
        check_replaceable(report, REPORT_START)
    return report.absolute()


def _say(line: str) -> None:
    who = "hotlap" if rank() is None else f"hotlap, rank {rank()}"
    sys.stderr.write(f"{who}: {line}\n")  # In one write, so that the ranks' lines do not mix.

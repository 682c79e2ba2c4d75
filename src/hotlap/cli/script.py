"""`hotlap run` and `hotlap inspect`, which both run a script as it is."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hotlap.cli import options
from hotlap.errors import HotlapError
from hotlap.files import REPORT_START, check_replaceable, write_atomically

Script = Annotated[Path, typer.Argument(help="A Python script.", readable=False)]
Arguments = Annotated[list[str] | None, typer.Argument(help="The script's own arguments.")]
ReportFile = Annotated[Path | None, typer.Option(help="Also write the reports to this file, as JSON.")]


def run(
    script: Script,
    arguments: Arguments = None,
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
    """
    report = _checked(script, report)
    from hotlap.scripts.autotune import Autotuner
    from hotlap.scripts.host import run_script

    tuner = Autotuner(script, options.parse_backends(backends), time_budget, retune, _say)
    try:
        run_script(script, arguments or [], tuner)
    finally:
        reports = tuner.finish()
        if report:
            _write(report, reports)


def inspect(script: Script, arguments: Arguments = None, report: ReportFile = None) -> None:
    """Run a script unchanged, and then show where its models' time goes and which modules are worth tuning.

    \b
    Example: hotlap inspect classify.py photos/
    """
    report = _checked(script, report)
    from hotlap.scripts.collect import Collector
    from hotlap.scripts.host import run_script

    collector = Collector()
    try:
        run_script(script, arguments or [], collector)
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


def _checked(script: Path, report: Path | None) -> Path | None:
    """The report's path, made safe from a script that changes the working folder."""
    try:
        script.open("rb").close()
    except OSError as error:
        raise HotlapError(f"cannot read {script}: {error.strerror}. Give a Python script, then its arguments") from None
    if report:
        check_replaceable(report, REPORT_START)
    return report and report.absolute()


def _say(line: str) -> None:
    print(f"hotlap: {line}", file=sys.stderr)

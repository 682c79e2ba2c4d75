"""The command line: parses, calls, prints. Commands import torch only once they run."""

import sys
from typing import Annotated

import typer

from hotlap.cli.benchmark import benchmark, benchmark_all
from hotlap.cli.generate import generate
from hotlap.cli.grab import grab
from hotlap.cli.jobs import cancel, jobs, logs, wait
from hotlap.cli.script import inspect, run
from hotlap.cli.serve import serve
from hotlap.cli.status import status
from hotlap.cli.tune import tune
from hotlap.errors import HotlapError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Plain help starts faster.
    # Options are declared with underscores; this accepts hyphens too.
    context_settings={
        "token_normalize_func": lambda word: word.replace("-", "_"),
        "help_option_names": ["-h", "--help"],
    },
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"hotlap {metadata.version('hotlap')}")
        raise typer.Exit


@app.callback()
def _hotlap(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Tune and benchmark PyTorch inference, and get GPUs on a shared server.

    \b
    Example: hotlap tune --model_id HuggingFaceTB/SmolLM2-135M-Instruct
    """


_OPTIONS_FIRST = {"allow_interspersed_args": False}  # What follows belongs to the script or the command.

app.command("tune", short_help="Tune a language model, and show the report.")(tune)
app.command("serve", short_help="Serve a language model with OpenAI's API.")(serve)
app.command("benchmark")(benchmark)
app.command("benchmark-all", short_help="Compare hotlap with stock transformers.")(benchmark_all)
app.command("generate", short_help="Answer a file of prompts.")(generate)
app.command("run", short_help="Run a script unchanged, and tune its models.", context_settings=_OPTIONS_FIRST)(run)
app.command("inspect", short_help="Show where a script's models spend time.", context_settings=_OPTIONS_FIRST)(inspect)
app.command("grab", context_settings=_OPTIONS_FIRST)(grab)
app.command("status")(status)
app.command("jobs")(jobs)
app.command("logs")(logs)
app.command("wait")(wait)
app.command("cancel")(cancel)


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="hotlap")
    except HotlapError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)


# The same commands under bare names, for command lines written for NVIDIA AITune's LLM example.
def tune_main() -> None:
    main(["tune", *sys.argv[1:]])


def benchmark_main() -> None:
    main(["benchmark", *sys.argv[1:]])


def benchmark_all_main() -> None:
    main(["benchmark-all", *sys.argv[1:]])

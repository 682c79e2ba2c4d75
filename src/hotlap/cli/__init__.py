"""The command line: parses, calls, prints. Commands import torch only once they run."""

import sys

import typer

from hotlap.cli.benchmark import benchmark, benchmark_all
from hotlap.cli.grab import grab
from hotlap.cli.script import inspect, run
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


@app.callback()
def _hotlap() -> None:
    """Tune and benchmark PyTorch inference, and get GPUs on a shared server."""


app.command("tune")(tune)
app.command("benchmark")(benchmark)
app.command("benchmark-all")(benchmark_all)
app.command("run", context_settings={"allow_interspersed_args": False})(run)
app.command("inspect", context_settings={"allow_interspersed_args": False})(inspect)
app.command("grab", context_settings={"allow_interspersed_args": False})(grab)
app.command("status")(status)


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

"""The options that several commands share."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hotlap.bench.spec import FORMAT_CHOICE, parse_formats
from hotlap.errors import HotlapError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from hotlap.gpus.slurm import SlurmOptions

DEFAULT_MODEL = "microsoft/Phi-3-mini-4k-instruct"


class Dtype(StrEnum):
    auto = "auto"
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


ModelId = Annotated[
    str,
    typer.Option(
        "--model_id", metavar="NAME", help="A name on the Hugging Face Hub, or a model's or an adapter's folder."
    ),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. Default: wait for a free GPU, if there are GPUs.")
]
DtypeOption = Annotated[Dtype, typer.Option(help="auto is the checkpoint's on a GPU, and float32 on a CPU.")]
RandomWeights = Annotated[bool, typer.Option("--random_weights", help="Build the model from its config alone.")]
Adapter = Annotated[str | None, typer.Option(metavar="FOLDER", help="A PEFT adapter to load onto the model.")]
Backends = Annotated[
    str | None, typer.Option(metavar="NAMES", help='The backends to try, like "fused,cuda_graph". Default: all.')
]
Quantize = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", help=f"Decode with {FORMAT_CHOICE} weights. It changes the results."),
]
KeepOriginal = Annotated[
    bool,
    typer.Option(
        "--keep_original/--no_keep_original",
        help="Keep the original weights beside those of --quantize, or else quantise while loading to save memory.",
    ),
]
Image = Annotated[Path | None, typer.Option(metavar="FILE", help="A picture to show a vision-language model.")]


class Executor(StrEnum):
    local = "local"
    slurm = "slurm"


ExecutorOption = Annotated[Executor, typer.Option(help="Run on this machine, or as Slurm jobs.")]
Partition = Annotated[str | None, typer.Option(help="Slurm's partition.")]
Time = Annotated[str | None, typer.Option(help="Slurm's time limit for a job, like 90 (minutes) or 2:00:00.")]
Sbatch = Annotated[
    list[str] | None, typer.Option(metavar="OPTION", help="Another option for sbatch, like mem=64G. May be repeated.")
]


def require_linux(command: str) -> None:
    if sys.platform != "linux":
        raise HotlapError(f"hotlap {command} needs Linux: run it on the server that has the GPUs")


def parse_slurm(
    executor: Executor, partition: str | None, time: str | None, sbatch: list[str] | None
) -> "SlurmOptions | None":
    if executor is Executor.local:
        if partition or time or sbatch:
            raise HotlapError("--partition, --time and --sbatch are for Slurm: add --executor slurm")
        return None
    from hotlap.gpus.slurm import SlurmOptions

    return SlurmOptions.parse(partition, time, sbatch or [])


def parse_backends(text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split() or ["eager"]


def parse_format(text: str | None, keep_original: bool) -> str | None:
    first, *more = [None] if text is None else parse_formats([text])
    if more:
        raise HotlapError(f'--quantize "{text}": give one format, or compare several with benchmark-all')
    check_replacement([first], keep_original)
    return first


def check_load(load: Path | None, backends: str | None, quantize: str | None, keep_original: bool) -> None:
    given = {"--backends": backends is not None, "--quantize": quantize is not None}
    given["--no_keep_original"] = not keep_original
    if load and (flags := " and ".join(flag for flag, is_given in given.items() if is_given)):
        raise HotlapError(f"--load takes the backend and the quantisation from the file: leave {flags} out")


def check_replacement(formats: list[str | None], keep_original: bool) -> None:
    if not keep_original and not any(formats):
        raise HotlapError(f"--no_keep_original needs other weights in their place: add --quantize {FORMAT_CHOICE}")


def show(renderable: "RenderableType") -> None:
    from rich.console import Console

    from hotlap.tuning.tables import as_text

    if sys.stdout.isatty():
        Console().print(renderable)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print(as_text(renderable).encode(encoding, "replace").decode(encoding))

"""The options and the set-up that the commands which load a model share."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from hotlap.errors import HotlapError

if TYPE_CHECKING:
    from rich.console import RenderableType

DEFAULT_MODEL = "microsoft/Phi-3-mini-4k-instruct"


class Dtype(StrEnum):
    auto = "auto"
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


ModelId = Annotated[str, typer.Option("--model_id", help="A name on the Hugging Face Hub, or a folder.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. Default: wait for a free GPU, if there are GPUs.")
]
DtypeOption = Annotated[Dtype, typer.Option(help="auto is the checkpoint's on a GPU, and float32 on a CPU.")]
RandomWeights = Annotated[bool, typer.Option("--random_weights", help="Build the model from its config alone.")]
Adapter = Annotated[str | None, typer.Option(help="A PEFT adapter to load onto the model.")]
Backends = Annotated[str | None, typer.Option(help='The backends to try, like "eager,fused". Default: all.')]


def parse_backends(text: str | None) -> list[str] | None:
    return None if text is None else text.replace(",", " ").split() or ["eager"]


@contextlib.contextmanager
def working_on(device: str | None) -> Iterator[None]:
    """Get the device, show progress on standard error, and turn running out of memory into a short message."""
    if device is not None and not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]{0,2}))?", device):
        raise HotlapError(f'--device "{device}": expected "cpu", "cuda", or one card like "cuda:1"')
    log, handler = logging.getLogger("hotlap"), logging.StreamHandler(sys.stderr)
    with contextlib.ExitStack() as stack:
        if sys.platform == "linux":
            from hotlap.gpus.device import reserve_device

            stack.enter_context(reserve_device(device))
        from hotlap.bench.loading import memory_errors

        stack.callback(log.setLevel, log.level)
        stack.callback(log.removeHandler, handler)
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        with memory_errors():
            yield


def show(renderable: "RenderableType") -> None:
    from rich.console import Console

    from hotlap.tuning.tables import as_text

    if sys.stdout.isatty():
        Console().print(renderable)
    else:
        print(as_text(renderable))

"""`hotlap generate`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from hotlap.bench.limits import MOST_TOKENS
from hotlap.bench.records import TABLES
from hotlap.bench.spec import ModelSpec
from hotlap.cli import options
from hotlap.errors import HotlapError
from hotlap.files import check_writable, is_same_file, is_stream
from hotlap.gpus.text import parse_device

NEW_TOKENS = 256


def generate(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Prompts, as text, JSON Lines, JSON or CSV. - is standard input.")
    ],
    output: Annotated[Path, typer.Option(help="A JSON Lines file for the answers, in the input's order.")],
    resume: Annotated[bool, typer.Option("--resume", help="Answer only the rows that the output lacks.")] = False,
    model_id: options.ModelId = options.DEFAULT_MODEL,
    max_new_tokens: Annotated[
        int, typer.Option("--max_new_tokens", min=1, max=MOST_TOKENS, metavar="COUNT", help="The longest answer.")
    ] = NEW_TOKENS,
    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="NUMBER", help="0 is greedy. Default: the model's own.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option("--top_k", min=0, metavar="COUNT", help="Sample among this many tokens; 0 is all.")
    ] = None,
    top_p: Annotated[
        float | None, typer.Option("--top_p", min=0, max=1, metavar="SHARE", help="Nucleus sampling.")
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option("--min_p", min=0, max=1, metavar="SHARE", help="The least probability, relative to the highest."),
    ] = None,
    repetition_penalty: Annotated[
        float | None, typer.Option("--repetition_penalty", min=0.001, metavar="NUMBER", help="1 is none.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="NUMBER", help="Draw the same samples, however the work is split or resumed.")
    ] = None,
    no_chat_template: Annotated[
        bool, typer.Option("--no_chat_template", help="Continue each text as it is. Messages still get the template.")
    ] = False,
    parallel: Annotated[
        int, typer.Option(min=1, max=1024, metavar="COUNT", help="Jobs that share the rows, each on its own GPU.")
    ] = 1,
    executor: options.ExecutorOption = options.Executor.local,
    partition: options.Partition = None,
    time: options.Time = None,
    sbatch: options.Sbatch = None,
    device: options.Device = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    random_weights: options.RandomWeights = False,
    adapter: options.Adapter = None,
    backends: options.Backends = None,
    quantize: options.Quantize = None,
    keep_original: options.KeepOriginal = True,
    load: Annotated[Path | None, typer.Option(help="Start from a file of tune --save, instead of tuning.")] = None,
) -> None:
    """Answer a file of prompts with a tuned language model.

    \b
    Example: hotlap generate prompts.txt --output answers.jsonl --model_id HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from hotlap.bench.executors import Local, OnSlurm
    from hotlap.serve.files.run import answer_file
    from hotlap.serve.files.settings import Settings

    _check_output(output, file)
    slurm = options.parse_slurm(executor, partition, time, sbatch)
    if parse_device(device) is not None and (slurm or parallel > 1):
        raise HotlapError(f"--device {device} names one card, but each job gets its own: leave it out")
    options.check_load(load, backends, quantize, keep_original)
    flags = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    for name, value in given.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise HotlapError(f"--{name} {value}: expected a number, like 0.9")
    settings = Settings(
        ModelSpec(model_id, device, dtype.value, random_weights, adapter),
        backends=options.parse_backends(backends),
        quantize=options.parse_format(quantize, keep_original),
        keep_original=keep_original,
        load=str(load) if load else None,
        options=given,
        seed=seed,
        chat_template=not no_chat_template,
    )
    jobs = OnSlurm(parallel, slurm) if slurm else Local(parallel) if parallel > 1 else None
    answer_file(file, output, settings, resume, jobs)


def _check_output(output: Path, file: Path) -> None:
    check_writable(output)
    if is_stream(output) or output == Path("-"):
        raise HotlapError(f'--output "{output}" is a stream, which cannot be resumed: give a file')
    if is_same_file(output, file):
        raise HotlapError(f'--output "{output}" is the input: choose another name')
    if output.suffix.lower() in TABLES:
        raise HotlapError(f'--output "{output}" would hold JSON Lines, and no table: name it .jsonl')

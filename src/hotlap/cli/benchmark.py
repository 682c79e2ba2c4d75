"""`hotlap benchmark` and `hotlap benchmark-all`."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hotlap.bench.images import read_image
from hotlap.bench.limits import MOST_BATCH_SIZE, MOST_ITERATIONS, MOST_TOKENS
from hotlap.bench.prompts import read_prompts
from hotlap.bench.spec import (
    Kind,
    Lengths,
    Load,
    ModelSpec,
    Prompt,
    Scenario,
    Workload,
    parse_batch_sizes,
    parse_formats,
    parse_lengths,
)
from hotlap.bench.workloads import PROMPTS, STOCK_BATCH_SIZE, parse_workloads
from hotlap.cli import options
from hotlap.errors import HotlapError
from hotlap.files import is_same_file
from hotlap.gpus.text import parse_device

ONE_PAIR = "128,1024"
THREE_PAIRS = "1,512 1,1024 1,2040"
NEW_TOKENS = 128
BATCH_DEFAULT = f"Default: 1. With --workload, only vanilla has batches, by default of {STOCK_BATCH_SIZE}."


class Cache(StrEnum):
    no_cache = "no_cache"
    dynamic = "dynamic"
    static = "static"


class Name(StrEnum):
    vanilla = "vanilla"
    aot = "aot"


Pairs = list[str] | None
Iterations = Annotated[
    int, typer.Option(min=1, max=MOST_ITERATIONS, metavar="COUNT", help="Timed calls for each pair or workload.")
]
WarmupIters = Annotated[
    int,
    typer.Option("--warmup_iters", min=0, max=MOST_ITERATIONS, metavar="COUNT", help="Calls before the timed ones."),
]
Prompts = Annotated[Path | None, typer.Option(help="Your own prompts, as text, JSON Lines or CSV, in place of pairs.")]
Workloads = Annotated[
    list[str] | None,
    typer.Option(metavar="NAMES", help="Measure continuous batching, in place of pairs: ragged, many or both."),
]
NewTokens = Annotated[
    int | None,
    typer.Option(
        "--max_new_tokens",
        min=1,
        max=MOST_TOKENS,
        metavar="COUNT",
        help=f"Output length for --prompts. Default: {NEW_TOKENS}.",
    ),
]


def benchmark(
    model_id: options.ModelId = options.DEFAULT_MODEL,
    sequence_lengths: Annotated[
        Pairs,
        typer.Option(
            "--sequence_lengths", metavar="PAIRS", help=f'Pairs of input and output length. Default: "{ONE_PAIR}".'
        ),
    ] = None,
    iterations: Iterations = 3,
    warmup_iters: WarmupIters = 1,
    cache: Annotated[Cache, typer.Option(help="The KV cache.")] = Cache.static,
    scenario: Annotated[Name, typer.Option(help="vanilla is stock transformers, and aot is hotlap.")] = Name.aot,
    batch_size: Annotated[
        int | None,
        typer.Option(
            "--batch_size", min=1, max=MOST_BATCH_SIZE, metavar="SIZE", help=f"Prompts in each call. {BATCH_DEFAULT}"
        ),
    ] = None,
    workload: Workloads = None,
    prompts: Prompts = None,
    max_new_tokens: NewTokens = None,
    output: Annotated[Path | None, typer.Option(help="A .csv, .json or .html file for the results.")] = None,
    device: options.Device = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    random_weights: options.RandomWeights = False,
    adapter: options.Adapter = None,
    backends: options.Backends = None,
    quantize: options.Quantize = None,
    keep_original: options.KeepOriginal = True,
    image: options.Image = None,
) -> None:
    """Time generate() in one scenario.

    \b
    Example: hotlap benchmark --model_id distilbert/distilgpt2 --sequence_lengths "16,32 64,32"
    """
    from hotlap.bench.check import checked
    from hotlap.bench.results import Results
    from hotlap.bench.session import working_on
    from hotlap.bench.storage import Output
    from hotlap.bench.summary import summary

    _check_apart(output, prompts)
    continuous = batch_size is None and cache is Cache.static
    loads, texts = _loads(sequence_lengths, ONE_PAIR, workload, prompts, max_new_tokens, continuous)
    size = batch_size or _default_batch_size(loads)
    spec, names = ModelSpec(model_id, device, dtype.value, random_weights, adapter), options.parse_backends(backends)
    plan = Scenario(scenario.value, cache.value, loads, size, iterations, warmup_iters, names, texts)
    plan = replace(plan, quantize=options.parse_format(quantize, keep_original), keep_original=keep_original)
    if image:
        if workload or prompts:
            raise HotlapError("--image goes with --sequence_lengths: leave out --workload and --prompts")
        read_image(image)
        plan = replace(plan, image=str(image))
    file, results = output and Output(output), Results()

    with working_on(device, functools.partial(checked, spec, plan)):
        from hotlap.bench.measure import Bench

        bench = Bench(spec, plan)
        try:
            for load in bench.scenario.lengths:
                results.add(bench.measure(load))
                if file:
                    file.add(results)
        finally:
            if results.rows:
                options.show(summary(results))


def benchmark_all(
    model_id: Annotated[
        list[str] | None,
        typer.Option(
            "--model_id",
            metavar="NAME",
            help=f"A Hub name or a folder. May be repeated. Default: {options.DEFAULT_MODEL}.",
        ),
    ] = None,
    sequence_lengths: Annotated[
        Pairs,
        typer.Option(
            "--sequence_lengths", metavar="PAIRS", help=f'Pairs of input and output length. Default: "{THREE_PAIRS}".'
        ),
    ] = None,
    iterations: Iterations = 3,
    warmup_iters: WarmupIters = 1,
    run_baseline: Annotated[bool, typer.Option("--run_baseline", help="Add vanilla with no cache.")] = False,
    batch_size: Annotated[
        list[str] | None,
        typer.Option("--batch_size", metavar="SIZES", help=f'Prompts in each call, like "1 8 32". {BATCH_DEFAULT}'),
    ] = None,
    workload: Workloads = None,
    prompts: Prompts = None,
    max_new_tokens: NewTokens = None,
    output: Annotated[Path, typer.Option(help="A .csv, .json or .html file.")] = Path("benchmark_all.csv"),
    resume: Annotated[bool, typer.Option("--resume", help="Run only what the output file lacks.")] = False,
    parallel: Annotated[
        int | None,
        typer.Option(
            min=1, max=1024, metavar="COUNT", help="Jobs at once, each on its own GPU. Default: 1; on Slurm, all."
        ),
    ] = None,
    executor: options.ExecutorOption = options.Executor.local,
    partition: options.Partition = None,
    time: options.Time = None,
    sbatch: options.Sbatch = None,
    device: options.Device = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    random_weights: options.RandomWeights = False,
    adapter: options.Adapter = None,
    backends: options.Backends = None,
    quantize: Annotated[
        list[str] | None,
        typer.Option(metavar="FORMATS", help='The formats of hotlap\'s weights, like "none int8 fp8". Default: none.'),
    ] = None,
    keep_original: options.KeepOriginal = True,
) -> None:
    """Compare hotlap with stock transformers, over models, batch sizes, lengths and quantisations.

    \b
    Example: hotlap benchmark-all --model_id distilbert/distilgpt2 --sequence_lengths "16,32" --output report.html
    """
    from hotlap.bench.check import checked
    from hotlap.bench.executors import Local, OnSlurm
    from hotlap.bench.session import quiet_imports
    from hotlap.bench.storage import Output
    from hotlap.bench.summary import summary
    from hotlap.bench.sweep import sweep
    from hotlap.bench.worker import Task

    _check_apart(output, prompts)
    file = Output(output, resume)
    began_in_batches = file.results.rows and not any(row.workload for row in file.results.rows)
    continuous = batch_size is None and not began_in_batches
    loads, texts = _loads(sequence_lengths, THREE_PAIRS, workload, prompts, max_new_tokens, continuous)
    sizes = parse_batch_sizes(batch_size) if batch_size else [_default_batch_size(loads)]
    slurm = options.parse_slurm(executor, partition, time, sbatch)
    plan = Scenario("aot", "static", loads, 1, iterations, warmup_iters, options.parse_backends(backends), texts)
    formats = parse_formats(quantize or ["none"])
    options.check_replacement(formats, keep_original)
    plan = replace(plan, keep_original=keep_original)
    if parse_device(device) is not None and (slurm or (parallel or 1) > 1):
        raise HotlapError(f"--device {device} names one card, but each job gets its own: leave it out")

    quiet_imports()
    import torch

    on_cpu = device == "cpu" or not (slurm or torch.cuda.device_count())
    if on_cpu and device not in (None, "cpu"):
        raise HotlapError(f"--device {device}: PyTorch sees no GPU here, so try --device cpu")
    kinds = [*(Kind("aot", "static", one) for one in formats), Kind("vanilla", "static")]
    kinds += [Kind("vanilla", "dynamic")] * on_cpu  # There, stock is often at its best with this cache.
    kinds += [Kind("vanilla", "no_cache")] * run_baseline
    tasks = []
    for name in dict.fromkeys(model_id or [options.DEFAULT_MODEL]):
        spec = ModelSpec(name, device, dtype.value, random_weights, adapter)
        base = checked(spec, plan).scenario
        tasks += [Task(spec, [replace(base.of_kind(kind), batch_size=size) for kind in kinds]) for size in sizes]
    if on_cpu and not slurm and (parallel or 1) > 1:
        typer.echo("warning: the jobs share this machine's CPU, so their timings will suffer", err=True)

    try:
        sweep(tasks, OnSlurm(parallel or len(tasks), slurm) if slurm else Local(parallel or 1), file)
    finally:
        if file.results.rows:
            options.show(summary(file.results))
            typer.echo(f"the results are in {output}", err=True)
    if failed := [row for row in file.results.rows if row.error]:
        count = f"{len(failed)} of {len(file.results.rows)}"
        raise HotlapError(f"{count} rows failed, which --resume runs again. The first: {failed[0].error}")


def _loads(
    pairs: Pairs,
    default: str,
    workloads: list[str] | None,
    prompts: Path | None,
    new_tokens: int | None,
    continuous: bool,
) -> tuple[Sequence[Load], list[Prompt] | None]:
    """What to measure, and the user's prompts. `continuous` makes a workload of those."""
    if workloads and (pairs or prompts or new_tokens):
        raise HotlapError(
            "--workload has its own requests: leave out --sequence_lengths, --prompts and --max_new_tokens"
        )
    if workloads:
        return parse_workloads(workloads), None
    if prompts is None:
        if new_tokens is not None:
            raise HotlapError("--max_new_tokens goes with --prompts: give the output length in --sequence_lengths")
        return parse_lengths(pairs or [default]), None
    if pairs:
        raise HotlapError("--prompts have their own lengths: leave out --sequence_lengths, and use --max_new_tokens")
    texts = read_prompts(prompts)
    lengths = Lengths(1, new_tokens or NEW_TOKENS)  # The input length is known once they are tokenized.
    return [Workload(PROMPTS, len(texts), *lengths) if continuous else lengths], texts


def _check_apart(output: Path | None, prompts: Path | None) -> None:
    if output and prompts and is_same_file(output, prompts):
        raise HotlapError(f'--output "{output}" is the file of --prompts: choose another name')


def _default_batch_size(loads: Sequence[Load]) -> int:
    return STOCK_BATCH_SIZE if isinstance(loads[0], Workload) else 1

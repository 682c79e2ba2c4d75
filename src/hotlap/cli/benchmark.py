"""`hotlap benchmark` and `hotlap benchmark-all`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hotlap.bench.spec import ModelSpec, Scenario, parse_lengths
from hotlap.cli import options
from hotlap.errors import HotlapError


class Cache(StrEnum):
    no_cache = "no_cache"
    dynamic = "dynamic"
    static = "static"


class Kind(StrEnum):
    vanilla = "vanilla"
    aot = "aot"


def _lengths_option(default: str) -> typer.models.OptionInfo:
    return typer.Option("--sequence_lengths", help="Pairs of input and output length.", show_default=default)  # type: ignore[no-any-return]


ONE_PAIR, THREE_PAIRS = "128,1024", "1,512 1,1024 1,2040"
Iterations = Annotated[int, typer.Option(min=1, help="Timed calls for each pair.")]
WarmupIters = Annotated[int, typer.Option("--warmup_iters", min=0, help="Calls for each pair before the timed ones.")]
BatchSize = Annotated[int, typer.Option("--batch_size", min=1, help="Prompts in each call.")]


def benchmark(
    model_id: options.ModelId = options.DEFAULT_MODEL,
    sequence_lengths: Annotated[list[str] | None, _lengths_option(ONE_PAIR)] = None,
    iterations: Iterations = 3,
    warmup_iters: WarmupIters = 1,
    cache: Annotated[Cache, typer.Option(help="The KV cache.")] = Cache.static,
    scenario: Annotated[Kind, typer.Option(help="vanilla is stock transformers, and aot is hotlap.")] = Kind.aot,
    batch_size: BatchSize = 1,
    output: Annotated[Path | None, typer.Option(help="A .csv or .json file for the rows.")] = None,
    device: options.Device = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    random_weights: options.RandomWeights = False,
    adapter: options.Adapter = None,
    backends: options.Backends = None,
) -> None:
    """Time generate() in one scenario.

    Example: hotlap benchmark --model_id distilbert/distilgpt2 --sequence_lengths "16,32 64,32"
    """
    from hotlap.bench.results import Results, check_output

    lengths, names = parse_lengths(sequence_lengths or [ONE_PAIR]), options.parse_backends(backends)
    spec = ModelSpec(model_id, device, dtype.value, random_weights, adapter)
    plan = Scenario(scenario.value, cache.value, lengths, batch_size, iterations, warmup_iters, names)
    if output is not None:
        check_output(output)

    with options.working_on(device):
        from hotlap.bench.loading import load_config, load_model
        from hotlap.bench.measure import Bench
        from hotlap.llm.backends import step_backends

        step_backends(names)
        cached = 0 if cache is Cache.no_cache else batch_size * max(map(sum, lengths))
        bench = Bench(load_model(spec, load_config(spec, lengths), cached), spec, plan)
        results = Results(bench.environment(), [])
        try:
            for row in bench.rows():
                results.rows.append(row)
                if output is not None:
                    results.write(output)
        finally:
            if results.rows:
                options.show(results)


def benchmark_all(
    model_id: options.ModelId = options.DEFAULT_MODEL,
    sequence_lengths: Annotated[list[str] | None, _lengths_option(THREE_PAIRS)] = None,
    iterations: Iterations = 3,
    warmup_iters: WarmupIters = 1,
    run_baseline: Annotated[bool, typer.Option("--run_baseline", help="Add vanilla with no cache.")] = False,
    batch_size: BatchSize = 1,
    output: Annotated[Path, typer.Option(help="A .csv or .json file for the rows.")] = Path("benchmark_all.csv"),
    device: options.Device = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    random_weights: options.RandomWeights = False,
    adapter: options.Adapter = None,
    backends: options.Backends = None,
) -> None:
    """Compare hotlap with stock transformers, each scenario in a process of its own.

    Example: hotlap benchmark-all --model_id distilbert/distilgpt2 --sequence_lengths "16,32"
    """
    from hotlap.bench.compare import compare
    from hotlap.bench.results import check_output

    lengths, names = parse_lengths(sequence_lengths or [THREE_PAIRS]), options.parse_backends(backends)
    spec = ModelSpec(model_id, device, dtype.value, random_weights, adapter)
    check_output(output)

    with options.working_on(device):
        import torch

        from hotlap.bench.loading import load_config
        from hotlap.llm.backends import step_backends

        step_backends(names)
        load_config(spec, lengths)
        kinds = [("aot", "static"), ("vanilla", "static")]
        if device == "cpu" or not torch.cuda.device_count():  # There, stock is often at its best with this cache.
            kinds.append(("vanilla", "dynamic"))
        if run_baseline:
            kinds.append(("vanilla", "no_cache"))
        plans = [Scenario(*kind, lengths, batch_size, iterations, warmup_iters, names) for kind in kinds]
        results, failures = compare(spec, plans, output)

    if results.rows:
        options.show(results)
        typer.echo(f"wrote {output}", err=True)
    if failures:
        raise HotlapError("; ".join(failures))

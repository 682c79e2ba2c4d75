"""`hotlap tune`."""

from enum import StrEnum
from typing import Annotated

import typer

from hotlap.bench.spec import ModelSpec
from hotlap.cli import options


class Cache(StrEnum):
    static = "static"
    dynamic = "dynamic"


def tune(
    model_id: options.ModelId = options.DEFAULT_MODEL,
    cache: Annotated[Cache, typer.Option(help="dynamic is there for comparison, and uses eager.")] = Cache.static,
    prompt: Annotated[str, typer.Option(help="What both models are asked.")] = "Why is the sky blue?",
    max_new_tokens: Annotated[int, typer.Option("--max_new_tokens", min=1, help="The longest answer.")] = 64,
    device: options.Device = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    random_weights: options.RandomWeights = False,
    adapter: options.Adapter = None,
    backends: options.Backends = None,
) -> None:
    """Tune a language model, show the report, and compare its answer with the original's.

    Example: hotlap tune --model_id HuggingFaceTB/SmolLM2-135M-Instruct
    """
    spec, names = ModelSpec(model_id, device, dtype.value, random_weights, adapter), options.parse_backends(backends)
    with options.working_on(device):
        from hotlap import api
        from hotlap.bench.answers import Question, side_by_side
        from hotlap.bench.loading import load_config, load_model, load_tokenizer
        from hotlap.llm.backends import step_backends
        from hotlap.tuning.tables import report_tables

        step_backends(names)
        config = load_config(spec)
        question = Question(config, None if random_weights else load_tokenizer(spec), prompt, max_new_tokens)
        model = load_model(spec, config)
        original = question.ask(model)
        api.tune(model, cache=cache.value, backends=names)
        tuned = question.ask(model)
        options.show(report_tables(api.report(model).to_dict()))
        options.show(side_by_side(original, tuned))

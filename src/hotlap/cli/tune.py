"""`hotlap tune`."""

import atexit
import functools
import gc
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from hotlap.bench.limits import MOST_TOKENS
from hotlap.bench.spec import ModelSpec
from hotlap.cli import options
from hotlap.errors import HotlapError
from hotlap.files import REPORT_START, SAVED_START, check_replaceable, is_same_file, write_atomically


class Cache(StrEnum):
    static = "static"
    dynamic = "dynamic"


def tune(
    model_id: options.ModelId = options.DEFAULT_MODEL,
    cache: Annotated[Cache, typer.Option(help="dynamic is there for comparison, and uses eager.")] = Cache.static,
    prompt: Annotated[str, typer.Option(help="What both models are asked.")] = "Why is the sky blue?",
    max_new_tokens: Annotated[
        int, typer.Option("--max_new_tokens", min=1, max=MOST_TOKENS, metavar="COUNT", help="The longest answer.")
    ] = 64,
    device: options.Device = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    random_weights: options.RandomWeights = False,
    adapter: options.Adapter = None,
    backends: options.Backends = None,
    quantize: options.Quantize = None,
    save: Annotated[Path | None, typer.Option(help="Keep the result in this file.")] = None,
    load: Annotated[Path | None, typer.Option(help="Start from a file that --save wrote, instead of tuning.")] = None,
    report: Annotated[Path | None, typer.Option(help="Also write the report to this file, as JSON.")] = None,
) -> None:
    """Tune a language model, show the report, and compare its answer with the original's.

    \b
    Example: hotlap tune --model_id HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from hotlap.bench.check import check_model
    from hotlap.bench.session import working_on

    spec, names = ModelSpec(model_id, device, dtype.value, random_weights, adapter), options.parse_backends(backends)
    for path, start in ((save, SAVED_START), (report, REPORT_START)):
        if path:
            check_replaceable(path, start)
    if save and report and is_same_file(save, report) and not save.is_char_device():
        raise HotlapError(f"--save and --report both name {save}: give each a file of its own")
    if load and (names is not None or cache != Cache.static):
        raise HotlapError("--load takes the backend and the cache from the file: leave --backends and --cache out")
    if load and quantize is not None:
        raise HotlapError("--load takes the quantisation from the file: leave --quantize out")
    if (quantize := options.parse_format(quantize)) and cache != Cache.static:
        raise HotlapError("--quantize needs the static cache: leave --cache out")
    with working_on(device, functools.partial(check_model, spec, names)):
        from hotlap import api
        from hotlap.bench.answers import Question, side_by_side
        from hotlap.bench.loading import load_model, load_tokenizer
        from hotlap.tuning.saved import Archive
        from hotlap.tuning.tables import report_tables
        from hotlap.tuning.verdict import verdict

        if load:
            Archive.read(load)  # A bad file should not wait for the model.
        config = check_model(spec, names)
        question = Question(config, None if random_weights else load_tokenizer(spec), prompt, max_new_tokens)
        model = load_model(spec, config)
        # These objects last until the end. The collector would spend seconds on them while compiling, and at exit.
        gc.freeze()
        atexit.register(gc.freeze)
        original = question.ask(model)
        if load:
            api.load(model, load)
        else:
            api.tune(model, cache=cache.value, backends=names, quantize=quantize)
        if save:
            api.save(model, save)
        tuned = question.ask(model)
        turns = question.take_turns(model, original, tuned)
        if report:
            write_atomically(report, api.report(model).to_json().encode())
        found = api.report(model).to_dict()
        options.show(report_tables(found))
        options.show(side_by_side(original, tuned, found["quantization"] and found["quantization"]["format"]))
        print()
        options.show(verdict(found, turns))

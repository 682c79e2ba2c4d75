"""`hotlap tune`."""

import atexit
import functools
import gc
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from hotlap.bench.images import ImageTurn, read_image
from hotlap.bench.limits import MOST_TOKENS
from hotlap.bench.spec import Form, ModelSpec
from hotlap.cli import options
from hotlap.errors import HotlapError
from hotlap.files import REPORT_START, SAVED_START, check_replaceable, is_same_file, write_atomically

QUESTION = "Why is the sky blue?"
ABOUT_IMAGE = "What is in this picture?"
SLOW_STOCK = (
    "The stock code dequantises the weights in each step. For the gain over the original model, run benchmark-all."
)


class Cache(StrEnum):
    static = "static"
    dynamic = "dynamic"


def tune(
    model_id: options.ModelId = options.DEFAULT_MODEL,
    cache: Annotated[Cache, typer.Option(help="dynamic is there for comparison, and uses eager.")] = Cache.static,
    prompt: Annotated[
        str | None, typer.Option(help=f'What both models are asked. Default: "{QUESTION}", or "{ABOUT_IMAGE}"')
    ] = None,
    image: options.Image = None,
    max_new_tokens: Annotated[
        int, typer.Option("--max_new_tokens", min=1, max=MOST_TOKENS, metavar="COUNT", help="The longest answer.")
    ] = 64,
    device: options.Device = None,
    dtype: options.DtypeOption = options.Dtype.auto,
    random_weights: options.RandomWeights = False,
    adapter: options.Adapter = None,
    backends: options.Backends = None,
    quantize: options.Quantize = None,
    keep_original: options.KeepOriginal = True,
    save: Annotated[Path | None, typer.Option(help="Keep the result in this file.")] = None,
    load: Annotated[Path | None, typer.Option(help="Start from a file that --save wrote, instead of tuning.")] = None,
    report: Annotated[Path | None, typer.Option(help="Also write the report to this file, as JSON.")] = None,
) -> None:
    """Tune a language model, show the report, and compare its answer with the original's.

    \b
    Example: hotlap tune --model_id HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from hotlap.bench.session import working_on

    spec, names = ModelSpec(model_id, device, dtype.value, random_weights, adapter), options.parse_backends(backends)
    for path, start in ((save, SAVED_START), (report, REPORT_START)):
        if path:
            check_replaceable(path, start)
    if save and report and is_same_file(save, report) and not save.is_char_device():
        raise HotlapError(f"--save and --report both name {save}: give each a file of its own")
    options.check_load(load, backends, quantize, keep_original)
    if load and cache != Cache.static:
        raise HotlapError("--load takes the cache from the file: leave --cache out")
    if (quantize := options.parse_format(quantize, keep_original)) and cache != Cache.static:
        raise HotlapError("--quantize needs the static cache: leave --cache out")
    if image:
        read_image(image)
    text = (ABOUT_IMAGE if image else QUESTION) if prompt is None else prompt.encode(errors="replace").decode()

    check = functools.partial(_checked, spec, names, image, text)
    with working_on(device, check):
        from hotlap import api
        from hotlap.bench.answers import Question, side_by_side
        from hotlap.bench.loading import load_model, load_tokenizer, saved_form
        from hotlap.hf.checkpoints import is_kept_packed
        from hotlap.tuning.saved import Archive
        from hotlap.tuning.tables import report_tables
        from hotlap.tuning.verdict import verdict

        if load:
            Archive.read(load)  # A bad file should not wait for the model.
        config, shown = check()
        tokenizer = shown.tokenizer if shown else None if random_weights else load_tokenizer(spec, config)
        question = Question(config, tokenizer, shown or text, max_new_tokens)
        form = saved_form(load, config) if load else Form(quantize, keep_original)
        form = replace(form, takes_images=form.takes_images or image is not None)
        model = load_model(spec, config, form=form)
        # These objects last until the end. The collector would spend seconds on them while compiling, and at exit.
        gc.freeze()
        atexit.register(gc.freeze)
        original = question.ask(model)
        if load:
            api.load(model, load)
        else:
            api.tune(model, cache=cache.value, backends=names, quantize=quantize, keep_original=keep_original)
        if save:
            api.save(model, save)
        tuned = question.ask(model)
        turns = question.take_turns(model, original, tuned)
        if report:
            write_atomically(report, api.report(model).to_json().encode())
        found = api.report(model).to_dict()
        options.show(report_tables(found))
        options.show(side_by_side(original, tuned, form))
        print()
        options.show(verdict(found, turns))
        if form.replaces_weights or is_kept_packed(model):
            print(f"  {SLOW_STOCK}")


def _checked(
    spec: ModelSpec, backends: list[str] | None, image: Path | None, text: str
) -> tuple[Any, ImageTurn | None]:
    """Return the config, and the prompt if it has an image."""
    from hotlap.bench.check import check_model, checked_image

    config = check_model(spec, backends)
    return config, checked_image(spec, config, image, text, 1) if image else None

"""Which model a command answers with, and how it is tuned. Importing this needs no torch."""

import functools
import gc
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hotlap.bench.check import check_model
from hotlap.bench.spec import Form, ModelSpec
from hotlap.errors import HotlapError
from hotlap.serve.adapters import with_adapters


@dataclass(frozen=True)
class Recipe:
    spec: ModelSpec
    backends: list[str] | None = None
    quantize: str | None = None
    keep_original: bool = True
    load: str | None = None  # a saved file, which stands in for the three above
    images: bool = False


def check(recipe: Recipe, has_text: bool = True) -> tuple[Any, Any]:
    """Return the model's config and its tokenizer. Rows of token ids for random weights need none."""
    from hotlap.bench.loading import load_tokenizer
    from hotlap.tuning.saved import Archive

    if recipe.load:
        Archive.read(Path(recipe.load))
    config = check_model(recipe.spec, recipe.backends)
    return config, load_tokenizer(recipe.spec, config) if has_text or not recipe.spec.random_weights else None


def processor_for(recipe: Recipe, config: Any) -> Any:
    """For chats with images."""
    from hotlap.bench.loading import load_processor, saved_form
    from hotlap.hf.images import IMAGE_MODELS

    if config.model_type not in IMAGE_MODELS:
        raise HotlapError(f"images are not served for the model type {config.model_type}: leave --images out")
    if recipe.load and not saved_form(Path(recipe.load), config).takes_images:
        raise HotlapError(f"{recipe.load} is for the text model alone: save it from hotlap tune --image FILE")
    return load_processor(recipe.spec)


def tuned_model(recipe: Recipe, config: Any, adapters: dict[str, Path] | None = None) -> Any:
    """`adapters` are served under their names."""
    from hotlap import api
    from hotlap.bench.loading import load_model, saved_form

    form = Form(recipe.quantize, recipe.keep_original, recipe.images)
    if recipe.load:
        form = saved_form(Path(recipe.load), config)
    adapters = adapters or {}
    adapt = functools.partial(with_adapters, adapters=adapters)
    form = replace(form, gives_answers=True)
    model = load_model(recipe.spec, config, form=form, adapt=adapt, further=adapters.values())
    gc.freeze()  # These objects last until the end, and each full collection would stall the engine.
    if recipe.load:
        api.load(model, recipe.load)
    else:
        api.tune(model, backends=recipe.backends, quantize=form.quantize, keep_original=form.keep_original)
    gc.freeze()
    return model

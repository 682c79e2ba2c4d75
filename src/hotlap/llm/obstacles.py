"""What only a language model's stock code runs correctly."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from hotlap.errors import Unsupported
from hotlap.hf import checkpoints, compat
from hotlap.hf.trainers import autocasts_around, is_known_hook, is_sharded
from hotlap.tuning.attach import is_replaced
from hotlap.tuning.hooks import has_global_hooks, user_hook

MOST_NAMED = 3  # layers with one and the same obstacle


def check_model(model: Any, *, tuned: bool = False) -> None:
    """Raises `Unsupported` with every obstacle."""
    checkpoints.runnable(model)  # What such a library leaves on the layers is no further obstacle.
    if found := [*_of_the_loop(model), *_of_the_model(model, tuned), *_of_the_layers(model)]:
        raise Unsupported("; ".join(found))


def check_loop(model: Any) -> None:
    """The guard does not see these methods, because `forward` does not reach them."""
    if any(_of_the_loop(model)):
        check_model(model, tuned=True)


def _of_the_loop(model: Any) -> Iterator[str]:
    if name := compat.foreign_loop_method(model):
        yield f"the model has a {name}() of its own: use a class that keeps transformers'"
    if name := compat.foreign_cache_method():
        yield f"transformers' {name}() was replaced: undo that patch"


def _of_the_model(model: Any, tuned: bool) -> Iterator[str]:
    for name in vars(model):  # PEFT's prompt tuning works this way.
        is_method = name != "forward" and inspect.isfunction(getattr(type(model), name, None))
        if is_method and is_replaced(model, name) and not (tuned and name == "generate"):
            yield f"the model's {name} was replaced: delete that attribute"
    if autocasts_around(model) is None:
        yield "the model's forward was replaced by code that is not accelerate's or TRL's: delete that attribute"
    if compat.has_generation_settings(model.config):
        yield "model.config holds generation settings: move them to model.generation_config"
    if has_global_hooks():
        yield "forward hooks are registered for all modules: remove them"
    if len({weight.device for weight in model.parameters()}) > 1:
        yield "the model is spread over several devices: load it onto one"
    if any(map(is_sharded, model.modules())):
        yield "the weights are sharded by FSDP or ZeRO-3: train with DDP or ZeRO-2"


def _of_the_layers(model: Any) -> Iterator[str]:
    culprits: dict[str, list[str]] = {}
    for path, layer, _ in compat.layers_of(model):
        for obstacle in _of_a_layer(model, layer):
            culprits.setdefault(obstacle, []).append(path or "the model")
    for obstacle, paths in culprits.items():
        others = f" and {len(paths) - MOST_NAMED} more" if len(paths) > MOST_NAMED else ""
        yield f"{', '.join(paths[:MOST_NAMED])}{others} {'has' if len(paths) == 1 else 'have'} {obstacle}"


def _of_a_layer(model: Any, layer: nn.Module) -> Iterator[str]:
    if hook := user_hook(layer, unless=lambda hook: is_known_hook(hook) or checkpoints.is_librarys_hook(hook)):
        yield f"the forward hook {hook}: remove it to take the fast path"
    if compat.unmerges_when_called(layer):
        yield "an adapter that is disabled, but still merged: call unmerge_adapter() first"
    if "forward" in vars(layer) and layer is not model and not checkpoints.has_librarys_forward(model, layer):
        yield "a replaced forward, as happens with offloading: load the model onto one device, or delete that attribute"

"""What only a language model's stock code runs correctly."""

import inspect
from typing import Any

from torch import nn

from hotlap.errors import Unsupported
from hotlap.hf import compat
from hotlap.tuning.attach import is_replaced
from hotlap.tuning.hooks import has_global_hooks, user_hook


def check_model(model: Any, *, tuned: bool = False) -> None:
    """Raises `Unsupported` with the first obstacle."""
    check_loop(model)
    for name in vars(model):  # PEFT's prompt tuning works this way.
        is_method = inspect.isfunction(getattr(type(model), name, None))
        if is_method and is_replaced(model, name) and not (tuned and name == "generate"):
            raise Unsupported(f"the model's {name} was replaced")
    if getattr(model, "hf_quantizer", None) is not None:
        raise Unsupported("the model is quantised by another library")
    if compat.has_generation_settings(model.config):
        raise Unsupported("model.config holds settings that belong in model.generation_config")
    if has_global_hooks():
        raise Unsupported("forward hooks are registered for all modules")
    for path, layer, is_adapters in compat.layers_of(model):
        _check_layer(path or "the model", layer, is_adapters)
    if len({weight.device for weight in model.parameters()}) > 1:
        raise Unsupported("the model is spread over several devices")


def check_loop(model: Any) -> None:
    """The guard does not see these methods, because `forward` does not reach them."""
    if name := compat.foreign_loop_method(model):
        raise Unsupported(f"the model has a {name}() of its own")


def _check_layer(path: str, layer: nn.Module, is_adapters: bool) -> None:
    if hook := user_hook(layer):
        raise Unsupported(f"{path} has the forward hook {hook}: remove it to take the fast path")
    if "forward" in vars(layer):
        raise Unsupported(f"the forward of {path} was replaced, as happens with offloading")
    # Resizing the vocabulary and adding an adapter make new modules, which start in training mode.
    has_modes = isinstance(layer, nn.Dropout) if is_adapters else type(layer) not in (nn.Linear, nn.Embedding)
    if layer.training and has_modes:
        raise Unsupported("the model is in training mode: call model.eval()")

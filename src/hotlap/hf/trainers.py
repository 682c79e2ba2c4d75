"""What trainers leave on a model that changes nothing for generation, and how to set that aside."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from hotlap.guard.origin import module_of
from hotlap.hf import compat
from hotlap.hf.adapters import names_in
from hotlap.torch_compat import hooks_of

# By package and qualified name: the variable in which each wrapper keeps the `forward` inside it.
_WRAPPERS = {
    ("accelerate", "convert_outputs_to_fp32.<locals>.forward"): "model_forward",
    ("accelerate", "ConvertOutputsToFp32"): "model_forward",
    ("torch", "autocast_decorator.<locals>.decorate_autocast"): "func",
    ("trl", "add_fused_lm_head.<locals>._fused_forward"): "original_forward",
}
# For gradient checkpointing, they make the embeddings ask for a gradient.
_HOOKS = {("transformers", "make_inputs_require_grads"), ("peft", "make_inputs_require_grad")}


def autocasts_around(model: nn.Module) -> list[torch.dtype] | None:
    """The dtypes to which the wrappers around `forward` cast, or None if one of them is not known."""
    own = type(model).forward
    forward: Any = vars(model).get("forward", own)
    dtypes = []
    while forward is not own:
        if isinstance(forward, types.MethodType) and forward.__self__ is model:
            forward = forward.__func__
            continue
        if (inner := _WRAPPERS.get(_origin(forward))) is None or inner not in (held := _variables(forward)):
            return None
        if (autocast := held.get("autocast_instance")) is not None:
            dtypes.append(autocast.fast_dtype)
        forward = held[inner]
    return dtypes


def is_known_hook(hook: Any) -> bool:
    package, name = _origin(hook)
    return (package, name.rpartition(".")[2]) in _HOOKS or names_in(hook) is not None


class Marks(NamedTuple):
    """What is on a model that a freshly loaded one lacks."""

    training: tuple[nn.Module, ...]  # layers that may compute something else in that mode
    hooks: list[tuple[dict[int, Any], int]]
    is_wrapped: bool
    autocasts: list[torch.dtype]

    @classmethod
    def on(cls, model: nn.Module) -> "Marks":
        layers = list(compat.layers_of(model))
        autocasts = autocasts_around(model)
        tables = [table for _, layer, _ in layers for table in hooks_of(layer)]
        return cls(
            training=tuple(
                layer for _, layer, is_adapters in layers if layer.training and _has_modes(layer, is_adapters)
            ),
            hooks=[(table, key) for table in tables for key, hook in table.items() if is_known_hook(hook)],
            is_wrapped="forward" in vars(model) and autocasts is not None,
            autocasts=autocasts or [],
        )

    @property
    def adapter_names(self) -> list[str] | None:
        """Of the call in progress. PEFT leaves its hooks behind if a call raises, and the latest one counts."""
        found = [names for table, key in self.hooks if (names := names_in(table[key])) is not None]
        return found[-1] if found else None

    @property
    def are_there(self) -> bool:
        return bool(self.training or self.hooks or self.is_wrapped)


@contextlib.contextmanager
def unmarked(model: nn.Module) -> Iterator[Marks]:
    """Within the block the model is in eval mode, and has none of the hooks and wrappers that are known here."""
    marks = Marks.on(model)
    with contextlib.ExitStack() as restore:
        for layer in marks.training:
            layer.training = False
            restore.callback(setattr, layer, "training", True)
        for table, key in reversed(marks.hooks):
            restore.callback(table.__setitem__, key, table.pop(key))
        if marks.is_wrapped:
            restore.callback(vars(model).__setitem__, "forward", vars(model).pop("forward"))
        yield marks


def is_sharded(layer: nn.Module) -> bool:
    """By FSDP or by DeepSpeed's ZeRO-3, which may also have gathered its weights for the moment."""
    if type(layer).__name__.startswith(("FSDP", "FullyShardedDataParallel")):
        return True
    weights = layer.parameters(recurse=False)
    return any(type(one).__name__ == "DTensor" or {"ds_id", "_fsdp_flattened"} & vars(one).keys() for one in weights)


def _has_modes(layer: nn.Module, is_adapters: bool) -> bool:
    """Resizing the vocabulary and adding an adapter make new modules, which start in training mode."""
    return isinstance(layer, nn.Dropout) if is_adapters else type(layer) not in (nn.Linear, nn.Embedding)


def _origin(value: Any) -> tuple[str, str]:
    """A function's own `__qualname__` may be that of the one that it wraps."""
    name = value.__code__.co_qualname if isinstance(value, types.FunctionType) else type(value).__qualname__
    return module_of(value).partition(".")[0], name


def _variables(wrapper: Any) -> dict[str, Any]:
    if not isinstance(wrapper, types.FunctionType):
        return dict(vars(wrapper))
    cells = zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}

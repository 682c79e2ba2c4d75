"""What the changes that the guard finds in a language model mean for its runners."""

from collections.abc import Iterator
from typing import Any

from hotlap.guard.digest import NO_EFFECT
from hotlap.guard.guard import Guard, Layer
from hotlap.hf import compat

# `generate` reads them at each call, or `save_pretrained` writes them.
_IDLE_CONFIG = NO_EFFECT | {"architectures", "dtype", "use_cache"}
# The first is read at each call, and the others only in training mode.
_IDLE_ATTRIBUTES = ("generation_config", "gradient_checkpointing", "_gradient_checkpointing_func")


def guard_of(model: Any) -> Guard:
    return Guard(model, lambda layer, name: name in _IDLE_ATTRIBUTES or compat.changes_by_itself(layer, name))


def changes(now: Guard, earlier: Guard) -> list[str]:
    """The paths of the settings that may change the results."""
    return [path for path in now.changes_since(earlier, earlier.settings) if _has_effect(path, now)]


def needs_verifying(paths: list[str], now: Guard) -> bool:
    """Some programs switch adapters at every call, which only selects other weights."""
    for path in paths:
        holder, _, name = path.rpartition(".")
        layer = now.settings.get(holder)
        if name not in compat.ADAPTER_SWITCHES or not (
            isinstance(layer, Layer) and compat.is_adapter_class(layer.kind)
        ):
            return True
    return False


def reasons_to_tune_again(now: Guard, verified: Guard) -> Iterator[str]:
    """A compiled runner may not notice new code."""
    yield from (f"{name} was replaced" for name in verified.code.replaced())
    for path, before in verified.settings.items():
        after = now.settings.get(path)
        kinds = {one.kind for one in (before, after) if isinstance(one, Layer)}
        if len(kinds) > 1 and not any(map(compat.is_adapter_class, kinds)):
            yield f"{path} has another class"


def _has_effect(path: str, guard: Guard) -> bool:
    holder, _, name = path.rpartition(".")
    if holder.endswith("config"):
        return name in guard.code.names if name.endswith("_token_id") else name not in _IDLE_CONFIG
    # Trainers leave notes on the model itself.
    is_on_model = not holder and name.isidentifier() and not isinstance(guard.settings.get(path), Layer)
    return not is_on_model or name in guard.code.names

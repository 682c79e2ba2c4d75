"""Different LoRA adapters for the rows of one batch, as PEFT's `adapter_names` chooses them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from hotlap.engine.batch import Batch
from hotlap.engine.kv_cache import CacheSpec, KVCache
from hotlap.errors import Unsupported
from hotlap.hf import compat
from hotlap.hf.forward_runner import ForwardRunner

NO_ADAPTER = "__base__"


def adapters_of(model: nn.Module) -> list[str]:
    """What a sequence's `adapter` counts in. The active one is first, so 0 means the same to every runner."""
    layers = [layer for layer in _adapter_layers(model) if "lora_A" in layer._modules]
    active = [] if not layers or layers[0].disable_adapters else layers[0].active_adapters[:1]
    names = {name for layer in layers for name in (*layer.lora_A, *layer.lora_embedding_A)}
    return list(dict.fromkeys([*active, NO_ADAPTER, *sorted(names)]))


def is_only_active(model: nn.Module, name: str) -> bool:
    """Whether a call that chooses no adapter gets just this one."""
    layers = _adapter_layers(model)
    if name == NO_ADAPTER:
        return all(layer.disable_adapters for layer in layers)
    return all(not layer.disable_adapters and list(layer.active_adapters) == [name] for layer in layers)


def check_mixable(model: nn.Module) -> None:
    """PEFT raises for some of these, and ignores the names for the others."""
    layers = _adapter_layers(model)
    wrapped = [layer._modules.get("token_adapter") for layer in layers]  # Their wrapper takes the names for them.
    names = set(adapters_of(model)) - {NO_ADAPTER}
    for layer in layers:
        if layer.disable_adapters or getattr(layer, "merged", False):
            raise Unsupported("adapters are chosen by row while they are disabled or merged: enable and unmerge them")
        if not compat.takes_adapter_names(layer) and layer not in wrapped:
            raise Unsupported(f"adapters are chosen by row, which PEFT cannot do for a {type(layer).__name__}")
        if len(layer.active_adapters) > 1:
            raise Unsupported("adapters are chosen by row while several are active: make one of them the active one")
        if variants := getattr(layer, "lora_variant", None):
            raise Unsupported(f"adapters are chosen by row, and {next(iter(variants))!r} is not plain LoRA: delete it")
        if "modules_to_save" in layer._modules and (lacking := names - set(layer.modules_to_save)):
            raise Unsupported(
                f"adapters are chosen by row, and {min(lacking)!r} has other modules_to_save than the rest: "
                "choose one for all rows with set_adapter"
            )


def names_in(hook: Any) -> list[str] | None:
    """For the length of a call with `adapter_names`, PEFT gives its layers such a hook."""
    is_pefts = isinstance(hook, functools.partial) and compat.is_adapter_names_hook(hook.func)
    return list(hook.keywords["adapter_names"]) if is_pefts else None


@contextlib.contextmanager
def using_adapters(model: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """One name for each row of the calls within the block. A single one also serves an image's patches."""

    def choose(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        repeats = len(args[0]) if len(names) == 1 and args else 1
        return args, kwargs | {"adapter_names": list(names) * repeats}

    with contextlib.ExitStack() as stack:
        for layer in filter(compat.takes_adapter_names, model.modules()):
            stack.enter_context(layer.register_forward_pre_hook(choose, with_kwargs=True))
        yield


class MixedAdaptersRunner(ForwardRunner):
    def __init__(self, model: Any, spec: CacheSpec, may_pad: bool) -> None:
        super().__init__(model, spec, may_pad)
        self.names = adapters_of(model)

    def run_members(self, batch: Batch, cache: KVCache, members: list[int]) -> torch.Tensor:
        names = [self.names[batch.spans[member].sequence.adapter] for member in members]
        with using_adapters(self.forward.call.model, names):
            return super().run_members(batch, cache, members)


def _adapter_layers(model: nn.Module) -> list[Any]:
    return list(filter(compat.can_be_disabled, model.modules()))

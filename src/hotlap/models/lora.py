"""Reads PEFT's layers as they are switched right now, without importing PEFT."""

from typing import Any

import torch

from hotlap.errors import Unsupported
from hotlap.kernels.embed import Rows
from hotlap.kernels.low_rank import LowRank

LARGEST_RANK = 256


def _is(module: Any, home: str, *names: str) -> bool:
    return type(module).__module__ == f"peft.{home}" and type(module).__name__ in names


def is_lora(module: Any) -> bool:
    return _is(module, "tuners.lora.layer", "Linear", "Embedding") or _is(module, "tuners.lora.bnb", "Linear4bit")


def is_pefts(module: Any) -> bool:
    return type(module).__module__.startswith("peft.")


def adapts_a_parameter(module: Any) -> bool:
    """As PEFT does for experts and routers, which have no linear layers."""
    return _is(module, "tuners.lora.layer", "ParamWrapper")


def _has_trainable_tokens(module: Any) -> bool:
    return _is(module, "utils.other", "TrainableTokensWrapper")


def chosen_copy(module: Any) -> Any:
    """With `modules_to_save`, each adapter has a whole module of its own."""
    if not _is(module, "utils.other", "ModulesToSaveWrapper"):
        return module
    names = _wrappers_adapters(module)
    return module.modules_to_save[names[0]] if names else module.original_module


def base_of(module: Any) -> Any:
    """The module whose weights are read, before whatever an adapter adds or replaces."""
    if is_lora(module):
        return module.base_layer
    return module.token_adapter.base_layer if _has_trainable_tokens(module) else chosen_copy(module)


def active_name(layer: Any) -> str | None:
    """Of the LoRA adapter that adds to the layer's output."""
    if not is_lora(layer):
        return None
    held = {*layer.lora_A, *layer.lora_embedding_A}
    names = [] if layer.disable_adapters or layer.merged else [name for name in layer.active_adapters if name in held]
    if len(names) > 1:
        raise Unsupported("several adapters are active in one layer")
    return names[0] if names else None


def low_rank(layer: Any, name: str) -> LowRank:
    """With DoRA, the caller also has to read its `magnitude`."""
    if name in layer.lora_embedding_A:
        down, up, is_plain = layer.lora_embedding_A[name], layer.lora_embedding_B[name], name not in layer.lora_variant
    else:
        down, up = layer.lora_A[name].weight, layer.lora_B[name].weight
        is_known = name not in layer.lora_variant or magnitude(layer, name) is not None
        is_plain = is_known and layer.lora_B[name].bias is None
    if not is_plain or len(down) > LARGEST_RANK:
        raise Unsupported(f"the adapter is not plain LoRA, or DoRA on a linear layer, of rank {LARGEST_RANK} or less")
    if not (down.is_contiguous() and up.is_contiguous()):
        raise Unsupported("the adapter's weights are not contiguous")
    if isinstance(layer.scaling[name], torch.Tensor):  # A swap fills it in place, which the guard does not see.
        raise Unsupported("the adapter's scaling is a tensor: leave out prepare_model_for_compiled_hotswap")
    return LowRank(down, up, float(layer.scaling[name]))


def magnitude(layer: Any, name: str) -> torch.Tensor | None:
    is_dora = _is(layer.lora_variant.get(name), "tuners.lora.variants", "DoraLinearVariant")
    return layer.lora_magnitude_vector[name].weight if is_dora else None


def trained_rows(module: Any) -> Rows | None:
    """Those of an embedding or a head that `trainable_token_indices` replaces."""
    if not _has_trainable_tokens(module):
        return None
    layer = module.token_adapter
    names = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
    if layer.disable_adapters or layer.merged or not names:
        return None
    if len(names) > 1:
        raise Unsupported("several adapters are active in one layer")
    values = layer.trainable_tokens_delta[names[0]]
    return Rows(torch.tensor(layer.token_indices[names[0]], device=values.device), values)


def _wrappers_adapters(wrapper: Any) -> list[str]:
    names = list(wrapper.active_adapters)
    return [] if wrapper.disable_adapters or not set(names) <= set(wrapper.modules_to_save) else names

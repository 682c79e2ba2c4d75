"""Everything that touches transformers' private names, or names that differ between its releases."""

import dataclasses
import inspect
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig
from transformers.generation import GenerateDecoderOnlyOutput

CACHE_NAMES = ("cache", "past_key_values")


def cache_argument(model: nn.Module) -> str | None:
    """The name under which `forward` takes a KV cache."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), None)


def cache_in(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def positions_of(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def resolve_config(model: Any, config: GenerationConfig | None, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The settings that `generate` would arrive at, and the options that it would pass on to the model."""
    return model._prepare_generation_config(config, **options)  # type: ignore[no-any-return]


def pad_token(config: GenerationConfig) -> torch.Tensor | None:
    """Of a config that `generate` has prepared."""
    return config._pad_token_tensor


def generation_output(cache: Any, **fields: Any) -> GenerateDecoderOnlyOutput:
    name = next(field.name for field in dataclasses.fields(GenerateDecoderOnlyOutput) if field.name in CACHE_NAMES)
    return GenerateDecoderOnlyOutput(**fields, **{name: cache})


def forget_static_cache_length(model: nn.Module) -> None:
    """`generate` makes each static cache at least as long as the one before."""
    vars(model).pop("_previous_max_cache_length", None)


def foreign_loop_method(model: Any) -> str | None:
    """A method that the stock loop calls and ours does not, if someone else has written it."""
    names = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill", "_sample")
    return next((n for n in names if not getattr(type(model), n).__module__.startswith("transformers.")), None)


def adapter_state(module: nn.Module) -> str | None:
    """What decides the output of one of PEFT's layers, beside its weights."""
    found = vars(module)
    if "_disable_adapters" not in found:
        return None
    return repr([found.get(name) for name in ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")])

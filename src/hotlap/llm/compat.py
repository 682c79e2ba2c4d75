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


def has_generation_settings(config: Any) -> bool:
    """`generate` refuses such a model config. Finding out takes it longer than all its other preparations."""
    return bool(config._get_generation_parameters())


def resolve_config(model: Any, config: GenerationConfig | None, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The settings that `generate` would arrive at, and the options that it would pass on to the model."""
    if config is not None:
        return model._prepare_generation_config(config, **options)  # type: ignore[no-any-return]
    resolved, _ = model._prepare_generation_config(GenerationConfig())  # This leaves out the check above.
    others = resolved.update(**options)
    if resolved.cache_implementation == "hybrid":
        resolved.cache_implementation = None
    return resolved, others


def with_resolved_config(model: Any, config: GenerationConfig, others: dict[str, Any]) -> Any:
    """A stand-in for `model` in `generate`, which does not resolve the settings a second time."""
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model))
    vars(stand_in)["_prepare_generation_config"] = lambda _, **left: (config, {k: left[k] for k in others if k in left})
    return stand_in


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

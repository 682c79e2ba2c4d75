"""Everything that touches transformers' private names, or names that differ between its releases."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, GenerationMixin, cache_utils
from transformers.cache_utils import LinearAttentionLayer
from transformers.generation import GenerateDecoderOnlyOutput

from hotlap.guard.origin import module_of

CACHE_NAMES = ("cache", "past_key_values")
ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")  # of PEFT's layers
_LOOP_METHODS = (
    "generate", "prepare_inputs_for_generation", "_prepare_position_ids_for_generation",
    "_update_model_kwargs_for_generation", "_prefill", "_sample",
)  # fmt: skip
_PREPARING_METHODS = ("_prepare_generation_config", "_prepare_cache_for_generation")
_CACHE_METHODS = [
    (kind, name)
    for kind in (
        cache_utils.DynamicCache, cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer,
        cache_utils.StaticCache, cache_utils.StaticLayer, cache_utils.StaticSlidingWindowLayer,
    )
    for name in ("update", "get_seq_length", "get_mask_sizes")
]  # fmt: skip


def cache_argument(model: nn.Module) -> str | None:
    """The name under which `forward` takes a KV cache."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), None)


def cache_in(arguments: dict[str, Any]) -> Any:
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def storing_layers(cache: Any) -> list[Any]:
    """Of keys. The last layers may read an earlier one's, and some releases keep an empty place for them."""
    layers = [layer for layer in cache.layers if not is_recurrent(layer)]
    while layers and type(layers[-1]).__name__ == "DummyLayer":
        layers.pop()
    return layers


def is_recurrent(layer: Any) -> bool:
    """Whether this layer of a cache holds one convolution's inputs and one state, and no history of them."""
    return type(layer) is LinearAttentionLayer and layer.number_of_states == 1 and not layer.record_past


def states_of(layer: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The convolution's last inputs [rows, channels, width], and the state [rows, heads, keys, values]."""
    return layer.conv_states[0], layer.recurrent_states[0]


def set_states(layer: Any, inputs: torch.Tensor, state: torch.Tensor, length: int) -> None:
    layer.update_conv_state(inputs)
    layer.update_recurrent_state(state)
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)


def widen_states(cache: Any, dtype: torch.dtype) -> None:
    """A recurrent layer rounds each later state to the dtype of its first, which autocast may have lowered."""
    for layer in filter(is_recurrent, cache.layers):
        for states in (layer.conv_states, layer.recurrent_states):
            states[0] = states[0].to(torch.promote_types(states[0].dtype, dtype))


def positions_of(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


def ropes_of(config: Any) -> list[dict[str, Any]]:
    """The parameters of the model's rope, or of each kind of layer's."""
    found = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [one for one in (found, *found.values()) if isinstance(one, dict) and "rope_type" in one]


def long_rope_switch(config: Any) -> int | None:
    """The length past which a long rope takes its other frequencies."""
    ropes = [rope for rope in ropes_of(config) if rope["rope_type"] == "longrope"]
    return min((rope["original_max_position_embeddings"] for rope in ropes), default=None)


def restarts_at_switch(config: Any) -> bool:
    """Whether its `generate` is meant to compute the whole text again there. The others keep their cache."""
    return bool(config.model_type.startswith("phi"))


def reads_cache_length(config: Any) -> bool:
    """Llama 4 scales its queries by their column, padding included, but only in texts too long to try it on."""
    return bool(getattr(config.get_text_config(), "attn_temperature_tuning", False))


def dynamic_rope_length(config: Any) -> int | None:
    """The length from which a dynamic rope stretches, and stays stretched for the next call."""
    return positions_of(config) if any("dynamic" in rope["rope_type"] for rope in ropes_of(config)) else None


def layer_configs(config: Any) -> list[Any]:
    """One for each layer. Where layers differ, as Gemma 4's heads do, the model's config refuses to answer for all."""
    text = config.get_text_config()
    if getattr(text, "is_heterogeneous", False):
        return list(text.per_layer_config)
    return [text] * (getattr(text, "num_hidden_layers", None) or 1)


def expert_counts(config: Any) -> tuple[int | None, int | None]:
    """How many experts a token passes through in a layer, and how many there are."""
    text = config.get_text_config()

    def first(*names: str) -> int | None:
        return next((value for name in names if type(value := getattr(text, name, None)) is int), None)

    chosen = first("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    return chosen, first("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


def experts_implementation(config: Any) -> str | None:
    return config.get_text_config()._experts_implementation  # type: ignore[no-any-return]


def with_experts_implementation(config: Any, name: str) -> Any:
    config = copy.copy(config)
    config._experts_implementation_internal = name
    return config


def shared_kv_sources(config: Any) -> list[int]:
    """Gemma's last layers keep no keys. Each reads those of the last layer of its kind that does."""
    text = config.get_text_config()
    if not (count := getattr(text, "num_kv_shared_layers", 0)):
        return []
    last_of = {kind: index for index, kind in enumerate(text.layer_types[:-count])}
    return [last_of[kind] for kind in text.layer_types[-count:]]


def changes_by_itself(layer: nn.Module, name: str) -> bool:
    """Whether transformers may give this attribute a new value in any call."""
    kinds = str(vars(layer).get("rope_type", ""))
    if ("longrope" in kinds or "dynamic" in kinds) and name.endswith(("inv_freq", "max_seq_len_cached")):
        return not name.endswith("original_inv_freq")
    return name in ("rope_deltas", "_cache", "_previous_max_cache_length")


def text_parts(model: Any) -> list[nn.Module]:
    """What text passes through, which leaves out towers for images and audio."""
    if model.config.get_text_config() is model.config:
        return [model]
    return [part for part in (model.get_decoder(), model.get_output_embeddings()) if part is not None]


def without_peft(model: Any) -> Any:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def adapter_changes_prompts(model: Any) -> bool:
    """Whether a PEFT model's own `generate` does more than call that of the model inside."""
    if not hasattr(type(model), "get_base_model"):
        return False
    config = model.active_peft_config
    return bool(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)) or config.peft_type in (
        "POLY",
        "XLORA",
    )


def logits_processors(model: Any, config: GenerationConfig, ids: torch.Tensor) -> Any:
    """Those that `generate` would build for a single prompt. It changes `config`."""
    model._prepare_special_tokens(config, kwargs_has_attention_mask=True, device=ids.device)
    return model._get_logits_processor(config, ids.shape[1], ids, device=ids.device, model_kwargs={})


def prefill(model: Any, ids: torch.Tensor, config: GenerationConfig, prepared: dict[str, Any]) -> torch.Tensor:
    """The first step of stock's loop. It fills the cache in `prepared`, and returns the last token's logits."""
    return model._prefill(ids, config, prepared).logits[:, -1]  # type: ignore[no-any-return]


def decode(model: Any, ids: torch.Tensor, tokens: torch.Tensor, prepared: dict[str, Any]) -> Iterator[torch.Tensor]:
    """The logits of the later steps of stock's loop, if it draws these `tokens` [batch, steps]."""
    for column in tokens.split(1, 1):
        ids = torch.cat([ids, column], 1)
        prepared = model._update_model_kwargs_for_generation({}, prepared)
        inputs = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **prepared)
        yield model(**inputs, return_dict=True).logits[:, -1]


def batching_processors(model: Any, config: GenerationConfig) -> Any:
    """Those that `generate_batch` builds, before it drops some."""
    with warnings.catch_warnings(action="ignore"):  # of a prompt that it was not given
        return model._get_logits_processor(config)


def has_generation_settings(config: Any) -> bool:
    """`generate` refuses such a model config. Finding out takes it longer than all its other preparations."""
    return bool(config._get_generation_parameters())


class _Validated(GenerationConfig):
    """For settings that were validated as arguments. In a config they would draw other warnings."""

    def validate(self, *_: Any, **__: Any) -> None:
        pass

    def __deepcopy__(self, _: object) -> "_Validated":
        return copy.copy(self)  # Arguments are not copied either.


class Defaults:
    """A model's generation settings. Working them out takes half a millisecond, so they are kept until they change."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.defaults: tuple[dict[str, Any], GenerationConfig] | None = None  # the model's own, and resolved

    def resolve(self, config: GenerationConfig | None, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The settings that `generate` would arrive at, and the options that it would pass on to the model."""
        if config is not None:
            return self.model._prepare_generation_config(config, **options)  # type: ignore[no-any-return]
        own, defaults = vars(self.model.generation_config), self.defaults
        if defaults is None or not _equal(defaults[0], own):
            # With a config of ours, it leaves out `has_generation_settings`.
            defaults = self.defaults = copy.deepcopy(own), self.model._prepare_generation_config(GenerationConfig())[0]
        resolved = copy.copy(defaults[1])
        others = resolved.update(**options)
        if resolved.cache_implementation == "hybrid":
            resolved.cache_implementation = None
        return resolved, others

    def in_a_config(self, arguments: dict[str, Any], without_cache: bool) -> dict[str, Any]:
        """With these `generate` leaves out `has_generation_settings`, and perhaps its cache. Call `resolve` first."""
        methods = ((getattr(self.model, name), getattr(GenerationMixin, name)) for name in _PREPARING_METHODS)
        has_own_way = any(getattr(bound, "__func__", None) is not usual for bound, usual in methods)
        if has_own_way or arguments.get("generation_config") is not None or self.defaults is None:
            return arguments
        defaults = vars(self.defaults[1])
        settings = {name: value for name, value in arguments.items() if name in defaults}
        if any(value is None and defaults[name] is not None for name, value in settings.items()):
            return arguments  # In a config, None stands for the default.
        config = _Validated()
        config.update(allow_custom_entries=True, **settings | ({"use_cache": False} if without_cache else {}))
        others = {name: value for name, value in arguments.items() if name not in settings}
        return others | {"generation_config": config}


def _equal(first: dict[str, Any], second: dict[str, Any]) -> bool:
    try:
        return first == second
    except (RuntimeError, ValueError):  # One holds a tensor or an array.
        return False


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
    """A method of the stock loop that someone else has written. A few of transformers' models have a `generate`."""
    if type(model).generate is not GenerationMixin.generate:
        return "generate"
    return next((name for name in _LOOP_METHODS if not is_stock(getattr(type(model), name))), None)


def foreign_cache_method() -> str | None:
    """The paged cache takes the place of transformers', so a patch of theirs would be left out."""
    return next((f"{kind.__name__}.{name}" for kind, name in _CACHE_METHODS if not is_stock(getattr(kind, name))), None)


def is_stock(function: Any) -> bool:
    """Whether transformers wrote it, and any wrapper around it is its own, PyTorch's or that of `hotlap run`."""
    while function is not None and module_of(function).startswith(("transformers.", "torch.", "hotlap.")):
        function = getattr(function, "__wrapped__", None)
    return function is None


def is_adapter(layer: nn.Module) -> bool:
    return "_disable_adapters" in vars(layer)


def can_be_disabled(layer: nn.Module) -> bool:
    """Some of PEFT's layers have the switch only in their class until it is first used."""
    return is_adapter(layer) or hasattr(type(layer), "_disable_adapters")


def unmerges_when_called(layer: nn.Module) -> bool:
    """PEFT then edits the weights, which it cannot do through a twin."""
    return bool(vars(layer).get("_disable_adapters") and vars(layer).get("merged_adapters"))


def takes_adapter_names(layer: nn.Module) -> bool:
    return any(kind.__name__ in ("LoraLayer", "AuxiliaryTrainingWrapper") for kind in type(layer).__mro__)


def is_adapter_names_hook(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return module_of(function).startswith("peft.") and name == "_adapter_names_pre_forward_hook"


def is_adapter_class(kind: type) -> bool:
    return kind.__module__.startswith("peft.")


def layers_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, bool]]:
    """Each with its path, and whether PEFT has added it."""
    found = [("", model, False)]
    for path, layer, is_added in found:
        is_added |= is_adapter(layer)
        yield path, layer, is_added
        found += [
            (f"{path}.{name}".lstrip("."), child, is_added and name != "base_layer")
            for name, child in layer.named_children()
        ]


def skip_initialization(layer: nn.Module) -> None:
    """While loading, transformers would fill the weights that it has not found with random floats."""
    layer._is_hf_initialized = True  # type: ignore[assignment]

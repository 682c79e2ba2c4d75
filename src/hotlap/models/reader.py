"""Reads transformers' modules. Anything that is not exactly as transformers builds it rules the model out."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hotlap.errors import Unsupported
from hotlap.kernels.activation import IDENTITY, Activation
from hotlap.kernels.embed import Embedding, Rope
from hotlap.kernels.linear import Epilogue, Projection
from hotlap.kernels.norm import Norm
from hotlap.kernels.packed import Packed
from hotlap.kernels.paged import Heads
from hotlap.layers.attention import ONLY_ROPE
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.layers.dora import Dora
from hotlap.layers.linear import Linear
from hotlap.layers.packed import PackedLinear
from hotlap.layers.quantized import QuantizedLinear
from hotlap.models import lora
from hotlap.models.known import ACTIVATIONS, text_model

FIXED_ROPES = ("default", "linear", "llama3", "yarn", "proportional")


def decoder(model: Any, read_layer: Callable[[int, Any], list[Layer]], **others: Any) -> Decoder:
    """Of a model whose parts have Llama's names. `others` are the fields that are not read as Llama's."""
    body = text_model(model)
    modules = body.layers[: body.config.num_hidden_layers]
    fields: dict[str, Any] = {
        "embedding": embedding(body.embed_tokens),
        "ropes": ropes(body.rotary_emb),
        "blocks": [read_layer(index, module) for index, module in enumerate(modules)],
        "norm": norm(body.norm),
        "head": linear("head", model.lm_head),
    }
    return Decoder(**fields | others)


def embedding(module: Any) -> Embedding:
    base, name = lora.base_of(module), lora.active_name(module)
    if not isinstance(base, nn.Embedding) or base.max_norm is not None:
        raise Unsupported("an embedding was replaced, or is renormalised")
    adapter = None if name is None else lora.low_rank(module, name)
    return Embedding(
        base.weight, getattr(base, "embed_scale", None), replaced=lora.trained_rows(module), adapter=adapter
    )


def ropes(module: Any) -> dict[str, Rope]:
    """The module has one, or one for each type of layer."""
    if isinstance(module.rope_type, dict):
        return {name: _fixed_rope(module, kind, f"{name}_") for name, kind in module.rope_type.items()}
    return {ONLY_ROPE: _long_rope(module) if module.rope_type == "longrope" else _fixed_rope(module, module.rope_type)}


def _fixed_rope(module: Any, kind: str, prefix: str = "") -> Rope:
    if kind not in FIXED_ROPES:
        raise Unsupported(f"it does not know the rope type {kind!r}")
    return Rope(getattr(module, f"{prefix}inv_freq"), number(getattr(module, f"{prefix}attention_scaling")))


def _long_rope(module: Any) -> Rope:
    switch = module.config.rope_parameters["original_max_position_embeddings"]

    def frequencies(position: int) -> torch.Tensor:
        """The module chooses them by the last position that it is given."""
        twin = copy.deepcopy(module)
        twin(twin.inv_freq, twin.inv_freq.new_full((1, 1), position, dtype=torch.long))
        return twin.inv_freq  # type: ignore[no-any-return]

    return Rope(frequencies(0), number(module.attention_scaling), frequencies(switch), switch)


def heads(attention: Any, **features: Any) -> Heads:
    num_heads = lora.base_of(attention.o_proj).in_features // attention.head_dim
    kv_heads = num_heads // attention.num_key_value_groups
    return Heads(num_heads, kv_heads, attention.head_dim, number(attention.scaling), **features)


def layer_type(attention: Any) -> str:
    return attention.config.layer_types[attention.layer_idx]  # type: ignore[no-any-return]


def window(attention: Any) -> int | None:
    """Of a model whose layers have types. Masks take it from the config, and FlashAttention from the module."""
    found = attention.config.sliding_window if layer_type(attention) == "sliding_attention" else None
    if getattr(attention, "sliding_window", found) != found:
        raise Unsupported(f"layer {attention.layer_idx} and the config disagree about the sliding window")
    return found


def linear(
    role: str, *modules: Any, scale: float = 1.0, activation: Activation = IDENTITY, gated: bool = False
) -> Linear:
    read = [_projection(module) for module in modules]
    projections = [projection for projection, _ in read]
    doras = [dora for _, dora in read if dora]
    if len({one.bias is None for one in projections}) > 1:
        raise Unsupported("only some of the projections that run together have a bias")
    if len({one.weight.dtype for one in projections}) > 1:
        raise Unsupported("the projections that run together are not all quantised in the same way")
    if any(one.scale is not None for one in projections):  # The kernels scale all of them or none.
        projections = [one if one.scale is not None else one._replace(scale=_ones(one)) for one in projections]
    replaced = [rows for module in modules if (rows := lora.trained_rows(module))]
    if replaced and role != "head":
        raise Unsupported("a projection has trainable tokens")
    epilogue = Epilogue(number(scale), activation, gated)
    return Linear(role, projections, epilogue, modules, doras, replaced=replaced[0] if replaced else None)


def norm(module: Any) -> Norm:
    module = lora.chosen_copy(module)
    if getattr(module, "weight", None) is None or not getattr(module, "with_scale", True):
        raise Unsupported("a norm has no weight")
    if type(module) is nn.LayerNorm:
        return Norm(module.weight, number(module.eps), centered=True, bias=module.bias)
    return Norm(module.weight, eps_of(module))


def eps_of(rms_norm: Any) -> float:
    return number(rms_norm.variance_epsilon if hasattr(rms_norm, "variance_epsilon") else rms_norm.eps)


def activation(module: Any) -> Activation:
    if type(module) not in ACTIVATIONS:
        raise Unsupported(f"it does not know the activation {type(module).__name__}")
    return Activation(ACTIVATIONS[type(module)])


def soft_cap(limit: float | None) -> Activation:
    return IDENTITY if limit is None else Activation("soft_cap", number(limit))


def number(value: Any) -> float:
    """The kernels keep it, and the guard does not see a tensor change in place."""
    if isinstance(value, torch.Tensor):
        raise Unsupported("one of the model's factors or limits is a tensor: make it a float")
    return float(value)


def _projection(module: Any) -> tuple[Projection, Dora | None]:
    base, name = lora.base_of(module), lora.active_name(module)
    adapter = None if name is None else lora.low_rank(module, name)
    magnitude = None if name is None else lora.magnitude(module, name)
    if type(base) is PackedLinear and magnitude is None:
        return _packed_projection(base.packed)._replace(bias=base.bias, adapter=adapter), None
    if type(base) is QuantizedLinear and magnitude is None:
        if (packed := base.packed) is not None:
            return Projection(packed, base.bias, adapter), None
        return Projection(base.codes, base.bias, adapter, base.scale), None
    if type(base) not in (nn.Linear, Conv1D):
        raise Unsupported(f"a projection{'' if magnitude is None else ' with DoRA'} is a {type(base).__name__}")
    weight = base.weight.T if type(base) is Conv1D else base.weight
    if adapter is None or magnitude is None:
        return Projection(weight, base.bias, adapter), None
    dora = Dora.of(weight, adapter, magnitude)
    return dora.projection(base.bias), dora


def _packed_projection(packed: Packed) -> Projection:
    """With one scale for each row, FP8 takes less work as plain bytes."""
    if packed.format == "fp8" and (packed.block_rows, packed.group) == (1, packed.shape[1]):
        return Projection(packed.words.view(torch.float8_e4m3fn), scale=packed.scales.view(-1))
    return Projection(packed)


def _ones(projection: Projection) -> torch.Tensor:
    assert isinstance(projection.weight, torch.Tensor)
    return projection.weight.new_ones(len(projection.weight), dtype=torch.float32)

"""Reads transformers' modules. Anything that is not exactly as transformers builds it rules the model out."""

import copy
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotlap.errors import Unsupported
from hotlap.guard.reach import Reach
from hotlap.kernels.embed import Rope
from hotlap.kernels.linear import Projection
from hotlap.kernels.norm import Norm
from hotlap.kernels.paged import Heads
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.layers.linear import Linear
from hotlap.layers.quantized import QuantizedLinear
from hotlap.models.lora import active_adapter, is_lora

FIXED_ROPES = ("default", "linear", "llama3", "yarn")


def decoder(model: Any, prefix: str, read_layer: Callable[[int, Any], list[Layer]]) -> Decoder:
    """Of a model whose classes' names start with `prefix`."""
    _check_modules(model, prefix)
    if foreign := Reach(model).foreign:
        raise Unsupported(f"it does not know the code at {next(iter(foreign))}")
    body = model.model
    if not getattr(model.config, "is_causal", True) or body.embed_tokens.max_norm is not None:
        raise Unsupported("the model's attention is not causal, or its embedding is renormalised")
    modules = body.layers[: model.config.num_hidden_layers]
    return Decoder(
        embedding=body.embed_tokens.weight,
        rope=rope(body.rotary_emb),
        layers=[layer for index, module in enumerate(modules) for layer in read_layer(index, module)],
        norm=rms_norm(body.norm),
        head=linear("head", model.lm_head),
    )


def rope(module: Any) -> Rope:
    if module.rope_type in FIXED_ROPES:
        return Rope(module.inv_freq, float(module.attention_scaling))
    if module.rope_type != "longrope":
        raise Unsupported(f"it does not know the rope type {module.rope_type!r}")
    switch = module.config.rope_parameters["original_max_position_embeddings"]

    def frequencies(position: int) -> torch.Tensor:
        """The module chooses them by the last position that it is given."""
        twin = copy.deepcopy(module)
        twin(twin.inv_freq, twin.inv_freq.new_full((1, 1), position, dtype=torch.long))
        return twin.inv_freq  # type: ignore[no-any-return]

    return Rope(frequencies(0), float(module.attention_scaling), frequencies(switch), switch)


def heads(attention: Any, window: int | None, norms: tuple[Norm, Norm] | None = None) -> Heads:
    num_heads = attention.o_proj.in_features // attention.head_dim
    kv_heads = num_heads // attention.num_key_value_groups
    return Heads(num_heads, kv_heads, attention.head_dim, float(attention.scaling), window, norms)


def linear(role: str, *modules: Any, gated: bool = False) -> Linear:
    projections = [_projection(module) for module in modules]
    if len({one.bias is None for one in projections}) > 1:
        raise Unsupported("only some of the projections that run together have a bias")
    return Linear(role, projections, gated)


def rms_norm(module: Any) -> Norm:
    return Norm(module.weight, float(module.variance_epsilon))


def require_silu(module: Any) -> None:
    if not _is_silu(module):
        raise Unsupported("the activation is not SiLU")


def _is_silu(module: Any) -> bool:
    return type(module) is nn.SiLU or type(module).__name__ == "SiLUActivation"


def _projection(module: Any) -> Projection:
    base, adapter = (module.base_layer, active_adapter(module)) if is_lora(module) else (module, None)
    if type(base) is QuantizedLinear:
        return Projection(base.codes, base.bias, adapter, base.scale)
    if type(base) is nn.Linear:
        return Projection(base.weight, base.bias, adapter)
    raise Unsupported(f"a projection was replaced by a {type(base).__name__}")


def _check_modules(model: Any, prefix: str) -> None:
    name = model.config.model_type
    home = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    parts = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
    known = {getattr(home, prefix + part) for part in parts} | {nn.Linear, nn.Embedding, nn.ModuleList}
    modules = [("the model", model)]
    for path, module in modules:
        module = module.base_layer if is_lora(module) else module
        if type(module) is QuantizedLinear:
            continue
        if type(module) not in known and type(module) is not nn.Dropout and not _is_silu(module):
            raise Unsupported(f"it does not know {path}, a {type(module).__name__}")
        for weight in module.parameters(recurse=False):
            if type(weight) is not nn.Parameter or weight.dtype != model.dtype or not weight.is_contiguous():
                raise Unsupported(f"the weights of {path} are not plain, contiguous {model.dtype} tensors")
        modules += module.named_children()

"""The Llama-like architectures that the fused step knows, and views of their weights.

Anything that is not exactly as transformers builds it rules the model out.
"""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hotlap.errors import Unsupported
from hotlap.kernels.linear import Projection
from hotlap.kernels.norm import Norm
from hotlap.llm.lora import active_adapter, is_lora
from hotlap.llm.quantize import QuantizedLinear


@dataclass(frozen=True)
class Family:
    prefix: str  # of its class names
    packed: bool = False  # one weight for query, key and value, and one for gate and up
    head_norms: bool = False  # on each query and key head
    window: Callable[[Any], int | None] = lambda attention: None


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", window=lambda attention: attention.config.sliding_window),
    "phi3": Family("Phi3", packed=True, window=lambda attention: attention.config.sliding_window),
    "qwen2": Family("Qwen2", window=lambda attention: attention.sliding_window),
    "qwen3": Family("Qwen3", head_norms=True, window=lambda attention: attention.sliding_window),
}
# Those whose frequencies stay the same from one token to the next. "longrope" switches once, and the loop sees to it.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope")


@dataclass(frozen=True)
class Block:
    attention_norm: Norm
    qkv: list[Projection]
    head_norms: tuple[Norm, Norm] | None
    scale: float
    window: int | None
    out: list[Projection]
    mlp_norm: Norm
    gate_up: list[Projection]
    down: list[Projection]


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    rope_scaling: float
    rotary_pairs: int
    blocks: list[Block]
    norm: Norm
    head: list[Projection]


def read_weights(model: Any) -> Weights:
    family = FAMILIES.get(model.config.model_type)
    if family is None:
        raise Unsupported(f"it knows {', '.join(FAMILIES)}, not {model.config.model_type}")
    _check_parts(model, family)
    body = model.model
    if body.rotary_emb.rope_type not in ROPE_TYPES:
        raise Unsupported(f"it does not know the rope type {body.rotary_emb.rope_type!r}")
    if not getattr(model.config, "is_causal", True) or body.embed_tokens.max_norm is not None:
        raise Unsupported("the model's attention is not causal, or its embedding is renormalised")
    blocks = [_block(layer, family) for layer in body.layers[: model.config.num_hidden_layers]]
    rope = float(body.rotary_emb.attention_scaling), len(body.rotary_emb.inv_freq)
    return Weights(body.embed_tokens.weight, *rope, blocks, _norm(body.norm), _projections(model.lm_head))


def _check_parts(model: Any, family: Family) -> None:
    name = model.config.model_type
    home = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    parts = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
    known = {getattr(home, family.prefix + part) for part in parts} | {nn.Linear, nn.Embedding, nn.ModuleList}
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


def _is_silu(module: Any) -> bool:
    return type(module) is nn.SiLU or type(module).__name__ == "SiLUActivation"


def _block(layer: Any, family: Family) -> Block:
    attention, mlp = layer.self_attn, layer.mlp
    if not _is_silu(mlp.activation_fn if family.packed else mlp.act_fn):
        raise Unsupported("the activation is not SiLU")
    if family.packed:
        qkv = _projections(attention.qkv_proj)
        gate_up = _projections(mlp.gate_up_proj)
    else:
        qkv = _projections(attention.q_proj, attention.k_proj, attention.v_proj)
        gate_up = _projections(mlp.gate_proj, mlp.up_proj)
    return Block(
        attention_norm=_norm(layer.input_layernorm),
        qkv=qkv,
        head_norms=(_norm(attention.q_norm), _norm(attention.k_norm)) if family.head_norms else None,
        scale=float(attention.scaling),
        window=family.window(attention),
        out=_projections(attention.o_proj),
        mlp_norm=_norm(layer.post_attention_layernorm),
        gate_up=gate_up,
        down=_projections(mlp.down_proj),
    )


def _projections(*layers: Any) -> list[Projection]:
    found = []
    for layer in layers:
        base, adapter = (layer.base_layer, active_adapter(layer)) if is_lora(layer) else (layer, None)
        if type(base) is QuantizedLinear:
            found.append(Projection(base.codes, base.bias, adapter, base.scale))
        elif type(base) is nn.Linear:
            found.append(Projection(base.weight, base.bias, adapter))
        else:
            raise Unsupported(f"a projection was replaced by a {type(base).__name__}")
    if len({one.bias is None for one in found}) > 1:
        raise Unsupported("only some of the projections that run together have a bias")
    return found


def _norm(layer: Any) -> Norm:
    return Norm(layer.weight, float(layer.variance_epsilon))

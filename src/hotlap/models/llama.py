"""Llama 2 and 3."""

from typing import Any

from hotlap.kernels.norm import Norm
from hotlap.layers.attention import Attention
from hotlap.layers.decoder import Decoder
from hotlap.layers.mlp import MLP
from hotlap.models import reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, lambda index, layer: [attention(index, layer), mlp(layer)])


def attention(index: int, layer: Any, **features: Any) -> Attention:
    """`features` are fields of `Heads`."""
    return attention_after(reader.norm(layer.input_layernorm), index, layer.self_attn, **features)


def mlp(layer: Any) -> MLP:
    return mlp_after(reader.norm(layer.post_attention_layernorm), layer.mlp)


def attention_after(norm: Norm | None, index: int, module: Any, **features: Any) -> Attention:
    return Attention(
        layer=index,
        norm=norm,
        qkv=reader.linear("qkv", module.q_proj, module.k_proj, module.v_proj),
        heads=reader.heads(module, **features),
        out=reader.linear("out", module.o_proj),
    )


def mlp_after(norm: Norm | None, module: Any, post_norm: Norm | None = None) -> MLP:
    activation = reader.activation(module.act_fn)
    return MLP(
        norm=norm,
        up=reader.linear("gate_up", module.gate_proj, module.up_proj, activation=activation, gated=True),
        down=reader.linear("down", module.down_proj),
        post_norm=post_norm,
    )

"""Phi-3 and 4: Mistral with one weight for query, key and value, and one for gate and up."""

from typing import Any

from hotlap.layers.attention import Attention
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.layers.mlp import MLP
from hotlap.models import reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    attention = Attention(
        layer=index,
        norm=reader.norm(layer.input_layernorm),
        qkv=reader.linear("qkv", layer.self_attn.qkv_proj),
        heads=reader.heads(layer.self_attn, window=layer.self_attn.config.sliding_window),
        out=reader.linear("out", layer.self_attn.o_proj),
    )
    return [attention, mlp(layer)]


def mlp(layer: Any) -> MLP:
    activation = reader.activation(layer.mlp.activation_fn)
    return MLP(
        norm=reader.norm(layer.post_attention_layernorm),
        up=reader.linear("gate_up", layer.mlp.gate_up_proj, activation=activation, gated=True),
        down=reader.linear("down", layer.mlp.down_proj),
    )

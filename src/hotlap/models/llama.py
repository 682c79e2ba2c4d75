"""Llama 2 and 3."""

from typing import Any

from hotlap.kernels.norm import Norm
from hotlap.layers.attention import Attention
from hotlap.layers.decoder import Decoder
from hotlap.layers.mlp import MLP
from hotlap.models import reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, "Llama", lambda index, layer: [attention(index, layer), mlp(layer)])


def attention(index: int, layer: Any, window: int | None = None, norms: tuple[Norm, Norm] | None = None) -> Attention:
    module = layer.self_attn
    return Attention(
        layer=index,
        norm=reader.rms_norm(layer.input_layernorm),
        qkv=reader.linear("qkv", module.q_proj, module.k_proj, module.v_proj),
        heads=reader.heads(module, window, norms),
        out=reader.linear("out", module.o_proj),
    )


def mlp(layer: Any) -> MLP:
    reader.require_silu(layer.mlp.act_fn)
    return MLP(
        norm=reader.rms_norm(layer.post_attention_layernorm),
        gate_up=reader.linear("gate_up", layer.mlp.gate_proj, layer.mlp.up_proj, gated=True),
        down=reader.linear("down", layer.mlp.down_proj),
    )

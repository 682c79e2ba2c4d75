"""OLMo 2: Llama with norms after its halves and not before, and on all queries and on all keys."""

from dataclasses import replace
from typing import Any

from hotlap.kernels.norm import Norm
from hotlap.layers.attention import Attention
from hotlap.layers.decoder import Decoder
from hotlap.layers.mlp import MLP
from hotlap.models import llama, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, lambda index, layer: [attention(index, layer), mlp(layer)])


def attention(index: int, layer: Any, window: int | None = None) -> Attention:
    return replace(
        llama.attention_after(None, index, layer.self_attn, window=window),
        qk_norms=qk_norms(layer.self_attn),
        post_norm=reader.norm(layer.post_attention_layernorm),
    )


def mlp(layer: Any) -> MLP:
    return llama.mlp_after(None, layer.mlp, post_norm=reader.norm(layer.post_feedforward_layernorm))


def qk_norms(module: Any) -> tuple[Norm, Norm]:
    return reader.norm(module.q_norm), reader.norm(module.k_norm)

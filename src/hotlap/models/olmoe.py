"""OLMoE: Llama with OLMo 2's norms on all queries and on all keys, and a mixture of experts."""

from dataclasses import replace
from typing import Any

from hotlap.errors import Unsupported
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, mixtral, olmo2, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    if layer.self_attn.config.clip_qkv is not None:
        raise Unsupported("it does not clip queries, keys and values, as clip_qkv asks")
    attention = replace(llama.attention(index, layer), qk_norms=olmo2.qk_norms(layer.self_attn))
    return [attention, mixtral.moe(layer, layer.mlp.gate, bool(layer.mlp.gate.norm_topk_prob))]

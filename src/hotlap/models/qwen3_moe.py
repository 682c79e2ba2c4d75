"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, mixtral, qwen3, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    attention = qwen3.attention(index, layer, layer.self_attn.config.sliding_window)
    if not hasattr(layer.mlp, "experts"):
        return [attention, llama.mlp(layer)]
    return [attention, mixtral.moe(layer, layer.mlp.gate, bool(layer.mlp.gate.norm_topk_prob))]

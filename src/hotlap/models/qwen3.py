"""Qwen3: Qwen2 with a norm on each query head and each key head."""

from typing import Any

from hotlap.layers.attention import Attention
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    return [attention(index, layer, reader.window(layer.self_attn)), llama.mlp(layer)]


def attention(index: int, layer: Any, window: int | None) -> Attention:
    norms = reader.norm(layer.self_attn.q_norm), reader.norm(layer.self_attn.k_norm)
    return llama.attention(index, layer, window=window, norms=norms)

"""Qwen2 and 2.5, and Ministral: Llama with a sliding window in some layers."""

from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    return [llama.attention(index, layer, window=reader.window(layer.self_attn)), llama.mlp(layer)]

"""Qwen2 and 2.5: Llama with a sliding window in some layers."""

from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, "Qwen2", _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    return [llama.attention(index, layer, layer.self_attn.sliding_window), llama.mlp(layer)]

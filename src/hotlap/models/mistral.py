"""Mistral: Llama with a sliding window."""

from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    return [llama.attention(index, layer, window=layer.self_attn.config.sliding_window), llama.mlp(layer)]

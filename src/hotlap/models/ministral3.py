"""Ministral 3: Mistral whose queries grow with their position."""

from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    config = layer.self_attn.config
    rope = config.rope_parameters
    growth = float(rope["llama_4_scaling_beta"]), int(rope["original_max_position_embeddings"])
    return [llama.attention(index, layer, window=config.sliding_window, growth=growth), llama.mlp(layer)]

"""Qwen3: Qwen2 with a norm on each query head and each key head."""

from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, "Qwen3", _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    module = layer.self_attn
    norms = reader.rms_norm(module.q_norm), reader.rms_norm(module.k_norm)
    return [llama.attention(index, layer, module.sliding_window, norms), llama.mlp(layer)]

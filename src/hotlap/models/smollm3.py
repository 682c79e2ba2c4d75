"""SmolLM3: Qwen2 with no rope in some layers."""

from dataclasses import replace
from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    attention = llama.attention(index, layer, window=reader.window(layer.self_attn))
    return [attention if layer.self_attn.use_rope else replace(attention, rope=None), llama.mlp(layer)]

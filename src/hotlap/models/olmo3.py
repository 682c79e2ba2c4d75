"""OLMo 3: OLMo 2 with a sliding window in some layers, and a rope for each type of layer."""

from dataclasses import replace
from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import olmo2, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    attention = olmo2.attention(index, layer, reader.window(layer.self_attn))
    return [replace(attention, rope=reader.layer_type(layer.self_attn)), olmo2.mlp(layer)]

"""The text model of Qwen3-VL, with or without experts: Qwen3 without windows. For text, the rope's axes agree."""

from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, mixtral, qwen3, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    has_experts = hasattr(layer.mlp, "experts")
    mlp = mixtral.moe(layer, layer.mlp.gate, renormalize=True) if has_experts else llama.mlp(layer)
    return [qwen3.attention(index, layer, window=None), mlp]

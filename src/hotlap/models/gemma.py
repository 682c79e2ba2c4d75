"""Gemma 1: Llama with scaled embeddings, GELU, and norms whose weights start from zero."""

from typing import Any

from hotlap.kernels.norm import Norm
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers, norm=norm(model.model.norm))


def _layers(index: int, layer: Any) -> list[Layer]:
    return [
        llama.attention_after(norm(layer.input_layernorm), index, layer.self_attn),
        llama.mlp_after(norm(layer.post_attention_layernorm), layer.mlp),
    ]


def norm(module: Any) -> Norm:
    found = reader.norm(module)
    return found if found.centered else found._replace(offset=1.0)

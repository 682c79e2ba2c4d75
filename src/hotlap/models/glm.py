"""GLM-4: Llama with an interleaved rope and Phi-3's MLP. Its later models also have norms after both halves."""

from dataclasses import replace
from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, phi3, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    attention = llama.attention(index, layer, interleaved=True)
    mlp = phi3.mlp(layer)
    if layer.self_attn.config.model_type == "glm4":
        attention = replace(attention, post_norm=reader.norm(layer.post_self_attn_layernorm))
        mlp = replace(mlp, post_norm=reader.norm(layer.post_mlp_layernorm))
    return [attention, mlp]

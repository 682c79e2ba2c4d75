"""gpt-oss: Mixtral with attention sinks, a window in some layers, biases, and a clamped gate."""

from typing import Any

from hotlap.errors import Unsupported
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, mixtral, reader


def read(model: Any) -> Decoder:
    if len(model.model.layers) != model.config.num_hidden_layers:
        raise Unsupported("the model has another number of layers than its config")
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    attention = llama.attention(index, layer, window=reader.window(layer.self_attn), sinks=layer.self_attn.sinks)
    return [attention, mixtral.moe(layer, layer.mlp.router, renormalize=True)]

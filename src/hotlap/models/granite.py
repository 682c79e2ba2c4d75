"""Granite: Llama with multipliers for the embeddings, for what each layer adds, and for the logits."""

from dataclasses import replace
from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import llama, reader


def read(model: Any) -> Decoder:
    body = model.model
    return reader.decoder(
        model,
        _layers,
        embedding=reader.embedding(body.embed_tokens)._replace(multiplier=reader.number(body.embedding_multiplier)),
        head=reader.linear("head", model.lm_head, scale=1 / model.config.logits_scaling),
    )


def _layers(index: int, layer: Any) -> list[Layer]:
    out = reader.linear("out", layer.self_attn.o_proj, scale=layer.residual_multiplier)
    down = reader.linear("down", layer.mlp.down_proj, scale=layer.residual_multiplier)
    return [replace(llama.attention(index, layer), out=out), replace(llama.mlp(layer), down=down)]

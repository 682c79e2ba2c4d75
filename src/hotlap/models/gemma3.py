"""Gemma 3: Gemma 2 with norms on the heads in place of the scores' cap, and a rope for each type of layer."""

from dataclasses import replace
from typing import Any

import torch

from hotlap.errors import Unsupported
from hotlap.kernels.embed import Embedding
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import gemma, gemma2, reader
from hotlap.models.known import text_model


def read(model: Any) -> Decoder:
    body = text_model(model)
    embedding = reader.embedding(body.embed_tokens)
    soft_cap = body.config.final_logit_softcapping
    if body is not model.model:
        if soft_cap is not None:
            raise Unsupported("the config caps the logits, which the model with images does not do")
        if model.config.image_token_id >= model.model.vocab_size:
            embedding = with_alias(embedding, [model.config.image_token_id], 0)
    head = reader.linear("head", model.lm_head, activation=reader.soft_cap(soft_cap))
    return reader.decoder(model, _layers, embedding=embedding, norm=gemma.norm(body.norm), head=head)


def _layers(index: int, layer: Any) -> list[Layer]:
    module = layer.self_attn
    attention = gemma2.attention(index, layer, norms=(gemma.norm(module.q_norm), gemma.norm(module.k_norm)))
    return [replace(attention, rope=reader.layer_type(module)), gemma2.mlp(layer)]


def with_alias(embedding: Embedding, tokens: list[int], stand_in: int) -> Embedding:
    """The model looks up `stand_in` for the tokens that hold an image's place."""
    aliases = torch.arange(max(len(embedding.table), max(tokens) + 1), dtype=torch.int32, device=embedding.table.device)
    aliases[tokens] = stand_in
    return embedding._replace(aliases=aliases)

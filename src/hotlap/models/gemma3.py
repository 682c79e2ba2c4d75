"""Gemma 3: Gemma 2 with norms on the heads in place of the scores' cap, and a rope for each type of layer."""

from dataclasses import replace
from typing import Any

from hotlap.errors import Unsupported
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.models import gemma, gemma2, reader
from hotlap.models.known import text_model


def read(model: Any) -> Decoder:
    body = text_model(model)
    soft_cap = body.config.final_logit_softcapping
    if body is not model.model and soft_cap is not None:
        raise Unsupported("the config caps the logits, which the model with images does not do")
    head = reader.linear("head", model.lm_head, activation=reader.soft_cap(soft_cap))
    return reader.decoder(model, _layers, norm=gemma.norm(body.norm), head=head)


def _layers(index: int, layer: Any) -> list[Layer]:
    module = layer.self_attn
    attention = gemma2.attention(index, layer, norms=(gemma.norm(module.q_norm), gemma.norm(module.k_norm)))
    return [replace(attention, rope=reader.layer_type(module)), gemma2.mlp(layer)]

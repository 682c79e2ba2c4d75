"""Gemma 2: Gemma 1 with norms after both halves too, a window in some layers, and soft caps."""

from dataclasses import replace
from typing import Any

from hotlap.layers.attention import Attention
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.layers.mlp import MLP
from hotlap.models import gemma, llama, reader


def read(model: Any) -> Decoder:
    head = reader.linear("head", model.lm_head, activation=reader.soft_cap(model.config.final_logit_softcapping))
    return reader.decoder(model, _layers, norm=gemma.norm(model.model.norm), head=head)


def _layers(index: int, layer: Any) -> list[Layer]:
    module = layer.self_attn
    # Where transformers lets this model run with SDPA at all, it leaves the cap out.
    soft_cap = None if module.config._attn_implementation == "sdpa" else module.attn_logit_softcapping
    return [attention(index, layer, soft_cap=soft_cap), mlp(layer)]


def attention(index: int, layer: Any, **features: Any) -> Attention:
    window = reader.window(layer.self_attn)
    found = llama.attention_after(gemma.norm(layer.input_layernorm), index, layer.self_attn, window=window, **features)
    return replace(found, post_norm=gemma.norm(layer.post_attention_layernorm))


def mlp(layer: Any) -> MLP:
    before, after = gemma.norm(layer.pre_feedforward_layernorm), gemma.norm(layer.post_feedforward_layernorm)
    return llama.mlp_after(before, layer.mlp, post_norm=after)

"""Mixtral: Mistral with a mixture of experts in place of the MLP."""

from typing import Any

from hotlap.kernels.linear import Projection
from hotlap.kernels.routing import Routing
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.layers.linear import Linear
from hotlap.layers.moe import MoE, Routed
from hotlap.models import llama, reader
from hotlap.models.experts import read_experts


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    attention = llama.attention(index, layer, window=layer.self_attn.config.sliding_window)
    return [attention, moe(layer, layer.mlp.gate, renormalize=True)]


def moe(layer: Any, router: Any, renormalize: bool) -> MoE:
    return MoE(
        norm=reader.norm(layer.post_attention_layernorm),
        router=Linear("router", [Projection(router.weight, getattr(router, "bias", None))]),
        routed=Routed(Routing(router.top_k, renormalize), read_experts(layer.mlp.experts)),
    )

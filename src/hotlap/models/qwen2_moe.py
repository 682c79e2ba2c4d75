"""Qwen2-MoE: Qwen2 with a mixture of experts in some or all layers, and one expert that all tokens share."""

from dataclasses import replace
from typing import Any

from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.layers.moe import MoE, SharedExpert
from hotlap.models import llama, mixtral, reader


def read(model: Any) -> Decoder:
    return reader.decoder(model, _layers)


def _layers(index: int, layer: Any) -> list[Layer]:
    attention = llama.attention(index, layer, window=reader.window(layer.self_attn))
    block = layer.mlp
    if not hasattr(block, "experts"):
        return [attention, llama.mlp(layer)]
    return [attention, moe(layer, bool(block.gate.norm_topk_prob))]


def moe(layer: Any, renormalize: bool) -> MoE:
    block = layer.mlp
    expert = llama.mlp_after(None, block.shared_expert)
    shared = SharedExpert(expert.up, expert.down, gate=reader.linear("router", block.shared_expert_gate))
    return replace(mixtral.moe(layer, block.gate, renormalize), shared=shared)

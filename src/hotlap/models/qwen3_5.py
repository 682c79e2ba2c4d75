"""Qwen3.5, 3.6 and Qwen3-Next: gated delta nets between layers of gated attention, with or without experts."""

from dataclasses import replace
from typing import Any

from torch import nn

from hotlap.errors import Unsupported
from hotlap.kernels.delta_net import DeltaHeads
from hotlap.kernels.norm import Norm
from hotlap.kernels.paged import Layout
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.layers.delta_net import DeltaNet
from hotlap.models import gemma, llama, qwen2_moe, reader
from hotlap.models.known import text_model

SILU = ("silu", "swish")


def read(model: Any) -> Decoder:
    body = text_model(model)
    is_recurrent = [hasattr(layer, "linear_attn") for layer in body.layers]

    def layers(index: int, layer: Any) -> list[Layer]:
        place = is_recurrent[:index].count(is_recurrent[index])
        mixer = _delta_net if is_recurrent[index] else _attention
        return [mixer(place, gemma.norm(layer.input_layernorm), layer), _feed_forward(layer)]

    return reader.decoder(model, layers, norm=gemma.norm(body.norm))


def _attention(place: int, norm: Norm, layer: Any) -> Layer:
    module = layer.self_attn
    norms = gemma.norm(module.q_norm), gemma.norm(module.k_norm)
    return llama.attention_after(norm, place, module, norms=norms, layout=Layout.GATED)


def _delta_net(place: int, norm: Norm, layer: Any) -> Layer:
    module = layer.linear_attn
    if module.activation not in SILU or getattr(module.norm, "activation", "silu") not in SILU:
        raise Unsupported("a delta net has another activation than SiLU")
    convolution = module.conv1d
    if not isinstance(convolution, nn.Conv1d) or convolution.bias is not None:
        raise Unsupported("a delta net's convolution has an adapter or a bias")
    by_key_head = hasattr(module, "in_proj_qkvz")
    heads = DeltaHeads(
        key_heads=module.num_k_heads,
        value_heads=module.num_v_heads,
        key_dim=module.head_k_dim,
        value_dim=module.head_v_dim,
        convolution=convolution.weight,
        log_rates=module.A_log,
        rate_biases=module.dt_bias,
        norm=reader.norm(module.norm),
        by_key_head=by_key_head,
    )
    qkvz = [module.in_proj_qkvz] if by_key_head else [module.in_proj_qkv, module.in_proj_z]
    ba = [module.in_proj_ba] if by_key_head else [module.in_proj_b, module.in_proj_a]
    out = reader.linear("out", module.out_proj)
    return DeltaNet(place, norm, reader.linear("qkv", *qkvz), reader.linear("router", *ba), heads, out)


def _feed_forward(layer: Any) -> Layer:
    norm = gemma.norm(layer.post_attention_layernorm)
    if not hasattr(layer.mlp, "experts"):
        return llama.mlp_after(norm, layer.mlp)
    return replace(qwen2_moe.moe(layer, bool(getattr(layer.mlp.gate, "norm_topk_prob", True))), norm=norm)

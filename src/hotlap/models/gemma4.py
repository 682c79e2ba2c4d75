"""Gemma 4: heads of two sizes, layers that share keys and values, per-layer embeddings, and experts.

The "unified" model has neither of the last two.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from hotlap.errors import Unsupported
from hotlap.kernels.norm import Norm
from hotlap.kernels.paged import Layout
from hotlap.kernels.routing import Routing
from hotlap.layers.attention import Attention
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.layers.layer_inputs import AddLayerInput, LayerInputs
from hotlap.layers.mlp import MLP
from hotlap.layers.moe import MoEBesideMLP, Routed
from hotlap.layers.rescale import Rescale
from hotlap.models import llama, reader
from hotlap.models.experts import read_experts
from hotlap.models.known import text_model


def read(model: Any) -> Decoder:
    body = text_model(model)
    config = body.config
    aliases = None if body is model.model else _aliases(model)
    layer_inputs = None
    if getattr(body, "hidden_size_per_layer_input", 0):
        if len(body.embed_tokens_per_layer.weight) != len(body.embed_tokens.weight):
            raise Unsupported("the per-layer embeddings are for another vocabulary")
        layer_inputs = LayerInputs(
            reader.embedding(body.embed_tokens_per_layer)._replace(aliases=aliases),
            reader.linear("other_up", body.per_layer_model_projection, scale=body.per_layer_model_projection_scale),
            reader.norm(body.per_layer_projection_norm),
            torch.full((1,), reader.number(body.per_layer_input_scale), dtype=torch.float32, device=model.device),
        )
    stored: dict[str, int] = {}
    return reader.decoder(
        model,
        lambda index, layer: [_attention(index, layer, stored), *_others(index, layer)],
        embedding=reader.embedding(body.embed_tokens)._replace(aliases=aliases),
        head=reader.linear("head", model.lm_head, activation=reader.soft_cap(config.final_logit_softcapping)),
        layer_inputs=layer_inputs,
    )


def _aliases(model: Any) -> torch.Tensor:
    """The model that takes images looks up the padding token for those that hold an image's or a sound's place."""
    config = model.config
    tokens = torch.arange(len(model.get_input_embeddings().weight), dtype=torch.int32, device=model.device)
    for token in (config.image_token_id, config.video_token_id, config.audio_token_id):
        tokens[tokens == token] = config.text_config.pad_token_id
    return tokens


def _attention(index: int, layer: Any, stored: dict[str, int]) -> Attention:
    """`stored` has, for each type of layer, the one so far whose keys and values later layers share."""
    module = layer.self_attn
    kind = reader.layer_type(module)
    query_norm = reader.norm(module.q_norm)
    if module.is_kv_shared_layer:
        index, layout, projections = stored[kind], Layout.QUERIES, [module.q_proj]
        key_norm = query_norm
    else:
        layout = Layout.KEYS_AS_VALUES if module.v_proj is None else Layout.STACKED
        projections = [one for one in (module.q_proj, module.k_proj, module.v_proj) if one is not None]
        key_norm = reader.norm(module.k_norm)
        if module.v_norm.with_scale or reader.eps_of(module.v_norm) != key_norm.eps:
            raise Unsupported("the values' norm has a weight, or another eps than the keys'")
    if module.store_full_length_kv:
        stored[kind] = index
    features = {"window": reader.window(module), "norms": (query_norm, key_norm), "norms_values": True}
    return Attention(
        layer=index,
        norm=reader.norm(layer.input_layernorm),
        qkv=reader.linear("qkv", *projections),
        heads=reader.heads(module, layout=layout, **features),
        out=reader.linear("out", module.o_proj),
        post_norm=reader.norm(layer.post_attention_layernorm),
        rope=kind,
        role=kind,
    )


def _others(index: int, layer: Any) -> Iterator[Layer]:
    norm, post_norm = reader.norm(layer.pre_feedforward_layernorm), reader.norm(layer.post_feedforward_layernorm)
    mlp = llama.mlp_after(norm, layer.mlp, post_norm)
    yield _with_experts(layer, mlp, post_norm) if getattr(layer, "enable_moe_block", False) else mlp
    if getattr(layer, "hidden_size_per_layer_input", 0):
        yield AddLayerInput(
            layer=index,
            gate=reader.linear("other_up", layer.per_layer_input_gate, activation=reader.activation(layer.act_fn)),
            down=reader.linear("other_down", layer.per_layer_projection),
            post_norm=reader.norm(layer.post_per_layer_input_norm),
        )
    yield Rescale(layer.layer_scalar)


def _with_experts(layer: Any, mlp: MLP, post_norm: Norm) -> MoEBesideMLP:
    router = layer.router
    if router.norm.with_scale:
        raise Unsupported("the router's norm has a weight")
    routing = Routing(router.config.top_k_experts, renormalize=True, scale=router.per_expert_scale)
    return MoEBesideMLP(
        mlp=replace(mlp, post_norm=reader.norm(layer.post_feedforward_layernorm_1)),
        router_norm=Norm(router.scale, reader.eps_of(router.norm)),
        router=reader.linear("router", router.proj, scale=router.scalar_root_size),
        experts_norm=reader.norm(layer.pre_feedforward_layernorm_2),
        routed=Routed(routing, read_experts(layer.experts)),
        experts_post_norm=reader.norm(layer.post_feedforward_layernorm_2),
        post_norm=post_norm,
    )

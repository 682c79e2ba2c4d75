"""GPT-NeoX and Pythia: LayerNorm, no gate, a partial rope, and an MLP that may run beside the attention."""

from typing import Any

from hotlap.kernels.paged import Heads, Layout
from hotlap.layers.attention import Attention, AttentionBesideMLP
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.layers.mlp import MLP
from hotlap.models import reader


def read(model: Any) -> Decoder:
    body = model.gpt_neox
    return Decoder(
        embedding=reader.embedding(body.embed_in),
        ropes=reader.ropes(body.rotary_emb),
        blocks=[_layers(index, layer) for index, layer in enumerate(body.layers)],
        norm=reader.norm(body.final_layer_norm),
        head=reader.linear("head", model.get_output_embeddings()),
    )


def _layers(index: int, layer: Any) -> list[Layer]:
    module = layer.attention
    num_heads = module.dense.in_features // module.head_size
    attention = Attention(
        layer=index,
        norm=reader.norm(layer.input_layernorm),
        qkv=reader.linear("qkv", module.query_key_value),
        heads=Heads(num_heads, num_heads, module.head_size, reader.number(module.scaling), layout=Layout.BY_HEAD),
        out=reader.linear("out", module.dense),
    )
    mlp = MLP(
        norm=reader.norm(layer.post_attention_layernorm),
        up=reader.linear("up", layer.mlp.dense_h_to_4h, activation=reader.activation(layer.mlp.act)),
        down=reader.linear("down", layer.mlp.dense_4h_to_h),
    )
    return [AttentionBesideMLP(**vars(attention), mlp=mlp)] if layer.use_parallel_residual else [attention, mlp]

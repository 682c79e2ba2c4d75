"""GPT-2: a table of positions in place of a rope, LayerNorm, no gate, and weights that are stored transposed."""

from typing import Any

from hotlap.errors import Unsupported
from hotlap.kernels.paged import Heads
from hotlap.layers.attention import Attention
from hotlap.layers.base import Layer
from hotlap.layers.decoder import Decoder
from hotlap.layers.mlp import MLP
from hotlap.models import reader


def read(model: Any) -> Decoder:
    body = model.transformer
    positions = reader.embedding(body.wpe)
    if positions.adapter or positions.replaced:
        raise Unsupported("the table of positions has an adapter")
    return Decoder(
        embedding=reader.embedding(body.wte)._replace(positions=positions.table),
        ropes={},
        blocks=[_layers(index, block) for index, block in enumerate(body.h)],
        norm=reader.norm(body.ln_f),
        head=reader.linear("head", model.lm_head),
    )


def _layers(index: int, block: Any) -> list[Layer]:
    module = block.attn
    attention = Attention(
        layer=index,
        norm=reader.norm(block.ln_1),
        qkv=reader.linear("qkv", module.c_attn),
        heads=Heads(module.num_heads, module.num_heads, module.head_dim, reader.number(module.scaling)),
        out=reader.linear("out", module.c_proj),
        rope=None,
    )
    mlp = MLP(
        norm=reader.norm(block.ln_2),
        up=reader.linear("up", block.mlp.c_fc, activation=reader.activation(block.mlp.act)),
        down=reader.linear("down", block.mlp.c_proj),
    )
    return [attention, mlp]

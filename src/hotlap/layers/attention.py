"""The attention half of a decoder layer."""

from dataclasses import dataclass

from hotlap.engine.kv_cache import PAGE_SIZE
from hotlap.kernels.decode_attention import decode_attention
from hotlap.kernels.norm import Norm
from hotlap.kernels.paged import Heads, Pages
from hotlap.kernels.varlen_attention import varlen_attention
from hotlap.layers.base import Residual, Step
from hotlap.layers.linear import Linear


@dataclass(frozen=True)
class Attention:
    layer: int  # its place in the cache
    norm: Norm
    qkv: Linear
    heads: Heads
    out: Linear

    def __call__(self, x: Residual, step: Step) -> Residual:
        batch, cache, shape = step.batch, step.cache, step.batch.shape
        table_start = batch.table_starts[cache.group_of[self.layer]]
        pages = Pages(cache.addresses[self.layer], batch.block_tables, table_start, batch.seq_lens, PAGE_SIZE)
        qkv = self.qkv(x, self.norm, step.settings, step.pdl)
        attended = qkv.new_empty(len(qkv), self.heads.num_heads * self.heads.head_dim)
        if shape.num_decodes:
            decode_attention(
                qkv, step.rotation, pages, self.heads, attended, step.settings["attention"],
                num_seqs=shape.num_decodes, arrived=step.counters, pdl=step.pdl,
            )  # fmt: skip
        if shape.num_seqs > shape.num_decodes:
            varlen_attention(
                qkv, step.rotation, pages, self.heads, attended, step.settings["varlen"],
                query_start=batch.query_start, sequences=range(shape.num_decodes, shape.num_seqs),
                max_query_len=shape.max_query_len, pdl=step.pdl,
            )  # fmt: skip
        return self.out.add_to(x.hidden, attended, step.settings, step.pdl)

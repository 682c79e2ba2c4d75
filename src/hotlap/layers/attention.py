"""The attention half of a decoder layer."""

from dataclasses import dataclass

from hotlap.engine.kv_cache import PAGE_SIZE
from hotlap.kernels.decode_attention import decode_attention
from hotlap.kernels.norm import Norm, normalize_qk
from hotlap.kernels.paged import Heads, Pages
from hotlap.kernels.varlen_attention import varlen_attention
from hotlap.layers.base import Residual, Step
from hotlap.layers.linear import Linear
from hotlap.layers.mlp import MLP

ONLY_ROPE = "all"


@dataclass(frozen=True)
class Attention:
    layer: int  # its place in the cache, which may be that of an earlier layer
    norm: Norm | None
    qkv: Linear
    heads: Heads
    out: Linear
    post_norm: Norm | None = None
    rope: str | None = ONLY_ROPE  # which of the decoder's
    qk_norms: tuple[Norm, Norm] | None = None  # over all query heads together, and all key heads
    role: str = "attention"  # Heads of another shape need other launch settings, and so another role.

    def __call__(self, x: Residual, step: Step) -> Residual:
        batch, cache, shape = step.batch, step.cache, step.batch.shape
        table_start = batch.table_starts[cache.group_of[self.layer]]
        pages = Pages(cache.addresses[self.layer], batch.buffer, table_start, batch.seq_lens, PAGE_SIZE)
        rotation = step.rotations[self.rope]
        qkv = self.qkv(x, self.norm, step.settings, step.pdl)
        if self.qk_norms:
            normalize_qk(qkv, *self.qk_norms, pdl=step.pdl)
        attended = qkv.new_empty(len(qkv), self.heads.num_heads * self.heads.head_dim)
        if shape.num_decodes:
            decode_attention(
                qkv, rotation, pages, self.heads, attended, step.settings[self.role],
                num_seqs=shape.num_decodes, arrived=step.counters, pdl=step.pdl,
            )  # fmt: skip
        if shape.num_seqs > shape.num_decodes:
            varlen_attention(
                qkv, rotation, pages, self.heads, attended, step.settings[f"varlen_{self.role}"],
                query_start=batch.query_start, sequences=range(shape.num_decodes, shape.num_seqs),
                max_query_len=shape.max_query_len, pdl=step.pdl,
            )  # fmt: skip
        return self.out.add_to(x.hidden, attended, self.post_norm, step.settings, step.pdl)


@dataclass(frozen=True, kw_only=True)
class AttentionBesideMLP(Attention):
    """Both read the same input, and both add to it."""

    mlp: MLP

    def __call__(self, x: Residual, step: Step) -> Residual:
        inner = self.mlp.up(x, self.mlp.norm, step.settings, step.pdl)
        hidden = super().__call__(Residual(x.hidden), step).settled(step.pdl)
        return self.mlp.down.add_to(hidden, inner, self.mlp.post_norm, step.settings, step.pdl)

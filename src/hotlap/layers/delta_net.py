"""The recurrent half of a hybrid model's decoder layer, which stands where others have attention."""

from dataclasses import dataclass

from hotlap.kernels.delta_net import DeltaHeads, States, delta_step
from hotlap.kernels.norm import Norm
from hotlap.kernels.varlen_delta_net import varlen_delta_net
from hotlap.layers.base import Residual, Step
from hotlap.layers.linear import Linear


@dataclass(frozen=True)
class DeltaNet:
    layer: int  # its place among the cache's recurrent layers
    norm: Norm
    qkvz: Linear
    ba: Linear
    heads: DeltaHeads
    out: Linear

    def __call__(self, x: Residual, step: Step) -> Residual:
        batch, shape = step.batch, step.batch.shape
        inputs: Residual = x
        norm: Norm | None = self.norm
        if x.update or shape.num_tokens > 1:  # Otherwise each product's own kernel applies the norm.
            inputs = Residual(x.normed(norm, step.pdl))
            norm = None
        ba = self.ba(inputs, norm, step.settings, step.pdl)
        qkvz = self.qkvz(inputs, norm, step.settings, step.pdl)

        addresses = step.cache.state_addresses[self.layer]
        states = States(addresses, batch.buffer, batch.table_starts[-1], batch.seq_lens)
        results = qkvz.new_empty(len(qkvz), self.heads.value_heads * self.heads.value_dim)
        if shape.num_decodes:
            delta_step(qkvz, ba, states, self.heads, results, num_seqs=shape.num_decodes, pdl=step.pdl)
        if shape.num_seqs > shape.num_decodes:
            varlen_delta_net(
                qkvz, ba, states, self.heads, results, query_start=batch.query_start,
                sequences=range(shape.num_decodes, shape.num_seqs), max_query_len=shape.max_query_len, pdl=step.pdl,
            )  # fmt: skip
        return self.out.add_to(x.hidden, results, None, step.settings, step.pdl)

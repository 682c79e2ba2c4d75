"""The `inductor` runner: the model's own `forward`, compiled once for all lengths, for steps of decoding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotlap.backends import Runner
from hotlap.engine.batch import Batch, Shape
from hotlap.engine.kv_cache import CacheSpec, KVCache
from hotlap.engine.sequence import Span
from hotlap.hf import compat
from hotlap.hf.forward_runner import MOST_CELLS, ForwardRunner
from hotlap.hf.paged_forward import Rows

# A CUDA graph serves a power of two of rows, and a multiple of these columns or of an eighth of them.
MOST_GRAPH_ROWS = 64
GRANULE = 256
ROWS_AHEAD, COLUMNS_AHEAD = 4, 2048  # Graphs up to these sizes are captured before they are needed.


class CompiledRunner(ForwardRunner):
    checks_drafts = False  # That would run in eager.

    def __init__(self, model: Any, spec: CacheSpec, may_pad: bool, compiler: Callable[[nn.Module], Runner]) -> None:
        super().__init__(model, spec, may_pad)
        self.compiled = compiler(self.forward)
        self.positions = compat.positions_of(model.config)
        self.by_address = spec.device.type == "cuda"
        self.output: torch.Tensor | None = None  # of all graphs
        if self.by_address:
            self.turning_lengths = (GRANULE,)
            import hotlap.kernels.gather  # noqa: F401  It registers its operator.

    def __call__(self, batch: Batch, cache: KVCache) -> torch.Tensor:
        if batch.spans:
            return super().__call__(batch, cache)
        # It is being captured, so it may rely on nothing but the batch's shape.
        rows = Rows(
            inputs=batch.input_ids.long()[:, None],
            query_lens=batch.seq_lens.clamp(max=1),
            seq_lens=batch.seq_lens.clamp(min=1),  # A row with no key at all would give NaN.
            table_starts=torch.stack(batch.table_starts),
            block_tables=batch.block_tables,
            columns=torch.arange(batch.shape.max_seq_len, device=batch.input_ids.device),
        )
        logits = self.run_rectangle(rows, cache)[:, 0].float()
        if self.output is None:
            self.output = logits.new_empty(MOST_GRAPH_ROWS, logits.shape[1])
        return torch.index_select(logits, 0, batch.logit_indices, out=self.output[: len(logits)])

    def read_from(self, model: Any) -> None:
        super().read_from(model)
        self.positions = compat.positions_of(model.config)
        self.output = None  # The vocabulary may have another size.

    def run_rectangle(self, rows: Rows, cache: KVCache, **options: Any) -> torch.Tensor:
        if rows.inputs.shape[1:] != (1,) or len(rows.columns) == 1:
            return super().run_rectangle(rows, cache, **options)
        # Fresh tensors, because the compiled code is specific to a view's base and to its offset.
        inputs, query_lens, seq_lens, table_starts = (
            one.clone(memory_format=torch.contiguous_format) for one in rows[:4]
        )
        torch._dynamo.mark_dynamic(rows.columns, 0)
        for tensor, axis in ((inputs, 0), (query_lens, 0), (seq_lens, 0), (table_starts, 1)):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        if rows.num_masked is not None:
            torch._dynamo.maybe_mark_dynamic(rows.num_masked, 0)
        layers = list(cache.addresses if self.by_address else zip(cache.keys, cache.values, strict=True))
        return self.compiled(Rows(inputs, query_lens, seq_lens, table_starts, *rows[4:]), layers)  # type: ignore[no-any-return]

    def bucket(self, shape: Shape, spans: list[Span]) -> Shape | None:
        if shape.max_query_len > 1 or shape.num_seqs > MOST_GRAPH_ROWS or not self.may_pad:
            return None
        if len({self._kind(span) for span in spans}) > 1 or self.rope_len_to_force(spans):
            return None
        granule = max(GRANULE, 2 ** (shape.max_seq_len - 1).bit_length() // 8)
        bucket = self._shape(2 ** (shape.num_seqs - 1).bit_length(), -(-shape.max_seq_len // granule) * granule)
        if bucket.max_seq_len < shape.max_seq_len:
            return None
        return bucket if bucket.num_seqs * bucket.max_seq_len <= MOST_CELLS else None

    def decode_buckets(self, max_rows: int) -> list[Shape]:
        rows = [2**power for power in range(min(max_rows, ROWS_AHEAD).bit_length())] if self.may_pad else []
        return [self._shape(count, columns) for count in rows for columns in range(GRANULE, COLUMNS_AHEAD + 1, GRANULE)]

    def _shape(self, rows: int, columns: int) -> Shape:
        columns = min(columns, self.positions)  # A model may cut its mask from a table of that size.
        return Shape(rows, rows, num_decodes=rows, num_logits=rows, max_query_len=1, max_seq_len=columns)

"""What the runners share that replay the model's own `forward` as CUDA graphs, for steps of decoding."""

from abc import abstractmethod
from typing import Any

import torch

from hotlap.engine.batch import Batch, Shape
from hotlap.engine.kv_cache import CacheSpec, KVCache
from hotlap.engine.sequence import Span
from hotlap.errors import Unsupported
from hotlap.hf import compat
from hotlap.hf.forward_runner import MOST_CELLS, ForwardRunner
from hotlap.hf.paged_forward import Rows

# A CUDA graph serves a power of two of rows, and a multiple of these columns or of an eighth of them.
MOST_GRAPH_ROWS = 64
GRANULE = 256
ROWS_AHEAD, COLUMNS_AHEAD = 4, 2048  # Graphs up to these sizes are captured before they are needed.


class ReplayedRunner(ForwardRunner):
    checks_drafts = False  # That would run in eager.
    most_rows = MOST_GRAPH_ROWS

    def __init__(self, model: Any, spec: CacheSpec, may_pad: bool) -> None:
        if spec.recurrent:
            raise Unsupported("it does not keep recurrent states")
        super().__init__(model, spec, may_pad)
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
            block_tables=batch.buffer,
            columns=torch.arange(batch.shape.max_seq_len, device=batch.buffer.device),
            rope_offsets=batch.positions + 1 - batch.seq_lens.clamp(min=1) if self.has_rope_offsets else None,
        )
        logits = self.run_captured(rows, cache)[:, 0].float()
        if self.output is None:
            self.output = logits.new_empty(MOST_GRAPH_ROWS, logits.shape[1])
        return torch.index_select(logits, 0, batch.logit_indices, out=self.output[: len(logits)])

    def read_from(self, model: Any) -> None:
        super().read_from(model)
        self.positions = compat.positions_of(model.config)
        self.output = None  # The vocabulary may have another size.

    @abstractmethod
    def run_captured(self, rows: Rows, cache: KVCache) -> torch.Tensor:
        """The logits [rows, 1, vocabulary] for one new token per row."""

    def layers_of(self, cache: KVCache) -> list[Any]:
        return list(cache.addresses if self.by_address else zip(cache.keys, cache.values, strict=True))

    def bucket(self, shape: Shape, spans: list[Span]) -> Shape | None:
        if shape.max_query_len > 1 or not self.may_pad:
            return None
        if len({self._kind(span) for span in spans}) > 1 or self.rope_len_to_force(spans):
            return None
        granule = max(GRANULE, 2 ** (shape.max_seq_len - 1).bit_length() // 8)
        bucket = self._shape(2 ** (shape.num_seqs - 1).bit_length(), -(-shape.max_seq_len // granule) * granule)
        if bucket.max_seq_len < shape.max_seq_len or bucket.num_seqs > self.most_rows:
            return None
        return bucket if bucket.num_seqs * bucket.max_seq_len <= MOST_CELLS else None

    def decode_buckets(self, max_rows: int) -> list[Shape]:
        most = min(max_rows, self.most_rows, ROWS_AHEAD)
        rows = [2**power for power in range(most.bit_length())] if self.may_pad else []
        return [self._shape(count, columns) for count in rows for columns in range(GRANULE, COLUMNS_AHEAD + 1, GRANULE)]

    def _shape(self, rows: int, columns: int) -> Shape:
        columns = min(columns, self.positions)  # A model may cut its mask from a table of that size.
        return Shape(rows, rows, num_decodes=rows, num_logits=rows, max_query_len=1, max_seq_len=columns)

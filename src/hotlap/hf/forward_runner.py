"""The `eager` runner: the model's own `forward`, on a batch that is cut into rectangles of similar sequences."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch

from hotlap.engine.batch import Batch, to_device
from hotlap.engine.kv_cache import CacheSpec, KVCache
from hotlap.engine.runner import ModelRunner
from hotlap.engine.sequence import Span
from hotlap.hf import compat
from hotlap.hf.images import THREE_AXES
from hotlap.hf.paged_forward import PagedForward, Rows

MOST_CELLS = 2**17  # rows times columns, which bounds the copy of one layer's keys and values
FREE_PADDING = 32  # queries; fewer cost less than one more call of the model


class ForwardRunner(ModelRunner):
    wraps_forward = True

    def __init__(self, model: Any, spec: CacheSpec, may_pad: bool) -> None:
        """Without `may_pad`, only sequences of equal lengths share a rectangle."""
        self.forward = PagedForward(model, spec)
        self.may_pad = may_pad
        self.is_recurrent = bool(spec.recurrent)
        if self.is_recurrent:
            self.checks_drafts = False  # A state cannot take a wrong draft back.
        self.has_rope_offsets = model.config.model_type in THREE_AXES
        self.rope_switch = compat.long_rope_switch(model.config) or math.inf

    def __call__(self, batch: Batch, cache: KVCache) -> torch.Tensor:
        spans = batch.spans
        ends = list(accumulate(map(_query_len, spans)))
        found = []
        tokens: list[int] = []
        for members in self._rectangles(spans):
            logits = self.run_members(batch, cache, members)
            for row, member in enumerate(members):
                wanted = spans[member].num_logits
                found.append(logits[row, logits.shape[1] - wanted :])
                tokens += range(ends[member] - wanted, ends[member])
        if len(spans) == 1 or not tokens:
            return found[0].float()
        row_of_token = batch.buffer.new_zeros(ends[-1], dtype=torch.long)
        places = to_device(tokens, torch.long, row_of_token.device)
        row_of_token[places] = torch.arange(len(tokens), device=places.device)
        return torch.cat(found).float()[row_of_token[batch.logit_indices]]

    def read_from(self, model: Any) -> None:
        self.forward.call.model = model
        self.rope_switch = compat.long_rope_switch(model.config) or math.inf

    def run_rectangle(self, rows: Rows, cache: KVCache, **options: Any) -> torch.Tensor:
        layers = list(zip(cache.keys, cache.values, strict=True))
        return self.forward(rows, layers, states=cache.states, **options)  # type: ignore[no-any-return]

    def rope_len_to_force(self, spans: list[Span]) -> int | None:
        """Where the rope would pick its frequencies by another length than the spans' own."""
        rope_len = max(span.rope_len for span in spans)
        return rope_len if rope_len > max(self.rope_switch, *(span.end for span in spans)) else None

    def run_members(self, batch: Batch, cache: KVCache, members: list[int]) -> torch.Tensor:
        spans = [batch.spans[member] for member in members]
        rope_len = self.rope_len_to_force(spans)
        num_queries = max(map(_query_len, spans)) + (rope_len is not None)
        num_columns = max(num_queries, *(span.end for span in spans))
        device = batch.buffer.device
        chosen = slice(None) if members == list(range(len(batch.spans))) else to_device(members, torch.long, device)
        starts, ends = batch.query_start[:-1][chosen], batch.query_start[1:][chosen]
        columns = torch.arange(num_columns, device=device)
        tokens = (ends[:, None] - num_queries + columns[:num_queries]).clamp(min=0)
        num_masked = [span.sequence.num_masked for span in spans]
        rows = Rows(
            inputs=batch.input_ids[tokens].long() if batch.embeds is None else batch.embeds[tokens],
            query_lens=ends - starts,
            seq_lens=batch.seq_lens[chosen],
            table_starts=torch.stack([group[chosen] for group in batch.table_starts]),
            block_tables=batch.buffer,
            columns=columns,
            num_masked=None if self.may_pad else to_device(num_masked, torch.long, device),
            rope_offsets=batch.positions[ends - 1] + 1 - batch.seq_lens[chosen] if self.has_rope_offsets else None,
        )
        keep = max(1, *(span.num_logits for span in spans))
        padded = any(num_masked) or any(span.end < num_columns for span in spans)
        return self.run_rectangle(rows, cache, keep=keep, padded=padded, rope_len=rope_len)

    def _rectangles(self, spans: list[Span]) -> Iterator[list[int]]:
        order = sorted(range(len(spans)), key=lambda i: (self._kind(spans[i]), -_query_len(spans[i]), -spans[i].end))
        members: list[int] = []
        num_queries = num_columns = real_queries = 0
        for index in order:
            span = spans[index]
            padding = num_queries * (len(members) + 1) - real_queries - _query_len(span)
            fits = padding <= FREE_PADDING + real_queries // 4
            fits &= max(num_columns, span.end) * (len(members) + 1) <= MOST_CELLS
            if members and not (fits and self._kind(span) == self._kind(spans[members[0]])):
                yield members
                members = []
                num_queries = num_columns = real_queries = 0
            members.append(index)
            num_queries = max(num_queries, _query_len(span))
            num_columns = max(num_columns, span.end)
            real_queries += _query_len(span)
        yield members

    def _kind(self, span: Span) -> tuple[int, ...]:
        """Only spans of one kind can share a rectangle."""
        lengths: tuple[int, ...] = () if self.may_pad else (span.start, span.end)
        if self.is_recurrent and span.start:  # Padding would come between its state and its new tokens.
            lengths += (_query_len(span),)
        return span.rope_len > self.rope_switch, _query_len(span) == 1, *lengths


def _query_len(span: Span) -> int:
    return span.end - span.start

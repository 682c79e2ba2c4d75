"""Runs a model's own `forward` on the paged cache. The model sees a rectangle that is padded on the left."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.cache_utils import Cache, CacheLayerMixin, LinearAttentionLayer

from hotlap.engine.kv_cache import NULL_PAGE, PAGE_SIZE, TRASH_SLOT, ZERO_SLOT, CacheSpec, pool_rows
from hotlap.hf.compat import set_states, states_of
from hotlap.hf.forward import Forward


class Rows(NamedTuple):
    """The sequences of a batch that go into one rectangle."""

    inputs: torch.Tensor  # ids [rows, queries] or embeddings [rows, queries, size]; the new tokens are the last
    query_lens: torch.Tensor  # [rows]
    seq_lens: torch.Tensor  # [rows]
    table_starts: torch.Tensor  # [groups, rows]
    block_tables: torch.Tensor
    columns: torch.Tensor  # 0, 1, ... for at least the longest sequence
    num_masked: torch.Tensor | None = None  # [rows]
    rope_offsets: torch.Tensor | None = None  # [rows]


class _View(CacheLayerMixin):
    """One layer's pages as a cache. A sliding window is left to the model's mask."""

    is_sliding = False

    def __init__(self, num_columns: int, num_queries: int) -> None:
        self.num_columns = num_columns
        self.num_queries = num_queries
        self.is_initialized = True
        self.is_compileable = torch.compiler.is_compiling()

    def get_seq_length(self) -> int:
        return self.num_columns - self.num_queries

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.num_columns, 0

    def get_max_length(self) -> int:
        return self.num_columns

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        """The pages exist from the start."""


class _IndexedView(_View):
    def __init__(self, pools: tuple[torch.Tensor, ...], rows: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """For the keys and then the values: the pool, and its rows [rows, heads, n] to read and to write."""
        super().__init__(rows[0][0].shape[2], rows[0][1].shape[2])
        self.pools = pools
        self.rows = rows

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        found = []
        for pool, (read, write), new in zip(self.pools, self.rows, (keys, values), strict=True):
            pool.index_put_((write,), new)
            found.append(nn.functional.embedding(read, pool))
        return tuple(found)


class _AddressedView(_View):
    """For one new token per row, on a GPU. It holds no tensor of the pool, so a CUDA graph outlasts them."""

    def __init__(self, addresses: torch.Tensor, slots: torch.Tensor) -> None:
        super().__init__(slots.shape[1], 1)
        self.addresses = addresses
        self.slots = slots

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        return torch.ops.hotlap.append_and_gather(keys, values, self.addresses, self.slots, PAGE_SIZE)  # type: ignore[no-any-return]


class PagedForward(nn.Module):
    def __init__(self, model: nn.Module, spec: CacheSpec) -> None:
        super().__init__()
        self.call = Forward(model)
        self.groups = [spec.windows.index(layer.window) for layer in spec.layers]
        self.heads = [(layer.kv_heads, layer.value_heads) for layer in spec.layers]
        self.num_groups = len(spec.windows)
        self.recurrent_places = [layer.place for layer in spec.recurrent]

    def forward(
        self,
        rows: Rows,
        layers: list[Any],
        keep: int = 1,
        padded: bool = True,
        rope_len: int | None = None,
        states: Sequence[list[torch.Tensor]] = (),
    ) -> torch.Tensor:
        """Return the last `keep` logits [rows, keep, vocabulary].

        `layers` has each layer's keys and values, or a tensor of their addresses. With `rope_len`, the first query
        must be padding: it gets that length's last position, because a rope picks its frequencies by the largest.
        `states` has the recurrent layers' pools. A row that goes on from a state must have no padding in its queries.
        """
        num_queries = rows.inputs.shape[1]
        positions = rows.columns - (rows.columns.shape[0] - rows.seq_lens[:, None])
        live = positions >= 0
        positions = positions.clamp(min=0)
        views: list[Any] = self._views(rows, layers, positions, live)
        for place, pools in zip(self.recurrent_places, states, strict=True):
            views.insert(place, _recurrent_layer(rows, pools))
        cache = Cache(layers=views)
        if rows.num_masked is not None:
            live = live & (positions >= rows.num_masked[:, None])
            positions = (positions - rows.num_masked[:, None]).clamp(min=0)
        # Without a mask, attention takes its fastest kernel. A model without position ids may count in the mask.
        mask = live.long() if padded or not self.call.takes_positions else None
        query_positions = positions[:, -num_queries:]
        if rows.rope_offsets is not None:
            query_positions = query_positions + rows.rope_offsets[:, None]
        if rope_len is not None:
            query_positions = nn.functional.pad(query_positions[:, 1:], (1, 0), value=rope_len - 1)
        logits = self.call(rows.inputs, query_positions, mask, cache, keep)
        for place, pools in zip(self.recurrent_places, states, strict=True):
            for pool, new in zip(pools, states_of(views[place]), strict=True):
                pool[rows.block_tables[rows.table_starts[-1] + 1]] = new
        return logits

    def _views(self, rows: Rows, layers: list[Any], positions: torch.Tensor, live: torch.Tensor) -> list[_View]:
        pages = rows.block_tables[rows.table_starts[: self.num_groups, :, None] + positions // PAGE_SIZE].long()
        read = torch.where(live & (pages != NULL_PAGE), pages * PAGE_SIZE + positions % PAGE_SIZE, ZERO_SLOT)
        if isinstance(layers[0], torch.Tensor):
            slots = read.unbind()
            return [_AddressedView(one, slots[group]) for one, group in zip(layers, self.groups, strict=True)]

        num_queries = rows.inputs.shape[1]
        is_new = rows.columns[:num_queries] >= num_queries - rows.query_lens[:, None]
        write = torch.where(is_new, read[:, :, -num_queries:], TRASH_SLOT)
        in_pool: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}
        views: list[_View] = []
        for pools, group, both_heads in zip(layers, self.groups, self.heads, strict=True):
            for heads in both_heads:
                if (group, heads) not in in_pool:
                    in_pool[group, heads] = pool_rows(read[group], heads), pool_rows(write[group], heads)
            views.append(_IndexedView(pools, [in_pool[group, heads] for heads in both_heads]))
        return views


def _recurrent_layer(rows: Rows, pools: list[torch.Tensor]) -> LinearAttentionLayer:
    """With copies of the rows' states, which the model changes in place. A new sequence starts from zeros."""
    is_new = rows.seq_lens == rows.query_lens
    inputs, state = (pool[rows.block_tables[rows.table_starts[-1]]] for pool in pools)
    inputs[is_new] = 0
    state[is_new] = 0
    layer = LinearAttentionLayer()
    set_states(layer, inputs, state, len(rows.columns) - rows.inputs.shape[1])
    return layer

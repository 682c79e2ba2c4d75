"""Which launch settings a fused model's kernels get, for a batch of any shape."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, Protocol, runtime_checkable

import torch

from hotlap.engine.batch import Shape
from hotlap.kernels.linear import batch_block
from hotlap.kernels.packed import Weight
from hotlap.kernels.search import first_of
from hotlap.kernels.settings import Card, Options, Settings, split_for_drafts, split_for_prompts, splits_for
from hotlap.layers.attention import Attention
from hotlap.layers.moe import Routed

SMALL_BATCH = 16  # From 2 rows to this many, the matrix kernels are the same.
LENGTHS = (512, 1024, 2048)  # A lone row's attention is searched up to each, because its best split depends on that.


@runtime_checkable
class Product(Protocol):
    """A piece that multiplies by weights."""

    @property
    def role(self) -> str: ...

    @property
    def weights(self) -> list[Weight]: ...

    def options(self, card: Card, rows: int, dtype: torch.dtype) -> Options: ...


class Launch:
    def __init__(self, card: Card, pieces: list[Any], dtype: torch.dtype) -> None:
        self.card = card
        self.heads = {one.role: one.heads for one in pieces if isinstance(one, Attention)}
        self.products = [one for one in pieces if isinstance(one, Product)]
        self.dtype = dtype
        self.searched: dict[int, Settings] = {}  # by the number of decoding rows
        self.by_length: dict[int, Settings] = {}  # for a lone row's attention, by one of LENGTHS
        self.least_length = 0
        self.known_tiles: dict[int, Settings] = {}

    def options(self, rows: int) -> Options:
        """For a step of decoding."""
        options: Options = {role: splits_for(self.card, rows, heads, self.dtype) for role, heads in self.heads.items()}
        for product in self.products:
            options |= product.options(self.card, _kernel_rows(rows), self.dtype)
        return options

    def note_search(self, rows: int, settings: Settings) -> None:
        self.searched[rows] = settings
        self.known_tiles.clear()

    def tiles(self, rows: int) -> Settings:
        """For the products. A search at one size serves all that run the same kernels."""
        if (kernel := _kernel_rows(rows)) not in self.known_tiles:
            alike = [size for size in self.searched if _kernel_rows(size) == kernel]
            self.known_tiles[kernel] = self.searched[max(alike)] if alike else first_of(self.options(kernel))
        return self.known_tiles[kernel]

    def length_for(self, shape: Shape) -> int:
        """Among `by_length`, or else 0, which stands for any length."""
        if shape.num_tokens > 1 or not shape.max_seq_len:
            return 0
        return min((most for most in self.by_length if max(shape.max_seq_len, self.least_length) <= most), default=0)

    @contextlib.contextmanager
    def as_if_at(self, length: int) -> Iterator[None]:
        self.least_length = length
        try:
            yield
        finally:
            self.least_length = 0

    def settings(self, shape: Shape) -> Settings:
        rows = max(1, shape.num_decodes)
        lone_and_short = shape.num_seqs == 1 and shape.num_tokens <= SMALL_BATCH
        split_for_varlen = split_for_drafts if lone_and_short else split_for_prompts
        settings = dict(self.tiles(shape.num_tokens))
        searched = self.by_length.get(self.length_for(shape)) if rows == 1 else self.searched.get(rows)
        for role, heads in self.heads.items():
            settings[role] = searched[role] if searched else splits_for(self.card, rows, heads, self.dtype)[0]
            settings[f"varlen_{role}"] = split_for_varlen(self.card, heads, self.dtype)
        return settings

    def kernels_of(self, shape: Shape) -> Hashable:
        """Equal for shapes that run the same compiled kernels."""
        tokens = shape.num_tokens
        groups = frozenset(one.token_block(tokens, self.dtype) for one in self.products if isinstance(one, Routed))
        return shape.num_decodes > 0, shape.max_query_len > 1, batch_block(tokens), groups, str(self.settings(shape))


def _kernel_rows(rows: int) -> int:
    return 1 if rows == 1 else max(SMALL_BATCH, 2 ** (rows - 1).bit_length())

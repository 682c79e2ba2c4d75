"""Which launch settings a fused model's kernels get, for a batch of any shape."""

import torch

from hotlap.engine.batch import Shape
from hotlap.kernels.paged import Heads
from hotlap.kernels.search import first_of
from hotlap.kernels.settings import Card, Options, Settings, split_for_drafts, split_for_prompts, splits_for, tiles_for
from hotlap.layers.linear import Linear

MOST_GEMM_ROWS = 64  # From here on cuBLAS is faster, but it cannot read quantised weights.
SMALL_PRODUCT = 2**30  # rows times weights. Up to here, one launch in place of several gains more than cuBLAS would.
SMALL_BATCH = 16  # From 2 rows to this many, the matrix kernels are the same.


class Launch:
    def __init__(self, card: Card, heads: Heads, linears: list[Linear], dtype: torch.dtype) -> None:
        self.card = card
        self.heads = heads
        self.linears = {one.role: one for one in linears}
        self.dtype = dtype
        self.searched: dict[int, Settings] = {}  # by the number of decoding rows
        self.known_tiles: dict[int, Settings] = {}

    def options(self, rows: int) -> Options:
        """For a step of decoding."""
        options: Options = {"attention": splits_for(self.card, rows, self.heads, self.dtype)}
        rows = _kernel_rows(rows)
        for role, linear in self.linears.items():
            weight, _, _, scale = linear.projections[0]
            is_small = rows * sum(one.weight.numel() for one in linear.projections) <= SMALL_PRODUCT
            saves_launches = linear.gated or len(linear.projections) > 1
            if rows <= MOST_GEMM_ROWS or scale is not None or (is_small and saves_launches):
                options[role] = tiles_for(self.card, rows, role, weight, self.dtype)
        return options

    def note_search(self, rows: int, settings: Settings) -> None:
        self.searched[rows] = settings
        self.known_tiles.clear()

    def tiles(self, rows: int) -> Settings:
        """For the linear layers. A search at one size serves all that run the same kernels."""
        if (kernel := _kernel_rows(rows)) not in self.known_tiles:
            alike = [size for size in self.searched if _kernel_rows(size) == kernel]
            self.known_tiles[kernel] = self.searched[max(alike)] if alike else first_of(self.options(kernel))
        return self.known_tiles[kernel]

    def settings(self, shape: Shape) -> Settings:
        rows = max(1, shape.num_decodes)
        split = splits_for(self.card, rows, self.heads, self.dtype)[0]
        lone_and_short = shape.num_seqs == 1 and shape.num_tokens <= SMALL_BATCH
        return self.tiles(shape.num_tokens) | {
            "attention": self.searched[rows]["attention"] if rows in self.searched else split,
            "varlen": (split_for_drafts if lone_and_short else split_for_prompts)(self.card, self.heads, self.dtype),
        }


def _kernel_rows(rows: int) -> int:
    return 1 if rows == 1 else max(SMALL_BATCH, 2 ** (rows - 1).bit_length())

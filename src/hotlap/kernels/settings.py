"""How the kernels may be launched on a given card. Each list's first option is the one to use without a search."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton

from hotlap.kernels.attention import Split
from hotlap.kernels.linear import Projection, Tile, batch_block

INTERPRETED = bool(triton.knobs.runtime.interpret)

# Roles are "qkv", "attention", "out", "gate_up", "down" and "head".
Settings = dict[str, Any]  # a `Tile` or a `Split` for each role
Options = dict[str, list[Any]]

# Rows, columns, warps and depth. These won somewhere in benchmarks/kernel_search.py on an H100.
VECTOR_TILES = [(2, 1024, 4, 1), (2, 1024, 4, 2), (4, 1024, 4, 1), (4, 1024, 4, 2), (4, 1024, 4, 4), (8, 1024, 4, 4)]
BYTE_VECTOR_TILES = [(8, 1024, 4, 2), (4, 1024, 4, 4), (8, 1024, 4, 4), (4, 1024, 4, 2), (8, 512, 2, 2)]
MATRIX_TILES = [(32, 128, 2, 5), (64, 256, 4, 4), (32, 256, 4, 5), (64, 128, 4, 4), (16, 256, 2, 4)]


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for sm_90
    processors: int
    shared_memory: int  # bytes that one program may use
    name: str = ""

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if INTERPRETED:
            return cls(capability=0, processors=2, shared_memory=99 * 1024)
        found: Any = torch.cuda.get_device_properties(device)
        capability = 10 * found.major + found.minor
        return cls(capability, found.multi_processor_count, found.shared_memory_per_block_optin, found.name)

    @property
    def overlap(self) -> bool:
        return self.capability >= 90


def tiles_for(card: Card, batch: int, projections: list[Projection], gated: bool = False) -> list[Tile]:
    if INTERPRETED:  # It runs one program at a time, so few large ones are best.
        return [Tile(64, 64, warps=4, depth=1, parts=2), Tile(64, 32, warps=4, depth=2)]
    weight, outputs = projections[0].weight, sum(len(part.weight) for part in projections)
    if batch > 1:
        likely = (1 if batch <= 16 else 2) if outputs <= 4096 else (0 if batch <= 16 else 3)
        tiles = [Tile(*shape) for shape in (MATRIX_TILES[likely], *MATRIX_TILES)]
        tiles = [_fitted(tile, card, batch, weight.element_size(), gated) for tile in tiles]
    elif weight.element_size() == 1:
        tiles = [Tile(*shape) for shape in BYTE_VECTOR_TILES]
    else:
        tiles = [Tile(*shape) for shape in (_likely_vector_tile(outputs, weight.shape[1], gated), *VECTOR_TILES)]
    return list(dict.fromkeys(tiles))


def _fitted(tile: Tile, card: Card, batch: int, element_size: int, gated: bool) -> Tile:
    # Bytes are widened in shared memory, to a type that may be float32.
    column_bytes = ((1 + gated) * tile.rows + batch_block(batch)) * (4 if element_size == 1 else element_size)
    while column_bytes * tile.columns * tile.depth > card.shared_memory:
        tile = replace(tile, columns=tile.columns // 2)
    return tile


def _likely_vector_tile(outputs: int, inputs: int, gated: bool) -> tuple[int, int, int, int]:
    if inputs > outputs:
        rows, depth = (8, 4) if inputs > 3 * outputs else (4, 4)
    elif gated:
        rows, depth = (4, 1) if inputs >= 4096 else (2, 2)
    else:
        rows, depth = (4, 2) if inputs >= 4096 or inputs == outputs else (2, 1)
    return rows, 1024, 4, depth


def splits_for(card: Card, batch: int, heads: torch.Tensor) -> list[Split]:
    """For one new token per row. `heads` is a cache's keys."""
    if INTERPRETED:
        return [Split(parts=2 if batch == 1 else 1, tokens=32, warps=4, depth=1)]
    parts, tokens = _parts(card, batch * heads.shape[1]), _tokens(heads)
    likely = Split(parts, tokens, warps=4, depth=1 if 1 < parts < 16 else 2)
    others = [(parts, tokens, 4, 3), (parts, max(16, tokens // 2), 2, 3), (parts, tokens, 2, 2)]
    others += [(2 * parts, max(16, tokens // 2), 2, 3), (max(1, parts // 2), tokens, 4, 3)]
    return list(dict.fromkeys([likely, *(Split(*shape) for shape in others)]))


def split_for_drafts(card: Card, heads: torch.Tensor) -> Split:
    if INTERPRETED:
        return Split(parts=2, tokens=32, warps=4, depth=1)
    return Split(_parts(card, heads.shape[1]), _tokens(heads), warps=4, depth=2)


def split_for_prompts(card: Card, heads: torch.Tensor) -> Split:
    if INTERPRETED:
        return Split(parts=1, tokens=64, warps=4, depth=1, queries=64)
    if _tokens(heads) < 64 or heads.element_size() > 2:
        return Split(parts=1, tokens=16, warps=4, depth=2, queries=32)
    return Split(parts=1, tokens=64, warps=4, depth=3 if card.shared_memory > 2**17 else 2, queries=64)


def _parts(card: Card, heads: int) -> int:
    return min(16, triton.next_power_of_2(max(1, 2 * card.processors // heads) + 1) // 2)


def _tokens(heads: torch.Tensor) -> int:
    return 64 if heads.shape[3] * heads.element_size() <= 256 else 16

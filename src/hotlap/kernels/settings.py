"""How the kernels may be launched on a given card. Each list's first option is the one to use without a search."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton

from hotlap.kernels.attention import Split
from hotlap.kernels.linear import Tile, batch_block

INTERPRETED = bool(triton.knobs.runtime.interpret)

# Roles are "qkv", "attention", "out", "gate_up", "down" and "head".
Settings = dict[str, Any]  # a `Tile` or a `Split` for each role
Options = dict[str, list[Any]]

# Rows, columns, warps, depth and parts, by role. They lead in benchmarks/kernel_search.py on an H100.
_VECTOR = {
    "qkv": [(2, 1024, 4, 1), (4, 1024, 4, 2), (4, 1024, 4, 1)],
    "out": [(4, 1024, 4, 2), (4, 1024, 4, 4), (8, 1024, 4, 1)],
    "gate_up": [(2, 1024, 4, 2), (4, 1024, 4, 1), (4, 1024, 4, 2)],
    "down": [(8, 1024, 4, 4), (4, 1024, 4, 4), (4, 1024, 4, 2)],
    "head": [(4, 1024, 4, 1), (4, 1024, 4, 2)],
}
_BYTE_VECTOR = {
    "qkv": [(4, 1024, 4, 1), (4, 512, 2, 2), (8, 1024, 4, 2)],
    "out": [(4, 1024, 4, 4), (8, 1024, 4, 4), (2, 1024, 4, 1)],
    "gate_up": [(2, 1024, 4, 4), (4, 512, 2, 4), (2, 1024, 4, 1)],
    "down": [(4, 1024, 4, 4), (8, 1024, 4, 4), (4, 1024, 4, 2)],
    "head": [(4, 1024, 4, 1), (4, 1024, 4, 2)],
}
_WIDE = [(64, 128, 4, 4), (64, 128, 4, 3), (32, 128, 2, 5)]
_DEEP = [(64, 256, 4, 3, 2), (64, 128, 4, 4, 4), (64, 256, 4, 3, 4)]
_MATRIX: dict[str, list[Any]] = {"qkv": _WIDE, "out": _DEEP, "gate_up": _WIDE, "down": _DEEP, "head": _WIDE[:1]}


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


def tiles_for(card: Card, batch: int, role: str, weight: torch.Tensor, dtype: torch.dtype) -> list[Tile]:
    """`dtype` is that of the inputs, which a weight of bytes is widened to."""
    if INTERPRETED:  # It runs one program at a time, so few large ones are best.
        return [Tile(64, 64, warps=4, depth=1, parts=2), Tile(64, 32, warps=4, depth=2)]
    if batch == 1:
        return [Tile(*shape) for shape in (_BYTE_VECTOR if weight.element_size() == 1 else _VECTOR)[role]]
    tiles, shapes = [], _MATRIX[role]
    if shapes is _DEEP and len(weight) // 64 * 4 <= card.processors:  # Two parts would leave half of them idle.
        shapes = shapes[::-1]
    for shape in shapes:
        tile = Tile(*shape)
        column_bytes = ((2 if role == "gate_up" else 1) * tile.rows + batch_block(batch)) * dtype.itemsize
        while column_bytes * tile.columns * tile.depth > card.shared_memory:
            tile = replace(tile, columns=tile.columns // 2)
        tiles.append(tile)
    return list(dict.fromkeys(tiles))


def splits_for(card: Card, batch: int, heads: torch.Tensor) -> list[Split]:
    """For one new token per row. `heads` is a cache's keys."""
    if INTERPRETED:
        return [Split(parts=2 if batch == 1 else 1, tokens=32, warps=4, depth=1)]
    parts, tokens = _parts(card, batch * heads.shape[1]), _tokens(heads)
    shapes = [(parts, 4, 1 if 1 < parts < 16 else 2), (2 * parts, 4 if batch > 1 else 2, 2), (parts, 2, 2)]
    return [Split(count, tokens, warps, depth) for count, warps, depth in shapes]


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

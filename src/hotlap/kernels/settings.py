"""How the kernels are launched on a given card. The rules sum up benchmarks/kernel_search.py on an H100."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton

from hotlap.kernels.attention import Split
from hotlap.kernels.linear import Projection, Tile, batch_block

INTERPRETED = bool(triton.knobs.runtime.interpret)


@dataclass(frozen=True)
class Card:
    capability: int  # 90 for sm_90
    processors: int
    shared_memory: int  # bytes that one program may use

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if INTERPRETED:
            return cls(capability=0, processors=2, shared_memory=99 * 1024)
        found: Any = torch.cuda.get_device_properties(device)
        return cls(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)

    @property
    def overlap(self) -> bool:
        return self.capability >= 90


@dataclass(frozen=True)
class Settings:
    qkv: Tile
    attention: Split
    out: Tile
    gate_up: Tile
    down: Tile
    head: Tile


def tile_for(card: Card, batch: int, projections: list[Projection], gated: bool = False) -> Tile:
    if INTERPRETED:  # It runs one program at a time, so few large ones are best.
        return Tile(rows=64, columns=64, warps=4, depth=1)
    outputs, inputs = sum(len(part.weight) for part in projections), projections[0].weight.shape[1]
    if batch == 1:
        return _vector_tile(outputs, inputs, gated)
    if outputs <= 4096:
        tile = Tile(64, 256, warps=4, depth=4) if batch <= 16 else Tile(32, 256, warps=4, depth=5)
    else:
        tile = Tile(32, 128, warps=2, depth=5) if batch <= 16 else Tile(64, 128, warps=4, depth=4)
    column_bytes = ((1 + gated) * tile.rows + batch_block(batch)) * projections[0].weight.element_size()
    while column_bytes * tile.columns * tile.depth > card.shared_memory:
        tile = replace(tile, columns=tile.columns // 2)
    return tile


def _vector_tile(outputs: int, inputs: int, gated: bool) -> Tile:
    if inputs > outputs:
        rows, depth = (8, 4) if inputs > 3 * outputs else (4, 4)
    elif gated:
        rows, depth = (4, 1) if inputs >= 4096 else (2, 2)
    else:
        rows, depth = (4, 2) if inputs >= 4096 or inputs == outputs else (2, 1)
    return Tile(rows, columns=1024, warps=4, depth=depth)


def split_for(card: Card, keys: torch.Tensor) -> Split:
    batch, kv_heads, _, size = keys.shape
    if INTERPRETED:
        return Split(parts=2 if batch == 1 else 1, tokens=32, warps=4, depth=1)
    parts = min(16, triton.next_power_of_2(max(1, 2 * card.processors // (batch * kv_heads)) + 1) // 2)
    tokens = 64 if size * keys.element_size() <= 256 else 16
    return Split(parts, tokens, warps=4, depth=1 if 1 < parts < 16 else 2)

"""How the kernels may be launched on a given card. Each list's first option is the one to use without a search."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton

from hotlap.kernels.linear import Tile, batch_block, is_transposed
from hotlap.kernels.packed import Packed, Weight
from hotlap.kernels.paged import Heads, Split

INTERPRETED = bool(triton.knobs.runtime.interpret)
MOST_SPLITS = 16
WARP = 32

Settings = dict[str, Any]  # a `Tile` or a `Split` for each role
Options = dict[str, list[Any]]

# Rows, columns, warps, stages and split-K parts, by role. They lead in benchmarks/kernel_search.py on an H100.
_VECTOR = {
    "qkv": [(2, 1024, 4, 1), (4, 1024, 4, 2), (4, 1024, 4, 1)],
    "out": [(4, 1024, 4, 2), (4, 1024, 4, 4), (8, 1024, 4, 1)],
    "gate_up": [(2, 1024, 4, 2), (4, 1024, 4, 1), (4, 1024, 4, 2)],
    "down": [(8, 1024, 4, 4), (4, 1024, 4, 4), (4, 1024, 4, 2)],
    "head": [(4, 1024, 4, 1), (4, 1024, 4, 2)],
}
NARROW = 2048  # A model up to this width spends much of a step on launches, and gets more options.
_NARROW_VECTOR = {
    "qkv": [Tile(16, 1024, 4, 2)],
    "out": [Tile(2, 1024, 4, 2), Tile(16, 1024, 4, 2)],
    "gate_up": [Tile(4, 512, 2, 4), Tile(2, 1024, 4, 2, ahead=8)],
    "down": [Tile(4, 2048, 8, 1)],
}
_INT8_VECTOR = {
    "gate_up": [Tile(2, 1024, 4, 1, subnormal=True), Tile(4, 512, 2, 3, ahead=2, subnormal=True)],
    "down": [Tile(4, 1024, 4, 4, subnormal=True)],
}
_BYTE_VECTOR = {
    "qkv": [(4, 512, 2, 3), (4, 1024, 4, 1), (8, 1024, 4, 2)],
    "out": [(4, 1024, 4, 4), (8, 1024, 4, 4), (2, 1024, 4, 1)],
    "gate_up": [(2, 1024, 4, 4), (4, 512, 2, 3), (2, 1024, 4, 1)],
    "down": [(4, 1024, 4, 4), (8, 1024, 4, 4), (4, 1024, 4, 2)],
    "head": [(4, 1024, 4, 1), (4, 1024, 4, 2)],
}
_ROUTER = [(1, 1024, 4, 4)]  # It has few rows.
_VECTOR["router"] = _BYTE_VECTOR["router"] = _ROUTER
_WIDE = [(64, 128, 4, 4), (64, 128, 4, 3), (32, 128, 2, 5)]
_DEEP = [(64, 256, 4, 3, 2), (64, 128, 4, 4, 4), (64, 256, 4, 3, 4)]
_MATRIX: dict[str, list[Any]] = {
    "qkv": _WIDE,
    "out": _DEEP,
    "gate_up": _WIDE,
    "down": _DEEP,
    "head": _WIDE[:1],
    "router": [(16, 256, 4, 4)],
}
# Rows, warps and stages. A thread takes one load of each row, and its inputs serve all rows, so more rows save work.
_PACKED_VECTOR = {
    "qkv": [(8, 4, 1), (8, 2, 2), (4, 4, 1), (8, 1, 2)],
    "out": [(8, 4, 1), (8, 2, 2), (4, 4, 1), (4, 2, 2)],
    "gate_up": [(4, 4, 1), (4, 2, 2), (8, 4, 1), (4, 1, 2)],
    "down": [(8, 4, 2), (8, 2, 2), (4, 2, 4), (4, 4, 4)],
    "head": [(8, 2, 2), (8, 4, 1)],
    "router": [(1, 4, 4)],
}
_PACKED_WIDE = [(64, 256, 4, 3), (64, 128, 4, 4), (128, 128, 8, 4)]
_PACKED_DEEP = [(64, 256, 4, 3, 4), (64, 128, 4, 4, 4), (128, 128, 8, 4, 8), (64, 128, 4, 4, 8)]
_PACKED_MATRIX: dict[str, list[Any]] = _MATRIX | {
    "qkv": _PACKED_WIDE,
    "gate_up": _PACKED_WIDE,
    "out": _PACKED_DEEP,
    "down": _PACKED_DEEP,
}
_ALIKE = {"up": "qkv", "other_up": "qkv", "other_down": "out"}  # roles that are searched apart, among the same tiles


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
    def pdl(self) -> bool:
        return self.capability >= 90


def tiles_for(card: Card, batch: int, role: str, weight: Weight, dtype: torch.dtype) -> list[Tile]:
    """`dtype` is that of the inputs, which a quantised weight is dequantised to."""
    if INTERPRETED:  # It runs one program at a time, so few large ones are best.
        return [Tile(64, 64, num_warps=4, num_stages=1, split_k=2), Tile(64, 32, num_warps=4, num_stages=2)]
    role = _ALIKE.get(role, role)
    if isinstance(weight, Packed):
        return _packed_tiles(card, batch, role, weight, dtype)
    if batch == 1 and not is_transposed(weight):
        return _vector_tiles(role, weight)
    tiles, shapes = [], _MATRIX[role]
    if shapes is _DEEP and len(weight) // 64 * 4 <= card.processors:  # Two parts would leave half of them idle.
        shapes = shapes[::-1]
    if shapes is _WIDE and is_transposed(weight) and len(weight) // 32 <= card.processors:
        shapes = shapes[::-1]
    for shape in shapes:
        tile = Tile(*shape)
        column_bytes = ((2 if role == "gate_up" else 1) * tile.rows + batch_block(batch)) * dtype.itemsize
        while column_bytes * tile.columns * tile.num_stages > card.shared_memory:
            tile = replace(tile, columns=tile.columns // 2)
        tiles.append(tile)
    return list(dict.fromkeys(tiles))


def _vector_tiles(role: str, weight: torch.Tensor) -> list[Tile]:
    if weight.element_size() == 1:
        usual, more = _BYTE_VECTOR, _INT8_VECTOR if weight.dtype == torch.int8 else {}
    else:
        width = len(weight) if role in ("out", "down") else weight.shape[1]
        usual, more = _VECTOR, _NARROW_VECTOR if width <= NARROW else {}
    return [*(Tile(*shape) for shape in usual[role]), *more.get(role, ())]


def packed_vector_tiles(shapes: list[tuple[int, int, int]], weight: Packed) -> list[Tile]:
    most_warps = triton.next_power_of_2(triton.cdiv(weight.shape[-1], WARP * weight.weights_per_load))
    tiles = []
    for rows, warps, stages in shapes:
        warps = min(warps, most_warps)
        tiles.append(Tile(rows, warps * WARP * weight.weights_per_load, warps, stages))
    return list(dict.fromkeys(tiles))


def _packed_tiles(card: Card, batch: int, role: str, weight: Packed, dtype: torch.dtype) -> list[Tile]:
    if batch == 1:
        return packed_vector_tiles(_PACKED_VECTOR[role], weight)
    tiles = []
    for shape in _PACKED_MATRIX[role]:
        tile = Tile(*shape)
        rows = (2 if role == "gate_up" else 1) * tile.rows
        while (
            packed_column_bytes(weight, rows, batch_block(batch), tile.num_stages, dtype) * tile.columns
            > card.shared_memory
        ):
            tile = replace(tile, columns=tile.columns // 2)
        tiles.append(tile)
    return list(dict.fromkeys(tiles))


def packed_column_bytes(weight: Packed, rows: int, tokens: int, stages: int, dtype: torch.dtype) -> int:
    """Of shared memory: the words and the inputs in flight, and the unpacked tile if it leaves the registers."""
    in_flight = rows * 16 // weight.weights_per_load + tokens * dtype.itemsize
    return stages * in_flight + rows * dtype.itemsize


def splits_for(card: Card, batch: int, heads: Heads, dtype: torch.dtype) -> list[Split]:
    """For one new token per row."""
    if INTERPRETED:
        return [Split(num_splits=2 if batch == 1 else 1, block_n=32, num_warps=4, num_stages=1)]
    splits = _num_splits(card, batch * heads.kv_heads)
    if splits == 1:
        shapes = [(1, 2, 3), (2, 4, 2), (1, 4, 2)]
    elif splits == MOST_SPLITS:  # More stages help a long context, but their shared memory slows down every step.
        lean = (splits, 4, 1) if batch == 1 and heads.head_dim <= 64 else (splits, 8, 2)
        shapes = [(splits, 4, 3), (2 * splits, 4, 2), lean]
    else:
        shapes = [(splits, 4, 1), (2 * splits, 4 if batch > 1 else 2, 2), (splits, 2, 2)]
    found = [Split(count, _block_n(heads, dtype), _warps(heads, warps), stages) for count, warps, stages in shapes]
    return found + _with_double_blocks(found[0], batch)


def _with_double_blocks(usual: Split, batch: int) -> list[Split]:
    """A second block costs far more than a first one of twice the size."""
    if usual.num_splits == 1 or usual.block_n < 32:
        return []
    double = replace(usual, block_n=2 * usual.block_n, num_stages=1)
    if batch > 1 or usual.block_n == 32:
        return [double]
    if usual.num_splits == MOST_SPLITS:
        return [replace(double, num_splits=count, num_warps=8) for count in (MOST_SPLITS // 2, MOST_SPLITS)]
    return [double, replace(double, num_splits=2 * usual.num_splits)]


def split_for_drafts(card: Card, heads: Heads, dtype: torch.dtype) -> Split:
    """For a few new tokens of one sequence."""
    if INTERPRETED:
        return Split(num_splits=2, block_n=32, num_warps=4, num_stages=1)
    return Split(_num_splits(card, heads.kv_heads), _block_n(heads, dtype), _warps(heads, 4), num_stages=2)


def split_for_prompts(card: Card, heads: Heads, dtype: torch.dtype) -> Split:
    if INTERPRETED:
        return Split(num_splits=1, block_n=64, num_warps=4, num_stages=1, block_m=64)
    if _block_n(heads, dtype) == 32 and card.shared_memory >= 2**17:
        return Split(num_splits=1, block_n=32, num_warps=8, num_stages=3, block_m=64)
    if _block_n(heads, dtype) < 64 or dtype.itemsize > 2:
        block_m = 16 if heads.head_dim * dtype.itemsize > 1024 and card.shared_memory < 2**17 else 32
        return Split(num_splits=1, block_n=16, num_warps=_warps(heads, 4), num_stages=2, block_m=block_m)
    if card.shared_memory < 2**17:
        return Split(num_splits=1, block_n=64, num_warps=4, num_stages=2, block_m=64)
    return Split(num_splits=1, block_n=64, num_warps=8, num_stages=5, block_m=128)


def _num_splits(card: Card, heads: int) -> int:
    return min(MOST_SPLITS, triton.next_power_of_2(max(1, 2 * card.processors // heads) + 1) // 2)


def _block_n(heads: Heads, dtype: torch.dtype) -> int:
    if heads.head_dim * dtype.itemsize <= 256:
        return 64
    return 32 if heads.head_dim <= 256 and dtype.itemsize == 2 else 16


def _warps(heads: Heads, usual: int) -> int:
    """A head of 512 would not fit in the usual warps' registers."""
    return min(2 * usual, 8) if heads.head_dim > 256 else usual

"""How the experts' kernels may be launched on a given card. The first option is the one to use without a search."""

from dataclasses import replace

import torch
import triton

from hotlap.kernels.experts import MOST_PARTS, Experts, takes_expert_gemv, token_block
from hotlap.kernels.linear import Tile
from hotlap.kernels.packed import Packed
from hotlap.kernels.settings import INTERPRETED, Card, packed_vector_tiles

FEWEST_STAGES = 3
SHORTEST_SHARE = 1024  # columns; a program that takes fewer spends too long filling its pipeline
LONG_ROW = 2048  # columns; from here on one large program on a processor should beat two that overlap
RESERVED_BYTES = 2048  # of shared memory for each program, beside its stages

# Rows, columns, warps and stages, by the tokens that a program takes. The rows of "experts_up" count gate and up.
_LONE = [(64, 128, 4, 8), (32, 128, 2, 8), (128, 64, 4, 8)]
_GROUPED = {
    16: [(64, 128, 4, 4), (128, 64, 4, 4), (64, 64, 4, 5)],
    32: [(128, 64, 4, 4), (64, 128, 4, 4), (64, 64, 4, 5)],
    64: [(128, 64, 4, 4), (128, 64, 8, 3), (64, 64, 4, 4)],
    128: [(128, 64, 8, 3), (128, 64, 8, 5), (64, 64, 4, 4)],
}
_PACKED_GROUPED = _GROUPED | {32: _GROUPED[16], 128: [(128, 128, 8, 3), (128, 64, 8, 3), (64, 64, 4, 4)]}
_HOPPER_LONG = [(256, 64, 8, 4), (128, 64, 8, 3), (128, 64, 8, 5)]
_PACKED_LONE = [(8, 1, 2), (4, 1, 3), (8, 4, 1)]  # rows, warps and stages
_FLOAT32 = [(64, 32, 4, 3), (32, 32, 4, 4)]


def expert_tiles(card: Card, tokens: int, role: str, experts: Experts, dtype: torch.dtype, top_k: int) -> list[Tile]:
    """`role` is "experts_up" or "experts_down". A tile also serves fewer tokens than it was chosen for."""
    if INTERPRETED:  # It runs one program at a time, so few large ones are best.
        return [Tile(256, 128, num_warps=4, num_stages=1), Tile(64, 32, num_warps=4, num_stages=2, split_k=2)]
    weight = {"experts_up": experts.gate_up, "experts_down": experts.down}[role].weight
    num_experts, outputs, inputs = weight.shape
    if takes_expert_gemv(weight, tokens):
        return packed_vector_tiles(_PACKED_LONE, weight)
    block = token_block(tokens, top_k, num_experts, dtype)
    if dtype == torch.float32:
        shapes = _FLOAT32
    elif tokens == 1:
        shapes = _LONE
    elif block == 128 and inputs >= LONG_ROW and card.capability == 90 and weight.dtype == dtype:
        shapes = _HOPPER_LONG  # Only there do the operands stay out of the registers, which these sums fill.
    else:
        shapes = (_PACKED_GROUPED if isinstance(weight, Packed) else _GROUPED)[block]
    tiles = []
    for shape in shapes:
        tile = Tile(*shape)
        room = card.shared_memory
        if tokens == 1:
            programs = top_k * triton.cdiv(outputs, tile.rows)
            if role == "experts_down":
                tile = replace(tile, split_k=_split_k(card, programs, inputs, top_k))
            # All programs run at once, since a short second wave would leave the memory idle.
            room //= triton.cdiv(programs * tile.split_k, card.processors)
        column_bytes = tile.rows * weight.nbytes // weight.numel() + block * dtype.itemsize
        if isinstance(weight, Packed):  # The unpacked tile may pass through shared memory too.
            room -= tile.rows * tile.columns * dtype.itemsize
        tiles.append(_fit(tile, column_bytes, room - RESERVED_BYTES, inputs))
    return list(dict.fromkeys(tiles))


def _split_k(card: Card, programs: int, inputs: int, top_k: int) -> int:
    wanted = triton.cdiv(3 * card.processors, 2 * programs)
    return max(1, min(wanted, inputs // SHORTEST_SHARE, MOST_PARTS // top_k))


def _fit(tile: Tile, column_bytes: int, room: int, inputs: int) -> Tile:
    columns = tile.columns
    if columns > 64 and column_bytes * columns * (FEWEST_STAGES + 1) > room:
        columns //= 2
    steps = triton.cdiv(inputs, columns * tile.split_k)
    stages = min(tile.num_stages, steps, room // (column_bytes * columns))
    return replace(tile, columns=columns, num_stages=max(FEWEST_STAGES, stages))

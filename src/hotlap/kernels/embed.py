"""The start of a step: each token's embedding, and the rotation for its position."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Rope(NamedTuple):
    frequencies: torch.Tensor  # [pairs]
    scaling: float
    long_frequencies: torch.Tensor | None = None  # for the tokens of a text that is longer than `switch`
    switch: int = 0


@triton.jit(do_not_specialize=["switch"])
def _embed(
    TOKENS, TABLE, POSITIONS, ROPE_LENS, FREQUENCIES, LONG_FREQUENCIES, HIDDEN, ROTATION, scaling, switch,
    VOCABULARY: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr, PAIR_BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    token = tl.load(TOKENS + index).to(tl.int64)
    column = tl.arange(0, BLOCK)
    width = tl.where((token >= 0) & (token < VOCABULARY), SIZE, 0)
    row = tl.load(TABLE + token * SIZE + column, column < width, 0.0)
    tl.store(HIDDEN + index * SIZE + column, row, column < SIZE)

    pair = tl.arange(0, PAIR_BLOCK)
    frequency = tl.load(FREQUENCIES + pair, pair < PAIRS, 0.0).to(tl.float32)
    if LONG_FREQUENCIES is not None:
        long = tl.load(LONG_FREQUENCIES + pair, pair < PAIRS, 0.0).to(tl.float32)
        frequency = tl.where(tl.load(ROPE_LENS + index) > switch, long, frequency)
    angle = tl.load(POSITIONS + index).to(tl.float32) * frequency
    tl.store(ROTATION + index * 2 * PAIRS + pair, tl.cos(angle) * scaling, pair < PAIRS)
    tl.store(ROTATION + (index * 2 + 1) * PAIRS + pair, tl.sin(angle) * scaling, pair < PAIRS)


def embed(
    tokens: torch.Tensor, table: torch.Tensor, positions: torch.Tensor, rope_lens: torch.Tensor, rope: Rope
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the embeddings [tokens, size], and the cosines and sines [tokens, 2, pairs].

    It never overlaps the kernel before it, so the kernels after it may read the batch and the cache early.
    """
    assert table.is_contiguous()
    vocabulary, size = table.shape
    pairs = len(rope.frequencies)
    hidden = table.new_empty(len(tokens), size)
    rotation = table.new_empty(len(tokens), 2, pairs, dtype=torch.float32)
    _embed[(len(tokens),)](
        tokens, table, positions, rope_lens, rope.frequencies, rope.long_frequencies, hidden, rotation,
        rope.scaling, rope.switch,
        vocabulary, size, triton.next_power_of_2(size), pairs, triton.next_power_of_2(pairs),
    )  # fmt: skip
    return hidden, rotation

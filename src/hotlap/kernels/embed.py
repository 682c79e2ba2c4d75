"""The start of a step: each token's embedding, and the rotation for its position.

These kernels never overlap the one before them, so the kernels after them may read the batch and the cache early.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.low_rank import LowRank


class Rope(NamedTuple):
    frequencies: torch.Tensor  # [pairs]
    scaling: float
    long_frequencies: torch.Tensor | None = None  # for the tokens of a text that is longer than `switch`
    switch: int = 0


class Rows(NamedTuple):
    """They take the place of some of a table's."""

    indices: torch.Tensor  # [count], distinct
    values: torch.Tensor  # [count, size]


class Embedding(NamedTuple):
    """(table[token] * scale) * multiplier + positions[position]. A caller's own embeddings replace the bracket."""

    table: torch.Tensor
    scale: torch.Tensor | None = None  # one element
    multiplier: float = 1.0
    positions: torch.Tensor | None = None
    aliases: torch.Tensor | None = None  # for each token, the row to look up
    replaced: Rows | None = None
    adapter: LowRank | None = None  # Its inputs are the tokens.


@triton.jit
def _load_row(TABLE, row, column, ROWS: tl.constexpr, SIZE: tl.constexpr):
    width = tl.where((row >= 0) & (row < ROWS), SIZE, 0)
    return tl.load(TABLE + row.to(tl.int64) * SIZE + column, column < width, 0.0)


@triton.jit
def _store_rotation(
    POSITIONS, ROPE_LENS, FREQUENCIES, LONG_FREQUENCIES, ROTATION, scaling, switch,
    PAIRS: tl.constexpr, PAIR_BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    pair = tl.arange(0, PAIR_BLOCK)
    frequency = tl.load(FREQUENCIES + pair, pair < PAIRS, 0.0).to(tl.float32)
    if LONG_FREQUENCIES is not None:
        long = tl.load(LONG_FREQUENCIES + pair, pair < PAIRS, 0.0).to(tl.float32)
        frequency = tl.where(tl.load(ROPE_LENS + index) > switch, long, frequency)
    angle = tl.load(POSITIONS + index).to(tl.float32) * frequency
    tl.store(ROTATION + index * 2 * PAIRS + pair, tl.cos(angle) * scaling, pair < PAIRS)
    tl.store(ROTATION + (index * 2 + 1) * PAIRS + pair, tl.sin(angle) * scaling, pair < PAIRS)


@triton.jit(do_not_specialize=["switch"])
def _embed(
    TOKENS, POSITIONS, ROPE_LENS, HIDDEN=None, TABLE=None, SCALE=None, POSITION_TABLE=None, ALIASES=None,
    PLACES=None, ROTATION=None, FREQUENCIES=None, LONG_FREQUENCIES=None, scaling=1.0, switch=0,
    MULTIPLIER: tl.constexpr = 1.0, VOCABULARY: tl.constexpr = 0,
    NUM_POSITIONS: tl.constexpr = 0, SIZE: tl.constexpr = 0, BLOCK: tl.constexpr = 0, PAIRS: tl.constexpr = 0,
    PAIR_BLOCK: tl.constexpr = 0,
):  # fmt: skip
    index = tl.program_id(0)
    if HIDDEN is not None:
        column = tl.arange(0, BLOCK)
        if TOKENS is None:
            row = tl.load(TABLE + index * SIZE + column, column < SIZE, 0.0)
        else:
            token = tl.load(TOKENS + (index if PLACES is None else tl.load(PLACES + index)))
            if ALIASES is not None:
                token = tl.load(ALIASES + token, (token >= 0) & (token < VOCABULARY), -1)
            row = _load_row(TABLE, token, column, VOCABULARY, SIZE)
            if SCALE is not None:  # The model rounds it to the table's type.
                row = row.to(tl.float32) * tl.load(SCALE).to(row.dtype).to(tl.float32)
        if MULTIPLIER != 1.0:
            row = row.to(tl.float32) * MULTIPLIER
        if POSITION_TABLE is not None:
            position = tl.load(POSITIONS + index)
            row = row.to(tl.float32) + _load_row(POSITION_TABLE, position, column, NUM_POSITIONS, SIZE)
        tl.store(HIDDEN + index * SIZE + column, row, column < SIZE)
    if ROTATION is not None:
        _store_rotation(
            POSITIONS, ROPE_LENS, FREQUENCIES, LONG_FREQUENCIES, ROTATION, scaling, switch, PAIRS, PAIR_BLOCK
        )


def embed(
    inputs: torch.Tensor,
    embedding: Embedding,
    positions: torch.Tensor,
    rope_lens: torch.Tensor,
    ropes: list[Rope],
    places: torch.Tensor | None = None,
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Return the embeddings [tokens, size], and each rope's cosines and sines [tokens, 2, pairs].

    `inputs` are ids [tokens], or the caller's own embeddings [tokens, size]. `places` picks among the ids.
    """
    table, scale, multiplier, position_table, aliases, replaced, adapter = embedding
    if inputs.dim() == 1 and (replaced or adapter):
        inputs, places = _adapted(inputs if places is None else inputs[places], embedding), None
    vocabulary, size = table.shape
    assert table.is_contiguous() and inputs.shape[1:] in ((), (size,))
    assert aliases is None or len(aliases) == vocabulary
    count = len(inputs if places is None else places)
    tokens = inputs if inputs.dim() == 1 else None
    hidden = table.new_empty(count, size)
    rotations = [table.new_empty(count, 2, len(rope.frequencies), dtype=torch.float32) for rope in ropes]
    first, *others = list(map(_rope_arguments, ropes, rotations)) or [{}]
    _embed[(count,)](
        tokens, positions, rope_lens, hidden, inputs.contiguous() if tokens is None else table,
        scale, position_table, aliases, places, **first, MULTIPLIER=multiplier, VOCABULARY=vocabulary,
        NUM_POSITIONS=0 if position_table is None else len(position_table),
        SIZE=size, BLOCK=triton.next_power_of_2(size),
    )  # fmt: skip
    for arguments in others:
        _embed[(count,)](None, positions, rope_lens, **arguments)
    return hidden, rotations


def _adapted(tokens: torch.Tensor, embedding: Embedding) -> torch.Tensor:
    table, scale, _, _, aliases, replaced, adapter = embedding
    tokens = tokens if aliases is None else aliases[tokens]
    rows = table[tokens]
    if replaced:
        is_replaced, place = (tokens[:, None] == replaced.indices).max(1)
        rows = torch.where(is_replaced[:, None], replaced.values[place].to(table.dtype), rows)
    if adapter:
        rows = rows + adapter.down.T[tokens] @ adapter.up.T * adapter.scale
    return (rows if scale is None else rows * scale.to(table.dtype)).to(table.dtype)


def _rope_arguments(rope: Rope, rotation: torch.Tensor) -> dict[str, object]:
    return {
        "ROTATION": rotation,
        "FREQUENCIES": rope.frequencies,
        "LONG_FREQUENCIES": rope.long_frequencies,
        "scaling": rope.scaling,
        "switch": rope.switch,
        "PAIRS": len(rope.frequencies),
        "PAIR_BLOCK": triton.next_power_of_2(len(rope.frequencies)),
    }

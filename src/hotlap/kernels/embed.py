"""The start of a step: each row's embedding, and the rotation for its position."""

import torch
import triton
import triton.language as tl


@triton.jit
def _embed(
    TOKENS, TABLE, SLOT, PADS, FREQUENCIES, HIDDEN, ROTATION, scaling,
    VOCABULARY: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr, PAIR_BLOCK: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(0)
    token = tl.load(TOKENS + sample)
    column = tl.arange(0, BLOCK)
    # A finished row is fed the padding id, which need not be in the vocabulary.
    width = tl.where((token >= 0) & (token < VOCABULARY), SIZE, 0)
    row = tl.load(TABLE + token * SIZE + column, column < width, 0.0)
    tl.store(HIDDEN + sample * SIZE + column, row, column < SIZE)

    pair = tl.arange(0, PAIR_BLOCK)
    position = (tl.load(SLOT) - tl.load(PADS + sample)).to(tl.float32)
    angle = position * tl.load(FREQUENCIES + pair, pair < PAIRS, 0.0)
    tl.store(ROTATION + sample * 2 * PAIRS + pair, tl.cos(angle) * scaling, pair < PAIRS)
    tl.store(ROTATION + (sample * 2 + 1) * PAIRS + pair, tl.sin(angle) * scaling, pair < PAIRS)


def embed(
    tokens: torch.Tensor,
    table: torch.Tensor,
    slot: torch.Tensor,
    pads: torch.Tensor,
    frequencies: torch.Tensor,
    scaling: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the embeddings [batch, size], and the cosines and sines [batch, 2, pairs] at position `slot - pads`.

    It never overlaps the kernel before it, so the kernels after it may read `slot`, `pads` and the cache early.
    """
    assert table.is_contiguous() and tokens.dtype == torch.long and frequencies.dtype == torch.float32
    batch, (vocabulary, size), pairs = len(tokens), table.shape, len(frequencies)
    hidden, rotation = table.new_empty(batch, size), frequencies.new_empty(batch, 2, pairs)
    _embed[(batch,)](
        tokens, table, slot, pads, frequencies, hidden, rotation, scaling,
        vocabulary, size, triton.next_power_of_2(size), pairs, triton.next_power_of_2(pairs),
    )  # fmt: skip
    return hidden, rotation


def embed_span(
    inputs: torch.Tensor,
    table: torch.Tensor,
    slot: torch.Tensor,
    pads: torch.Tensor,
    frequencies: torch.Tensor,
    scaling: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `embed`, for ids [batch, n] or embeddings [batch, n, size] from `slot` on, with a row for each token."""
    hidden = table[inputs] if inputs.dim() == 2 else inputs.to(table.dtype, copy=True)
    positions = torch.arange(inputs.shape[1], device=slot.device) + (slot - pads[:, None])
    angles = positions.view(-1, 1) * frequencies
    return hidden.flatten(0, 1).contiguous(), torch.stack([angles.cos(), angles.sin()], 1) * scaling

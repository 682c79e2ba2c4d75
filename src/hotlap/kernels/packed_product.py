"""Products of `Packed` weights with several rows of input. The weights go from registers straight to the tensor cores.

A tensor core wants neighbouring pairs of a row's columns in four different threads, or lanes, while a lane unpacks
one run of columns that share a scale. A sum may take its terms in any order, so the inputs are dealt out to match
the lanes, and no weight has to move. Where the compiler lays a tile out otherwise, it is only slower.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hotlap.kernels.packed import WEIGHTS_PER_WORD, WORDS_PER_LOAD, Packed
from hotlap.kernels.unpack import load_table, load_tile, load_tile_scales

LANES = tl.constexpr(4)
DEALT_AT_ONCE = 2048  # columns of one program


@triton.constexpr_function
def _width(columns: int, per_word: int) -> int:
    """The columns that are dealt among the lanes together. The host and the kernel have to agree on it."""
    return int(min(columns, LANES.value * WORDS_PER_LOAD * per_word))


@triton.jit
def _deal(X, OUT, K: tl.constexpr, PADDED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pair = place % WIDTH // 2
    column = place // WIDTH * WIDTH + pair % LANES * (WIDTH // LANES) + pair // LANES * 2 + place % 2
    if PDL:  # It waits first. If the product started while earlier kernels ran, it would be spread unevenly.
        gdc_wait()
        gdc_launch_dependents()
    tl.store(OUT + row * PADDED + place, tl.load(X + row * K + column, column < K, 0.0), place < PADDED)


def dealt(x: torch.Tensor, weight: Packed, columns: int, pdl: bool) -> torch.Tensor:
    """The rows of `x` as `packed_product` reads them, with tiles of so many `columns`."""
    inputs = x.shape[-1]
    width = _width(columns, WEIGHTS_PER_WORD[weight.format])
    padded = triton.cdiv(inputs, width) * width
    out = x.new_empty(x.numel() // inputs, padded)
    block = min(DEALT_AT_ONCE, triton.next_power_of_2(padded))
    _deal[len(out), triton.cdiv(padded, block)](x, out, inputs, padded, width, block, pdl, launch_pdl=pdl)
    return out


@triton.jit
def _in_halves(row):
    """A warp multiplies 16 neighbouring rows, but loads 8 from each half of the tile. So those are put there."""
    return tl.reshape(tl.permute(tl.reshape(row, (row.shape[0] // 16, 2, 8)), (1, 0, 2)), row.shape)


@triton.jit
def _as_operand(tile):
    """It undoes `_in_halves`, and deals the columns. The values stay in their registers."""
    parts = tl.reshape(tile, (2, tile.shape[0] // 16, 8, LANES, tile.shape[1] // LANES // 2, 2))
    return tl.reshape(tl.permute(parts, (1, 0, 2, 4, 3, 5)), tile.shape)


@triton.jit
def _scales_of_step(
    W, row, start, K: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    scales = ()
    for i in tl.static_range(COLUMNS // WIDTH):
        scales += (load_tile_scales(W, row, start + i * WIDTH, K, WIDTH, LANES, FORMAT, GROUP, BLOCK_ROWS),)
    return scales


@triton.jit
def packed_product(
    W, row, UP, up_row, DEALT, sample, is_sample, part,
    K: tl.constexpr, COLUMNS: tl.constexpr, SPLIT_K: tl.constexpr, STAGES: tl.constexpr, GATED: tl.constexpr,
    FORMAT: tl.constexpr, PER_WORD: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """[row, sample] for W and, if GATED, for UP, over one `part` of the columns. Rows come in sixteens."""
    WIDTH: tl.constexpr = _width(COLUMNS, PER_WORD)
    tl.static_assert(WIDTH >= LANES * PER_WORD, "a lane takes at least one word")
    PADDED: tl.constexpr = (K + WIDTH - 1) // WIDTH * WIDTH
    SHARE: tl.constexpr = (K + SPLIT_K * COLUMNS - 1) // (SPLIT_K * COLUMNS) * COLUMNS
    if not GATED:  # Its scales are still loaded in the interpreter, and it may have fewer rows.
        UP, up_row = W, row
    row, up_row = _in_halves(row), _in_halves(up_row)
    inputs = DEALT + sample.to(tl.int64)[None, :] * PADDED + tl.arange(0, WIDTH)[:, None]
    table = load_table(W, FORMAT)
    up_table = load_table(UP, FORMAT)
    acc = tl.zeros((row.shape[0], sample.shape[0]), tl.float32)
    up_acc = tl.zeros_like(acc)
    # Scales are too narrow for Triton's pipeline, so each step loads those of the next.
    scales = _scales_of_step(W, row, part * SHARE, K, COLUMNS, WIDTH, FORMAT, GROUP, BLOCK_ROWS)
    up_scales = _scales_of_step(UP, up_row, part * SHARE, K, COLUMNS, WIDTH, FORMAT, GROUP, BLOCK_ROWS)
    for step in tl.range(0, SHARE // COLUMNS, num_stages=STAGES):
        first = part * SHARE + step * COLUMNS
        later = _scales_of_step(W, row, first + COLUMNS, K, COLUMNS, WIDTH, FORMAT, GROUP, BLOCK_ROWS)
        up_later = _scales_of_step(UP, up_row, first + COLUMNS, K, COLUMNS, WIDTH, FORMAT, GROUP, BLOCK_ROWS)
        for i in tl.static_range(COLUMNS // WIDTH):
            start = first + i * WIDTH
            x = tl.load(inputs + start, ((start < K) | (SHARE * SPLIT_K == PADDED)) & is_sample[None, :], 0.0)
            tile = load_tile(W, row, start, scales[i], table, x.dtype, K, WIDTH, FORMAT, PER_WORD)
            acc = tl.dot(_as_operand(tile), x, acc, input_precision="ieee")
            if GATED:
                tile = load_tile(UP, up_row, start, up_scales[i], up_table, x.dtype, K, WIDTH, FORMAT, PER_WORD)
                up_acc = tl.dot(_as_operand(tile), x, up_acc, input_precision="ieee")
        scales, up_scales = later, up_later
    return acc, up_acc

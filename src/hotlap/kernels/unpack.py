"""Reads `Packed` weights inside the kernels, with a few operations for each.

A kernel gets one as the tuple of `pointers`, along with the constants of `constants`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from hotlap.kernels import packed
from hotlap.kernels.norm import load_gain
from hotlap.kernels.packed import WEIGHTS_PER_WORD, Packed, Weight

NESTED_BLOCK = tl.constexpr(packed.NESTED_BLOCK)
ROWS, COLUMNS = 16, 512  # of a program that dequantises into memory


def pointers(weight: Packed) -> tuple[torch.Tensor, ...]:
    """The words, the scales, the table, the three parts of `Nested`, and the zeros. Words stand in for the missing."""
    parts = weight.words, weight.scales, weight.table, *(weight.nested or [None] * 3), weight.zeros
    return tuple(weight.words if part is None else part for part in parts)


def constants(weight: Weight) -> dict[str, Any]:
    """PER_WORD is 0 for a weight that is not packed."""
    if not isinstance(weight, Packed):
        return {"PER_WORD": 0, "GROUP": 0, "BLOCK_ROWS": 0}
    assert weight.shape[-1] % weight.weights_per_load == weight.group % weight.weights_per_load == 0
    return {
        "FORMAT": weight.format,
        "PER_WORD": WEIGHTS_PER_WORD[weight.format],
        "GROUP": weight.group,
        "BLOCK_ROWS": weight.block_rows,
    }


@triton.jit
def load_table(W, FORMAT: tl.constexpr):
    """On a GPU each thread of a warp holds one entry, which the others fetch with a shuffle."""
    table = W[2]
    if FORMAT == "nf4" and cuda_capability_geq(8):
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        table = tl.load(W[2] + (lane & 15))
    return table


@triton.jit
def _load_scales(
    W, row, column, inside, K: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr
):
    """As they are stored, along with the outer scales of `Nested` or the words of the zeros.

    Nothing here waits for a load, so the next ones can start.
    """
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    at = row // BLOCK_ROWS * GROUPS + column // GROUP
    scales = tl.load(W[1] + at, inside, 0)
    outer = scales
    if FORMAT == "nf4" and scales.dtype == tl.uint8:
        outer = tl.load(W[4] + at // NESTED_BLOCK, inside, 0)
    if FORMAT == "uint4":
        outer = tl.load(W[6] + row // 8 * GROUPS + column // GROUP, inside, 0)
    return scales, outer


@triton.jit
def _zero_points(words, row):
    return ((words >> (row % 8 * 4)) & 15).to(tl.float32)


@triton.jit
def _scale_values(W, scales, outer, FORMAT: tl.constexpr):
    if FORMAT == "mxfp4":
        values = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype == tl.uint8:
        values = tl.load(W[3] + scales.to(tl.int32)) * outer + tl.load(W[5])
    else:
        values = scales.to(tl.float32)
    return values


@triton.jit
def _and_or(x, MASK: tl.constexpr, BITS: tl.constexpr):
    """The compiler would make two instructions of it."""
    if cuda_capability_geq(8):
        operands = [x, tl.full((), MASK, tl.int32), tl.full((), BITS, tl.int32)]
        y = tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        y = x & MASK | BITS
    return y


@triton.jit
def _tiny_mxfp4(words, INDEX: tl.constexpr):
    """The weight times 2 ** -126: its sign, exponent and mantissa move into a float32's, which has another bias."""
    return ((words << (28 - INDEX * 4) >> 6) & -0x7E400000).to(tl.float32, bitcast=True)


@triton.jit
def _code_value(words, INDEX: tl.constexpr, table, FORMAT: tl.constexpr):
    """Of each word's weight number INDEX, exactly, in float32."""
    if FORMAT == "int4" or FORMAT == "uint4":
        # The code stays where it is, in the mantissa of a float in which its lowest bit counts 1.
        PLACE: tl.constexpr = INDEX % 4 * 4
        bits = _and_or(words >> (INDEX // 4 * 16), 15 << PLACE, (150 - PLACE) << 23)
        value = bits.to(tl.float32, bitcast=True) - (2.0 ** (23 - PLACE) + (8 if FORMAT == "int4" else 0))
    elif FORMAT == "nf4":
        code = words >> ((INDEX ^ 1) * 4)
        if cuda_capability_geq(8):  # It reads five bits of the code, so the warp holds the table twice.
            value = tl.inline_asm_elementwise(
                "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", "=r,r,r", [table, code], tl.float32, True, 1
            )
        else:
            value = tl.load(table + (code & 15))
    elif FORMAT == "mxfp4":
        value = _tiny_mxfp4(words, INDEX) * 2.0**126
    else:
        value = ((words << (24 - INDEX * 8) >> 4) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    return value


@triton.jit
def _four_columns(x):
    """Of [..., 4]."""
    even, odd = tl.split(tl.reshape(x, x.shape[:-1] + [2, 2]))  # noqa: RUF005 (Triton has no star)
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _eight_columns(x):
    """Of [lanes, 8]."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], 4, 2)))
    x0, x2, x4, x6 = _four_columns(even)
    x1, x3, x5, x7 = _four_columns(odd)
    return x0, x1, x2, x3, x4, x5, x6, x7


@triton.jit
def load_lanes(
    W, first, end, START: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr, PER_WORD: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """For the vector kernel, in which a thread, or lane, takes the same four words of every row: one wide load each."""
    WORDS: tl.constexpr = K // PER_WORD
    LANES: tl.constexpr = COLUMNS // PER_WORD // 4
    IS_WHOLE: tl.constexpr = START + COLUMNS <= K
    row = tl.minimum(first + tl.arange(0, ROWS), end - 1)[:, None]
    word = START // PER_WORD + tl.arange(0, LANES * 4)[None, :]
    words = tl.load(W[0] + row.to(tl.int64) * WORDS + word, (word < WORDS) | IS_WHOLE, 0, eviction_policy="evict_first")
    # Along one axis, each scale lands in the thread that needs it.
    flat = tl.max_contiguous(tl.arange(0, ROWS * LANES), 1)
    column = START + flat % LANES * (4 * PER_WORD)
    scale_row = tl.minimum(first + flat // LANES, end - 1)
    scales, outer = _load_scales(W, scale_row, column, (column < K) | IS_WHOLE, K, FORMAT, GROUP, BLOCK_ROWS)
    return words, scales, outer, scale_row


@triton.jit
def load_lane_inputs(
    X, GAIN, OFFSET: tl.constexpr, START: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr, PER_WORD: tl.constexpr
):
    """One [lanes] for each weight of a lane, with the norm's gain, and the sum of their squares without it."""
    LANES: tl.constexpr = COLUMNS // PER_WORD // 4
    WIDTH: tl.constexpr = 4 if X.dtype.element_ty == tl.float32 else 8  # of one load
    first = START + tl.arange(0, LANES)[:, None] * (4 * PER_WORD)
    inside = (first < K) | (START + COLUMNS <= K)
    inputs = ()
    squares = tl.zeros((LANES,), tl.float32)
    for i in tl.static_range(4 * PER_WORD // WIDTH):
        k = first + i * WIDTH + tl.arange(0, WIDTH)[None, :]
        x = tl.load(X + k, inside, 0.0).to(tl.float32)
        if GAIN is not None:
            squares += tl.sum(x * x, 1)
            x *= load_gain(GAIN, k, inside, OFFSET)
        inputs += _four_columns(x) if WIDTH == 4 else _eight_columns(x)
    return inputs, squares[None, :]


@triton.jit
def _subnormal_product(words, INDEX: tl.constexpr, x):
    """The code times x times 2 ** -59, with one AND and one multiply-add for each weight.

    A code that is only masked is the subnormal float code * 2 ** (PLACE - 149), and x makes up for most of that.
    """
    SHIFT: tl.constexpr = 12 if INDEX > 4 else 0  # The last codes have to leave the exponent.
    PLACE: tl.constexpr = 4 * INDEX - SHIFT
    code = (words >> SHIFT) & (15 << PLACE)
    return code.to(tl.float32, bitcast=True) * (x * 2.0 ** (90 - PLACE))[None, :]


@triton.jit
def _add_looked_up_product(acc, words, INDEX: tl.constexpr, table, x):
    """For "nf4", as in `_code_value`. Apart, all shuffles would run before the first product, and spill registers."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 w; shfl.sync.idx.b32 w, $1, $2, 31, 0xffffffff; fma.rn.f32 $0, w, $3, $4; }",
        "=r,r,r,r,r", [table, words >> ((INDEX ^ 1) * 4), x[None, :], acc], tl.float32, True, 1,
    )  # fmt: skip


@triton.jit
def lane_sums(W, lanes, inputs, table, FORMAT: tl.constexpr, PER_WORD: tl.constexpr):
    """[rows, lanes]: the products of what `load_lanes` and `load_lane_inputs` gave."""
    tile, scales, outer, scale_row = lanes
    words = _four_columns(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 4, 4)))
    acc = tl.zeros_like(words[0]).to(tl.float32)
    if FORMAT == "int4" or FORMAT == "uint4":
        input_sum = tl.zeros_like(inputs[0])
        for i in tl.static_range(32):
            acc += _subnormal_product(words[i // 8], i % 8, inputs[i])
            input_sum += inputs[i]
        zeros = 8 if FORMAT == "int4" else tl.reshape(_zero_points(outer, scale_row), acc.shape)
        acc = acc * 2.0**59 - zeros * input_sum[None, :]
    elif FORMAT == "mxfp4":
        for i in tl.static_range(32):
            acc += _tiny_mxfp4(words[i // 8], i % 8) * (inputs[i] * 2.0**80)[None, :]
        acc *= 2.0**46
    elif FORMAT == "nf4" and cuda_capability_geq(8):
        for i in tl.static_range(32):
            acc = _add_looked_up_product(acc, words[i // 8], i % 8, table, inputs[i])
    else:
        for i in tl.static_range(4 * PER_WORD):
            acc += _code_value(words[i // PER_WORD], i % PER_WORD, table, FORMAT) * inputs[i][None, :]
    return acc * tl.reshape(_scale_values(W, scales, outer, FORMAT), acc.shape)


@triton.jit
def _repeat(x, TIMES: tl.constexpr):
    """Each element, along the last axis."""
    wide = tl.broadcast_to(tl.expand_dims(x, -1), x.shape + [TIMES])  # noqa: RUF005
    return tl.reshape(wide, x.shape[:-1] + [x.shape[-1] * TIMES])  # noqa: RUF005


@triton.jit
def _unpack(words, scales, zeros, table, dtype: tl.constexpr, FORMAT: tl.constexpr, PER_WORD: tl.constexpr):
    """[rows, words], and the `scales` and `zeros` of equal shares of them, as [rows, columns]."""
    SHARE: tl.constexpr = words.shape[1] // scales.shape[1]
    scales = _repeat(scales, SHARE)
    if zeros is not None:
        zeros = _repeat(zeros, SHARE)
    w = ()  # type: tuple[Any, ...]
    for i in tl.static_range(PER_WORD):
        value = _code_value(words, i, table, FORMAT)
        if zeros is not None:
            value -= zeros
        w += ((value * scales).to(dtype),)
    if PER_WORD == 4:
        tile = tl.join(tl.join(w[0], w[2]), tl.join(w[1], w[3]))
    else:
        even = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
        odd = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
        tile = tl.join(even, odd)
    return tl.reshape(tile, (words.shape[0], words.shape[1] * PER_WORD))


@triton.jit
def load_tile_scales(
    W, row, start, K: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    """For each of a row's LANES, which take equal shares of the columns. Along one axis, as in `load_lanes`."""
    column = start + tl.max_contiguous(tl.arange(0, row.shape[0] * LANES), 1) % LANES * (COLUMNS // LANES)
    return _load_scales(W, _repeat(row, LANES), column, column < K, K, FORMAT, GROUP, BLOCK_ROWS)


@triton.jit
def load_tile(
    W, row, start, lane_scales, table, dtype: tl.constexpr, K: tl.constexpr, COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr, PER_WORD: tl.constexpr,
):  # fmt: skip
    """[row, column], with what `load_tile_scales` gave."""
    scales, outer = lane_scales
    WORDS: tl.constexpr = K // PER_WORD
    LANES: tl.constexpr = scales.shape[0] // row.shape[0]
    word = tl.multiple_of(start // PER_WORD, COLUMNS // PER_WORD) + tl.arange(0, COLUMNS // PER_WORD)
    word = tl.max_contiguous(word, COLUMNS // PER_WORD // LANES)[None, :]
    words = tl.load(W[0] + row.to(tl.int64)[:, None] * WORDS + word, word < WORDS, 0, eviction_policy="evict_first")
    zeros = None
    if FORMAT == "uint4":
        zeros = tl.reshape(_zero_points(outer, _repeat(row, LANES)), (row.shape[0], LANES))
    scales = tl.reshape(_scale_values(W, scales, outer, FORMAT), (row.shape[0], LANES))
    return _unpack(words, scales, zeros, table, dtype, FORMAT, PER_WORD)


@triton.jit(do_not_specialize=["first", "rows"])
def _unpack_rows(
    W, OUT, first, rows, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr, PER_WORD: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    line = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row = first + tl.minimum(line, rows - 1)
    start = tl.program_id(1) * COLUMNS
    scales = load_tile_scales(W, row, start, K, COLUMNS, COLUMNS // (4 * PER_WORD), FORMAT, GROUP, BLOCK_ROWS)
    tile = load_tile(W, row, start, scales, load_table(W, FORMAT), OUT.dtype.element_ty, K, COLUMNS, FORMAT, PER_WORD)
    column = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(OUT + line[:, None] * K + column, tile, (line < rows)[:, None] & (column < K))


def unpack_rows(weight: Packed, first: int, out: torch.Tensor) -> None:
    """Fill `out` with the rows from `first` on."""
    rows, inputs = out.shape
    assert out.is_contiguous() and inputs == weight.shape[1] and first + rows <= len(weight)
    _unpack_rows[triton.cdiv(rows, ROWS), triton.cdiv(inputs, COLUMNS)](
        pointers(weight), out, first, rows, inputs, ROWS, COLUMNS, **constants(weight)
    )

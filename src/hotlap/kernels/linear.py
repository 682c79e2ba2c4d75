"""Linear layers for a few rows of input, with the norm, the gate and the residual around them fused in."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels import unpack
from hotlap.kernels.activation import IDENTITY, Activation, activate, gate
from hotlap.kernels.dequantize import FORMATS, dequantize
from hotlap.kernels.low_rank import LowRank, expand
from hotlap.kernels.norm import Norm, load_gain
from hotlap.kernels.packed import Packed, Weight
from hotlap.kernels.packed_product import dealt, packed_product
from hotlap.kernels.pdl import THREADS, fetch_into_l2, wait_for_inputs
from hotlap.kernels.unpack import lane_sums, load_lane_inputs, load_lanes, load_table

FETCHERS = tl.constexpr(128)  # programs, all of which start at once


class Projection(NamedTuple):
    weight: Weight  # [outputs, inputs]; packed, contiguous, or the transpose of a contiguous one
    bias: torch.Tensor | None = None
    adapter: LowRank | None = None
    scale: torch.Tensor | None = None  # [outputs], a factor on the weight's rows; int8 and float8_e4m3fn need one


class Epilogue(NamedTuple):
    """activation(results * scale) or, if `gated`, that of their first half times their second half."""

    scale: float = 1.0
    activation: Activation = IDENTITY
    gated: bool = False

    @property
    def is_linear(self) -> bool:
        return self.activation == IDENTITY and not self.gated


@dataclass(frozen=True)
class Tile:
    """The part of a weight that one program takes at a time."""

    rows: int
    columns: int
    num_warps: int
    num_stages: int  # tiles in flight
    split_k: int = 1  # programs among which the matrix kernel shares a layer's columns, if it may write parts
    ahead: int = 0  # MiB of later programs' weights that the vector kernel fetches into L2 while it waits
    subnormal: bool = False  # It reads int8 as subnormals: less work for each weight, and more for each input.


@triton.jit
def _locate(N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, ROWS: tl.constexpr):
    """Which of up to three stacked weights this program reads: its index, first row, rows and output offset."""
    block = tl.program_id(0)
    index, rows, offset = block * 0, N0 + block * 0, block * 0
    if N1 > 0:
        if block >= (N0 + ROWS - 1) // ROWS:
            block -= (N0 + ROWS - 1) // ROWS
            index, rows, offset = index + 1, N1 + block * 0, offset + N0
            if N2 > 0:
                if block >= (N1 + ROWS - 1) // ROWS:
                    block -= (N1 + ROWS - 1) // ROWS
                    index, rows, offset = index + 1, N2 + block * 0, offset + N1
    return index, block * ROWS, rows, offset


@triton.jit
def _pick(index, FIRST, SECOND, THIRD):
    pointer = FIRST
    if index == 1:
        pointer = SECOND
    if index == 2:
        pointer = THIRD
    return pointer


@triton.jit
def _load_weights(
    W, first, end, START: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr, PER_WORD: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    if PER_WORD:
        tile = load_lanes(W, first, end, START, K, ROWS, COLUMNS, FORMAT, PER_WORD, GROUP, BLOCK_ROWS)
    else:
        column = _columns(COLUMNS)
        pointers = W + (tl.minimum(first + tl.arange(0, ROWS), end - 1).to(tl.int64)[:, None] * K + column)
        if START + COLUMNS <= K:
            tile = tl.load(pointers + START, eviction_policy="evict_first")
        else:
            tile = tl.load(pointers + START, START + column < K, 0, eviction_policy="evict_first")
    return tile


@triton.jit
def _columns(COLUMNS: tl.constexpr):
    """A thread takes the same eight columns of the weight as of the input, however narrow the weight's type is."""
    return tl.max_contiguous(tl.arange(0, COLUMNS), 8)[None, :]


@triton.jit
def _row_values(POINTER, row, rows, WANTED: tl.constexpr, OTHERWISE: tl.constexpr):
    if WANTED:
        values = tl.load(POINTER + row, row < rows, OTHERWISE).to(tl.float32)
    else:
        values = tl.full(row.shape, OTHERWISE, tl.float32)
    return values


@triton.jit
def _finish(
    y, up, SCALE: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr
):
    y *= SCALE
    return gate(y, up * SCALE, ACTIVATION, LIMIT, SLOPE) if GATED else activate(y, ACTIVATION, LIMIT)


@triton.jit
def _sum_eights(x):
    """Eight neighbours belong to one thread, so this moves no data, and the running sums take few registers."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 8)), 2)


@triton.jit
def _fetch_rows(W, N: tl.constexpr, K: tl.constexpr, BYTES: tl.constexpr):
    """They are spread over the weight, so that the memory stays busy with the others while these come from L2."""
    ROW_BYTES: tl.constexpr = K * W.dtype.element_ty.primitive_bitwidth // 8
    STRIDE: tl.constexpr = (N * ROW_BYTES + BYTES - 1) // BYTES
    if tl.program_id(0) < FETCHERS:
        row = (tl.program_id(0) + tl.arange(0, THREADS).to(tl.int64) * FETCHERS) * STRIDE
        fetch_into_l2(W + row * K, row < N, ROW_BYTES)


@triton.jit
def _gemv(
    X, GAIN, W0, W1, W2, B0, B1, B2, S0, S1, S2, EXTRA, Y, eps,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr,
    BIAS: tl.constexpr, SCALED: tl.constexpr, FORMAT: tl.constexpr, OFFSET: tl.constexpr, RESIDUAL: tl.constexpr,
    SCALE: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
    PER_WORD: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, UP_ROW: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, AHEAD: tl.constexpr, SUBNORMAL: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    index, first, rows, offset = _locate(N0, N1, N2, ROWS)
    weight, row = _pick(index, W0, W1, W2), first + tl.arange(0, ROWS)

    tiles, up_tiles = (), ()
    for i in tl.static_range(STAGES):
        tiles += (
            _load_weights(weight, first, rows, i * COLUMNS, K, ROWS, COLUMNS, FORMAT, PER_WORD, GROUP, BLOCK_ROWS),
        )
        if GATED:
            up_tiles += (
                _load_weights(
                    W1,
                    UP_ROW + first,
                    UP_ROW + rows,
                    i * COLUMNS,
                    K,
                    ROWS,
                    COLUMNS,
                    FORMAT,
                    PER_WORD,
                    GROUP,
                    BLOCK_ROWS,
                ),
            )
    if PER_WORD:
        table = load_table(weight, FORMAT)
        up_table = load_table(W1, FORMAT)
    row_scale = _row_values(_pick(index, S0, S1, S2), row, rows, SCALED, 1.0)
    bias = _row_values(_pick(index, B0, B1, B2), row, rows, BIAS, 0.0)
    up_scale = _row_values(S1, row, rows, GATED and SCALED, 1.0)
    up_bias = _row_values(B1, row, rows, GATED and BIAS, 0.0)
    if PDL and AHEAD > 0 and not PER_WORD:
        _fetch_rows(W0, N0, K, AHEAD * 2**20 // (1 + GATED))
        if GATED:
            _fetch_rows(W1, N0, K, AHEAD * 2**19)
    wait_for_inputs(PDL)

    residual = _row_values(Y + offset, row, rows, RESIDUAL, 0.0)
    LANES: tl.constexpr = COLUMNS // (4 * PER_WORD if PER_WORD else 8)
    total = tl.zeros((ROWS, LANES), tl.float32)
    up_total = tl.zeros((ROWS, LANES), tl.float32)
    squares = tl.zeros((1, LANES), tl.float32)
    input_sums = tl.zeros((1, LANES), tl.float32)
    for i in tl.static_range((K + COLUMNS - 1) // COLUMNS):
        if (i + STAGES) * COLUMNS < K:
            tiles += (
                _load_weights(
                    weight, first, rows, (i + STAGES) * COLUMNS, K, ROWS, COLUMNS, FORMAT, PER_WORD, GROUP, BLOCK_ROWS
                ),
            )
            if GATED:
                up_tiles += (
                    _load_weights(
                        W1, UP_ROW + first, UP_ROW + rows, (i + STAGES) * COLUMNS,
                        K, ROWS, COLUMNS, FORMAT, PER_WORD, GROUP, BLOCK_ROWS,
                    ),
                )  # fmt: skip
        if PER_WORD:
            inputs, lane_squares = load_lane_inputs(X, GAIN, OFFSET, i * COLUMNS, K, COLUMNS, PER_WORD)
            squares += lane_squares
            total += lane_sums(weight, tiles[i], inputs, table, FORMAT, PER_WORD)
            if GATED:
                up_total += lane_sums(W1, up_tiles[i], inputs, up_table, FORMAT, PER_WORD)
        else:
            k = i * COLUMNS + _columns(COLUMNS)
            x = tl.load(X + k, k < K, 0.0).to(tl.float32)
            if GAIN is not None:
                squares += _sum_eights(x * x)
                x *= load_gain(GAIN, k, k < K, OFFSET)
            if SUBNORMAL:
                input_sums += _sum_eights(x)
                x *= 2.0**90
            total += _sum_eights(dequantize(tiles[i], FORMAT, SUBNORMAL) * x)
            if GATED:
                up_total += _sum_eights(dequantize(up_tiles[i], FORMAT, SUBNORMAL) * x)
    if SUBNORMAL:
        total = total * 2.0**59 - 128 * input_sums
        up_total = up_total * 2.0**59 - 128 * input_sums

    # The norm's scale is the same for every column, so it can wait until the sums are done.
    scale = 1.0
    if GAIN is not None:
        scale = tl.rsqrt(tl.sum(squares, 1) / K + eps)
    y = tl.sum(total, 1) * scale * row_scale + bias
    if EXTRA is not None:
        y += tl.load(EXTRA + offset + row, row < rows)
    up = y
    if GATED:
        up = tl.sum(up_total, 1) * scale * up_scale + up_bias
        if EXTRA is not None:
            up += tl.load(EXTRA + N0 + row, row < rows)
    y = _finish(y, up, SCALE, GATED, ACTIVATION, LIMIT, SLOPE)
    if RESIDUAL:
        y += residual
        tl.debug_barrier()  # Several threads hold each residual; all have read it before one overwrites it.
    tl.store(Y + offset + row, y, row < rows)


@triton.jit
def _load_operand(pointers, inside, like, FORMAT: tl.constexpr):
    tile = tl.load(pointers, inside, 0, eviction_policy="evict_first")
    if FORMAT != "":
        tile = dequantize(tile, FORMAT)
    return tile.to(like.dtype)


@triton.jit
def _product(
    W, UP, row, rows, inputs, is_input, part,
    K: tl.constexpr, N: tl.constexpr, COLUMNS: tl.constexpr, SPLIT_K: tl.constexpr,
    GATED: tl.constexpr, FORMAT: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """As `packed_product`, for weights that are not packed."""
    SHARE: tl.constexpr = (K + SPLIT_K * COLUMNS - 1) // (SPLIT_K * COLUMNS) * COLUMNS
    column = part * SHARE + tl.arange(0, COLUMNS)
    STRIDE: tl.constexpr = N if TRANSPOSED else 1
    if TRANSPOSED:
        at = row[:, None] + column.to(tl.int64)[None, :] * N
    else:
        at = tl.minimum(row, rows - 1).to(tl.int64)[:, None] * K + column[None, :]
    inputs = inputs[None, :] + column[:, None]
    y = tl.zeros((row.shape[0], is_input.shape[0]), tl.float32)
    up = tl.zeros_like(y)
    for start in range(0, SHARE, COLUMNS):
        inside = (start + column < K) | (SHARE * SPLIT_K == K)
        x = tl.load(inputs + start, inside[:, None] & is_input[None, :], 0.0)
        held = inside[None, :]
        if TRANSPOSED:
            held = held & (row < N)[:, None]
        y = tl.dot(_load_operand(W + at + start * STRIDE, held, x, FORMAT), x, y, input_precision="ieee")
        if GATED:
            up = tl.dot(_load_operand(UP + at + start, held, x, FORMAT), x, up, input_precision="ieee")
    return y, up


@triton.jit(do_not_specialize=["batch"])
def _gemm(
    X, W0, W1, W2, B0, B1, B2, S0, S1, S2, EXTRA, Y, batch,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr,
    BIAS: tl.constexpr, SCALED: tl.constexpr, FORMAT: tl.constexpr, TRANSPOSED: tl.constexpr, SPLIT_K: tl.constexpr,
    SCALE: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
    PER_WORD: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, UP_ROW: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, BATCH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    index, first, rows, offset = _locate(N0, N1, N2, ROWS)
    weight, row = _pick(index, W0, W1, W2), first + tl.arange(0, ROWS)
    sample = tl.program_id(1) * BATCH + tl.arange(0, BATCH)
    part = tl.program_id(2)
    wait_for_inputs(PDL)

    if PER_WORD:
        held = tl.minimum(row, rows - 1)
        y, up = packed_product(
            weight, held, W1, UP_ROW + held, X, sample, sample < batch, part,
            K, COLUMNS, SPLIT_K, STAGES, GATED, FORMAT, PER_WORD, GROUP, BLOCK_ROWS,
        )  # fmt: skip
    else:
        inputs = X + sample * K
        y, up = _product(
            weight, W1, row, rows, inputs, sample < batch, part, K, N0, COLUMNS, SPLIT_K, GATED, FORMAT, TRANSPOSED
        )

    line, place = sample[None, :].to(tl.int64) * (N0 + N1 + N2), offset + row[:, None]
    wanted = (row < rows)[:, None] & (sample < batch)[None, :]
    added = _row_values(_pick(index, B0, B1, B2), row, rows, BIAS, 0.0)[:, None]
    if EXTRA is not None:
        added = added + tl.load(EXTRA + line * (1 + GATED) + place, wanted)
    y *= _row_values(_pick(index, S0, S1, S2), row, rows, SCALED, 1.0)[:, None]
    y += tl.where(part == 0, added, 0.0)
    if GATED:
        up *= _row_values(S1, row, rows, SCALED, 1.0)[:, None]
        up += _row_values(B1, row, rows, BIAS, 0.0)[:, None]
        if EXTRA is not None:
            up += tl.load(EXTRA + line * 2 + N0 + place, wanted)
    y = _finish(y, up, SCALE, GATED, ACTIVATION, LIMIT, SLOPE)
    tl.store(Y + line * SPLIT_K + part * (N0 + N1 + N2) + place, y, wanted)


def batch_block(batch: int) -> int:
    """How many rows of the batch one program of the matrix kernel takes."""
    return min(max(16, triton.next_power_of_2(batch)), 64)


def is_transposed(weight: Weight) -> bool:
    return isinstance(weight, torch.Tensor) and not weight.is_contiguous()


def takes_gemv(batch: int, projections: Sequence[Projection]) -> bool:
    return batch == 1 and not is_transposed(projections[0].weight)


def fused_linear(
    x: torch.Tensor,
    projections: Sequence[Projection],
    out: torch.Tensor,
    tile: Tile,
    epilogue: Epilogue,
    *,
    pdl: bool,
    norm: Norm | None = None,
    residual: bool = False,
    extra: torch.Tensor | None = None,
) -> None:
    """Write the projections of `x` [batch, inputs], side by side, to `out`. A gate's halves are two of them or one.

    `extra` is added to the projections, in place of what their own adapters give.
    Only the vector kernel can apply an RMS `norm` to `x` first, or add to a `residual` that `out` holds.
    The matrix kernel can write parts of a sum to an `out` of [batch, parts, outputs], so that more programs share
    the work. The next norm adds them, so no kernel is needed to join them.
    """
    batch, inputs = x.shape
    extra = _adapted(x, projections, norm, pdl) if extra is None else extra
    halves = 2 if epilogue.gated and len(projections) == 1 else 1
    leader = projections[0].weight
    weights = [part for one in projections for part in _as_arguments(one.weight, halves)]
    biases = [part for one in projections if one.bias is not None for part in one.bias.chunk(halves)]
    scales = [part for one in projections if one.scale is not None for part in one.scale.chunk(halves)]
    kind = "" if isinstance(leader, Packed) else FORMATS.get(leader.dtype, "")
    sizes = [len(leader) // halves] if epilogue.gated else [len(one.weight) for one in projections]
    split_k = out.shape[1] if out.dim() == 3 else 1
    assert len(weights) == 2 if epilogue.gated else len(weights) <= 3
    assert len(scales) in (len(weights), len(weights) * bool(kind)) and len(biases) in (0, len(weights))
    assert (len(out), out.shape[-1]) == (batch, sum(sizes))
    assert epilogue.is_linear or (split_k == 1 and not residual)
    assert all(tensor.is_contiguous() for tensor in (x, out, *biases, *scales))
    assert len(weights) == 1 or not any(is_transposed(one.weight) for one in projections)
    assert not is_transposed(leader) or weights[0].stride() == (1, sizes[0])
    assert all(one.weight.shape[1] == inputs and one.weight.dtype == leader.dtype for one in projections)

    pointers = (*(weights * 3)[:3], *((biases or [x]) * 3)[:3], *((scales or [x]) * 3)[:3], extra)
    blocks = sum(triton.cdiv(size, tile.rows) for size in sizes)
    columns = min(tile.columns, max(16, triton.next_power_of_2(inputs)))
    settings = {
        **dict(zip(("N0", "N1", "N2"), [*sizes, 0, 0], strict=False)),
        "K": inputs, "BIAS": bool(biases), "SCALED": bool(scales), "FORMAT": kind, **unpack.constants(leader),
        "UP_ROW": sizes[0] if halves == 2 and isinstance(leader, Packed) else 0,
        "SCALE": epilogue.scale, "GATED": epilogue.gated, **epilogue.activation.constants,
        "ROWS": tile.rows, "COLUMNS": columns, "num_warps": tile.num_warps, "PDL": pdl, "launch_pdl": pdl,
    }  # fmt: skip
    if takes_gemv(batch, projections):
        assert split_k == 1 and (norm is None or norm.is_rms)
        gain, eps, offset = norm[:3] if norm else (None, 0.0, 0.0)
        stages = min(tile.num_stages, triton.cdiv(inputs, columns))
        settings |= {"AHEAD": tile.ahead, "SUBNORMAL": kind == "int8" and tile.subnormal}
        _gemv[(blocks,)](x, gain, *pointers, out, eps, OFFSET=offset, STAGES=stages, RESIDUAL=residual, **settings)
    else:
        assert norm is None and not residual
        block = batch_block(batch)
        settings |= {"TRANSPOSED": is_transposed(leader), "BATCH": block, "SPLIT_K": split_k}
        settings |= {"STAGES": tile.num_stages, "num_stages": tile.num_stages}
        if isinstance(leader, Packed):
            x = dealt(x, leader, columns, pdl)
            settings["launch_pdl"] = pdl and split_k == 1  # Many programs that start early are spread unevenly.
        _gemm[blocks, triton.cdiv(batch, block), split_k](x, *pointers, out, batch, **settings)


def _as_arguments(weight: Weight, halves: int) -> list[Any]:
    """A packed weight's scales may not split with its rows, so the kernels find its second half by UP_ROW."""
    if isinstance(weight, Packed):
        return [unpack.pointers(weight)] * halves
    return list((weight.view(torch.int8) if weight.dtype in FORMATS else weight).chunk(halves))


def _adapted(x: torch.Tensor, projections: Sequence[Projection], norm: Norm | None, pdl: bool) -> torch.Tensor | None:
    """What the adapters add to the projections' outputs."""
    *firsts, width = itertools.accumulate((len(one.weight) for one in projections), initial=0)
    adapters = [(first, one.adapter) for first, one in zip(firsts, projections, strict=True) if one.adapter]
    if not adapters:
        return None
    tile = Tile(1, 1024, num_warps=4, num_stages=4)
    if len(x) > 1:  # The few rows of `down` would leave all the columns to one program.
        tile = Tile(16, 64, num_warps=4, num_stages=4, split_k=min(16, triton.cdiv(x.shape[1], 256)))
    low = x.new_empty(len(x), tile.split_k, sum(len(adapter.down) for _, adapter in adapters), dtype=torch.float32)
    fused_linear(x, [Projection(adapter.down) for _, adapter in adapters], low, tile, Epilogue(), pdl=pdl, norm=norm)
    return expand(low, adapters, width, pdl=pdl)

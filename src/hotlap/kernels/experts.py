"""The routed experts of a mixture, as two grouped products. Only experts that have a token are read."""

from typing import NamedTuple, TypeGuard

import torch
import triton
import triton.language as tl

from hotlap.kernels import unpack
from hotlap.kernels.activation import IDENTITY, Activation, gate
from hotlap.kernels.dequantize import FORMATS, dequantize
from hotlap.kernels.expert_gemv import expert_gemv
from hotlap.kernels.linear import Tile
from hotlap.kernels.packed import Packed, Weight
from hotlap.kernels.packed_product import dealt, packed_product
from hotlap.kernels.pdl import wait_for_inputs
from hotlap.kernels.routing import (
    LARGEST_GROUP,
    Chosen,
    Routing,
    SortedPairs,
    group_of_few,
    group_of_sorted,
    route_one,
    sort_pairs,
)

FEW_TOKENS = 16  # So many fit in one group. From two on, each program routes them itself, which saves two launches.
MOST_PARTS = 16


class Stack(NamedTuple):
    """One projection of all experts."""

    weight: Weight  # [experts, outputs, inputs]; packed, or a view in which either of the last two axes is contiguous
    bias: torch.Tensor | None = None  # [experts, outputs]
    scale: torch.Tensor | None = None  # [experts, outputs], for a weight in int8 or float8_e4m3fn


class Experts(NamedTuple):
    gate_up: Stack
    down: Stack
    activation: Activation
    interleaved: bool = False  # whether gate and up alternate in the outputs of `gate_up`, or are its halves


@triton.jit
def _product(
    W, inputs, row, is_pair, part,
    N: tl.constexpr, K: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, SPLIT_K: tl.constexpr,
):  # fmt: skip
    """[row, pair]. The weights are the left operand, since a tensor core's right one may be narrow."""
    SHARE: tl.constexpr = (K + SPLIT_K * COLUMNS - 1) // (SPLIT_K * COLUMNS) * COLUMNS
    column = part * SHARE + tl.arange(0, COLUMNS)
    weights = W + row[:, None] * ROW_STRIDE + column[None, :] * COLUMN_STRIDE
    inputs = inputs[None, :] + column[:, None]
    is_row = (row < N) | (N % ROWS == 0)
    acc = tl.zeros((ROWS, is_pair.shape[0]), tl.float32)
    for start in range(0, SHARE, COLUMNS):
        inside = (start + column < K) | (SHARE * SPLIT_K == K)
        x = tl.load(inputs + start, inside[:, None] & is_pair[None, :], 0.0)
        tile = tl.load(weights + start * COLUMN_STRIDE, is_row[:, None] & inside[None, :], 0)
        if FORMAT != "":
            tile = dequantize(tile, FORMAT).to(x.dtype)
        acc = tl.dot(tile, x, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["tokens"])
def _expert_gemm(
    X, W, BIAS, SCALE, Y, LOGITS, ROUTER_SCALE, CHOSEN, PAIRS, PAIR_WEIGHTS, COUNTS, tokens,
    E: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr,
    PER_WORD: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    GATED: tl.constexpr, INTERLEAVED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SLOPE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, SPLIT_K: tl.constexpr,
    STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """GATED takes a row of X for each token. Otherwise X has one for each pair, and the results are weighted."""
    ROW_BLOCKS: tl.constexpr = (N + ROWS - 1) // ROWS
    program = tl.program_id(0)
    part = tl.program_id(1)
    wait_for_inputs(PDL)

    if PAIRS is None:
        group = program // ROW_BLOCKS
        block = program % ROW_BLOCKS
        if CHOSEN is not None:
            expert = tl.load(CHOSEN + group)
            pair = tl.where(tl.arange(0, BLOCK) == 0, group, -1)
            weight = tl.load(PAIR_WEIGHTS + group) + tl.zeros((BLOCK,), tl.float32)
        else:
            expert, pair, weight = group_of_few(LOGITS, ROUTER_SCALE, group, tokens, E, TOP_K, RENORMALIZE, BLOCK)
        is_pair = pair >= 0
    else:
        expert, block, entry, is_pair = group_of_sorted(COUNTS, program, tokens, E, BLOCK, ROW_BLOCKS)
        pair = tl.load(PAIRS + entry, is_pair, 0)
    if expert >= E:
        return

    row = block * ROWS + tl.arange(0, ROWS)
    if GATED and not INTERLEAVED:  # Gate and up alternate in the tile, however they are stored.
        row = tl.where(row < N, row // 2 + row % 2 * (N // 2), N)
    if SCALE is not None:
        scale = tl.load(SCALE + expert * N + row, row < N, 0.0)
    if BIAS is not None:
        bias = tl.load(BIAS + expert * N + row, (row < N) & (part == 0), 0.0)

    sample = pair // TOP_K if GATED else pair
    if PER_WORD:
        held = expert * N + tl.minimum(row, N - 1)  # All experts are one tall matrix.
        y, _ = packed_product(
            W, held, W, held, X, sample, is_pair, part,
            K, COLUMNS, SPLIT_K, STAGES, False, FORMAT, PER_WORD, GROUP, BLOCK_ROWS,
        )  # fmt: skip
    else:
        inputs = X + sample.to(tl.int64) * K
        own = W + expert.to(tl.int64) * EXPERT_STRIDE
        y = _product(own, inputs, row, is_pair, part, N, K, ROW_STRIDE, COLUMN_STRIDE, FORMAT, ROWS, COLUMNS, SPLIT_K)
    if SCALE is not None:
        y *= scale[:, None]
    if BIAS is not None:
        y += bias[:, None].to(tl.float32)

    y = tl.trans(y)
    if GATED:
        y, up = tl.split(tl.reshape(y, (BLOCK, ROWS // 2, 2)))
        y = gate(y, up, ACTIVATION, LIMIT, SLOPE)
    else:
        if PAIRS is not None:  # An earlier load, or one with a mask, would spill registers.
            weight = tl.load(PAIR_WEIGHTS + entry)
        y *= weight[:, None]
    OUTPUTS: tl.constexpr = N // 2 if GATED else N
    output = block * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    line = pair.to(tl.int64)[:, None] * SPLIT_K + part
    tl.store(Y + line * OUTPUTS + output, y, is_pair[:, None] & (output < OUTPUTS))


def token_block(tokens: int, top_k: int, num_experts: int, dtype: torch.dtype) -> int:
    """How many tokens one program takes. With twice the mean load, most experts' weights are read only once."""
    if tokens <= FEW_TOKENS:
        return FEW_TOKENS
    load = triton.cdiv(triton.next_power_of_2(tokens) * top_k, num_experts)
    largest = 32 if dtype == torch.float32 else LARGEST_GROUP  # Without tensor cores, the registers hold no more.
    return min(max(FEW_TOKENS, triton.next_power_of_2(2 * load)), largest)


def takes_expert_gemv(weight: Weight, tokens: int) -> TypeGuard[Packed]:
    return tokens == 1 and isinstance(weight, Packed)


def routed_experts(
    x: torch.Tensor,
    logits: torch.Tensor,
    routing: Routing,
    experts: Experts,
    up_tile: Tile,
    down_tile: Tile,
    *,
    pdl: bool,
) -> torch.Tensor:
    """The weighted results for `x` [tokens, size] and the router's `logits`, as [tokens, parts, size] to be summed.

    For up to FEW_TOKENS tokens the parts are in float32, and `down_tile.split_k` applies.
    """
    tokens, size = x.shape
    num_experts, _, inner_size = experts.down.weight.shape
    assert experts.gate_up.weight.shape == (num_experts, 2 * inner_size, size)
    assert experts.down.weight.shape[1] == size
    assert logits.shape == (tokens, num_experts)
    assert 0 < routing.top_k <= num_experts
    assert all(tensor is None or tensor.is_contiguous() for tensor in (x, logits, routing.scale))

    is_few = tokens <= FEW_TOKENS
    may_split = is_few and not takes_expert_gemv(experts.down.weight, tokens)
    split_k = max(1, min(down_tile.split_k, MOST_PARTS // routing.top_k)) if may_split else 1
    inner = x.new_empty(tokens, routing.top_k, inner_size)
    parts = x.new_empty(tokens, routing.top_k * split_k, size, dtype=torch.float32 if is_few else x.dtype)
    routes: torch.Tensor | Chosen | SortedPairs = logits
    if tokens == 1:
        routes = route_one(logits, routing, pdl=pdl)
    elif not is_few:
        routes = sort_pairs(logits, routing, pdl=pdl)
    _project(x, experts.gate_up, inner, routes, routing, up_tile, pdl, experts.activation, experts.interleaved)
    _project(inner, experts.down, parts, routes, routing, down_tile, pdl)
    return parts


def _project(
    x: torch.Tensor,
    stack: Stack,
    out: torch.Tensor,
    routes: torch.Tensor | Chosen | SortedPairs,
    routing: Routing,
    tile: Tile,
    pdl: bool,
    activation: Activation | None = None,
    interleaved: bool = False,
) -> None:
    """With an activation, the projection is gated."""
    weight, bias, scale = stack
    num_experts, outputs, inputs = weight.shape
    assert all(one is None or (one.is_contiguous() and one.shape == weight.shape[:2]) for one in (bias, scale))
    tokens = len(x)
    stored: torch.Tensor | tuple[torch.Tensor, ...]
    if isinstance(weight, Packed):
        assert outputs % weight.block_rows == 0 and weight.scales.numel() < 2**31
        if isinstance(routes, Chosen):
            expert_gemv(x, weight, bias, out, routes, tile, pdl, activation, interleaved)
            return
        x = dealt(x, weight, tile.columns, pdl)
        stored = unpack.pointers(weight)
        strides = weight.words.stride()
        layout = unpack.constants(weight)
    else:
        kind = FORMATS.get(weight.dtype, "")
        assert scale is not None if kind else weight.dtype == x.dtype
        stored = weight.view(torch.int8) if kind else weight
        strides = weight.stride()
        layout = {"FORMAT": kind, **unpack.constants(weight)}
    assert outputs * strides[1] + inputs * strides[2] < 2**31

    pairs = tokens * routing.top_k
    block = token_block(tokens, routing.top_k, num_experts, x.dtype)
    groups = min(num_experts, pairs)
    if isinstance(routes, SortedPairs):
        groups += (pairs - groups) // block  # An expert's first pair opens a group, and so does each `block` more.
        tables = (None, None, None, *routes)
    elif isinstance(routes, Chosen):
        tables = (None, None, routes.experts, None, routes.weights, None)
    else:
        tables = (routes, routing.scale, None, None, None, None)
    split_k = out.shape[1] // routing.top_k
    _expert_gemm[groups * triton.cdiv(outputs, tile.rows), split_k](
        x, stored, bias, scale, out, *tables, tokens,
        E=num_experts, TOP_K=routing.top_k, RENORMALIZE=routing.renormalize,
        N=outputs, K=inputs, **layout,
        EXPERT_STRIDE=strides[0], ROW_STRIDE=strides[1], COLUMN_STRIDE=strides[2],
        GATED=activation is not None, INTERLEAVED=interleaved, **(activation or IDENTITY).constants,
        ROWS=tile.rows, COLUMNS=tile.columns, BLOCK=block, SPLIT_K=split_k, STAGES=tile.num_stages,
        num_warps=tile.num_warps, num_stages=tile.num_stages, PDL=pdl, launch_pdl=pdl,
    )  # fmt: skip

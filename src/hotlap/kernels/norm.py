"""Norms, and the sums into the residual stream that come before them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.pdl import wait_for_inputs


class Norm(NamedTuple):
    """By the root mean square or, if `centered`, a LayerNorm."""

    gain: torch.Tensor
    eps: float
    offset: float = 0.0  # added to the gain
    centered: bool = False
    bias: torch.Tensor | None = None

    @property
    def is_rms(self) -> bool:
        return not self.centered and self.bias is None


class Update(NamedTuple):
    """What a layer has left to do to the residual stream: x = (x + sigmoid(gate) * norm(sum of parts)) * times."""

    parts: torch.Tensor  # [tokens, parts, size]
    norm: Norm | None = None
    times: torch.Tensor | None = None  # one element
    gate: torch.Tensor | None = None  # [tokens, 1]


@triton.jit
def load_gain(GAIN, column, inside, OFFSET: tl.constexpr):
    gain = tl.load(GAIN + column, inside, 0.0).to(tl.float32)
    if OFFSET != 0.0:
        gain += OFFSET
    return gain


@triton.jit
def _norm(
    X, PARTS, POST_GAIN, TIMES, GATE, ROWS, GAIN, BIAS, Y, post_eps, eps,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, NUM_PARTS: tl.constexpr, POST_OFFSET: tl.constexpr,
    OFFSET: tl.constexpr, CENTERED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < SIZE
    if GAIN is not None:
        gain = load_gain(GAIN, column, inside, OFFSET)
    if BIAS is not None:
        bias = tl.load(BIAS + column, inside, 0.0).to(tl.float32)
    if POST_GAIN is not None:
        post_gain = load_gain(POST_GAIN, column, inside, POST_OFFSET)
    row = tl.program_id(0)
    if ROWS is not None:
        row = tl.load(ROWS + row)
    wait_for_inputs(PDL)

    x = tl.zeros((BLOCK,), tl.float32)
    if X is not None:
        x = tl.load(X + row * SIZE + column, inside, 0.0).to(tl.float32)
    if PARTS is not None:
        parts = PARTS + row * NUM_PARTS * SIZE + column
        total = tl.load(parts, inside, 0.0).to(tl.float32)
        for part in tl.static_range(1, NUM_PARTS):
            total += tl.load(parts + part * SIZE, inside, 0.0).to(tl.float32)
        if POST_GAIN is not None:
            total *= tl.rsqrt(tl.sum(total * total) / SIZE + post_eps) * post_gain
        if GATE is not None:
            total *= tl.sigmoid(tl.load(GATE + row).to(tl.float32))
        x += total
        if TIMES is not None:
            x *= tl.load(TIMES).to(tl.float32)

    if GAIN is not None:
        y = x
        if CENTERED:
            y = tl.where(inside, x - tl.sum(x) / SIZE, 0.0)
        y = y * tl.rsqrt(tl.sum(y * y) / SIZE + eps) * gain
        if BIAS is not None:
            y += bias
        tl.store(Y + tl.program_id(0) * SIZE + column, y, inside)
    if X is not None and (PARTS is not None and ROWS is None):
        tl.debug_barrier()  # In a short row several threads hold each value; all have read it before one writes.
        tl.store(X + row * SIZE + column, x, inside)


def normalize(
    x: torch.Tensor | None,
    update: Update | None,
    norm: Norm,
    out: torch.Tensor,
    *,
    pdl: bool,
    rows: torch.Tensor | None = None,
) -> torch.Tensor:
    """Apply `update` to `x` in place, and write its norm to `out`. Without `x`, the update starts from zero.

    With `rows`, only those rows are normalised, and `x` is left as it is.
    """
    assert out.is_contiguous() and norm.gain.shape == out.shape[1:]
    assert x is None or len(out) == len(x if rows is None else rows)
    _launch(x, update, norm, out, rows, pdl)
    return out


def settle(x: torch.Tensor, update: Update | None, *, pdl: bool) -> torch.Tensor:
    """Apply `update` to `x` in place."""
    if update is not None:
        _launch(x, update, None, x, None, pdl)
    return x


def _launch(
    x: torch.Tensor | None,
    update: Update | None,
    norm: Norm | None,
    out: torch.Tensor,
    rows: torch.Tensor | None,
    pdl: bool,
) -> None:
    count, size = out.shape
    parts, post, times, gate = update or (None, None, None, None)
    assert x is None or (x.is_contiguous() and x.shape[1] == size)
    assert parts is None or (parts.is_contiguous() and parts.shape[::2] == (out if x is None else x).shape)
    assert post is None or (post.is_rms and post.gain.shape == (size,))
    gain, eps, offset, centered, bias = norm or (None, 0.0, 0.0, False, None)
    post_gain, post_eps, post_offset = post[:3] if post else (None, 0.0, 0.0)
    block = triton.next_power_of_2(size)
    _norm[(count,)](
        x, parts, post_gain, times, gate, rows, gain, bias, out, post_eps, eps,
        size, block, 0 if parts is None else parts.shape[1], post_offset, offset, centered, pdl,
        num_warps=16 if count <= 64 else min(16, max(4, block // 512)), launch_pdl=pdl,
    )  # fmt: skip


@triton.jit
def _norm_qk(
    QKV, Q_GAIN, K_GAIN, eps, WIDTH: tl.constexpr, Q_SIZE: tl.constexpr, K_SIZE: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    is_key = tl.program_id(1) == 1
    size = tl.where(is_key, K_SIZE, Q_SIZE)
    gain = load_gain(tl.where(is_key, K_GAIN, Q_GAIN), column, column < size, 0.0)
    at = QKV + tl.program_id(0) * WIDTH + tl.program_id(1) * Q_SIZE + column
    wait_for_inputs(PDL)
    x = tl.load(at, column < size, 0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x) / size + eps) * gain
    tl.debug_barrier()  # In a short row several threads hold each value; all have read it before one writes.
    tl.store(at, y, column < size)


def normalize_qk(qkv: torch.Tensor, query: Norm, key: Norm, *, pdl: bool) -> None:
    """In place, each over all of its heads together. `qkv` [tokens, width] starts with the queries and the keys."""
    assert qkv.is_contiguous() and query[1:] == key[1:] and query.is_rms and not query.offset
    sizes = len(query.gain), len(key.gain)
    _norm_qk[len(qkv), 2](
        qkv, query.gain, key.gain, query.eps, qkv.shape[1], *sizes, triton.next_power_of_2(max(sizes)), pdl,
        num_warps=8, launch_pdl=pdl,
    )  # fmt: skip

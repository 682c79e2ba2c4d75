"""Root-mean-square norm."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.pdl import wait_for_inputs


class Norm(NamedTuple):
    gain: torch.Tensor
    eps: float


@triton.jit
def _rms_norm(
    X, PLUS, ROWS, GAIN, Y, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr, SPLIT_K: tl.constexpr, PDL: tl.constexpr
):
    column = tl.arange(0, BLOCK)
    inside = column < SIZE
    gain = tl.load(GAIN + column, inside, 0.0).to(tl.float32)
    row = tl.program_id(0)
    if ROWS is not None:
        row = tl.load(ROWS + row)
    wait_for_inputs(PDL)
    x = tl.load(X + row * SIZE + column, inside, 0.0).to(tl.float32)
    for part in tl.static_range(SPLIT_K):
        x += tl.load(PLUS + (row * SPLIT_K + part) * SIZE + column, inside, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain
    if SPLIT_K > 0 and ROWS is None:
        tl.debug_barrier()  # In a short row several threads hold each value; all have read it before one writes.
        tl.store(X + row * SIZE + column, x, inside)
    tl.store(Y + tl.program_id(0) * SIZE + column, y, inside)


def rms_norm(
    x: torch.Tensor,
    norm: Norm,
    *,
    pdl: bool,
    plus: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The split-K parts in `plus` [tokens, parts, size] are first added to `x`, in place.

    With `rows`, only those rows are normalised, into `out`, and `x` is left as it is.
    """
    size = x.shape[1]
    assert x.is_contiguous() and norm.gain.shape == (size,)
    assert plus is None or (plus.is_contiguous() and plus.shape[::2] == x.shape)
    out = torch.empty_like(x) if out is None else out
    assert len(out) == len(x if rows is None else rows)
    block = triton.next_power_of_2(size)
    split_k = 0 if plus is None else plus.shape[1]
    num_warps = 16 if len(out) <= 64 else min(16, max(4, block // 512))
    _rms_norm[(len(out),)](
        x, plus, rows, norm.gain, out, norm.eps, size, block, split_k, pdl, num_warps=num_warps, launch_pdl=pdl
    )
    return out

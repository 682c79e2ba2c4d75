"""Root-mean-square norm."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.overlap import wait_for_inputs


class Norm(NamedTuple):
    gain: torch.Tensor
    eps: float


@triton.jit
def _rms_norm(
    X, PLUS, GAIN, Y, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, OVERLAP: tl.constexpr
):
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * SIZE + column, column < SIZE
    gain = tl.load(GAIN + column, inside, 0.0).to(tl.float32)
    wait_for_inputs(OVERLAP)
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    for part in tl.static_range(PARTS):
        x += tl.load(PLUS + (tl.program_id(0) * PARTS + part) * SIZE + column, inside, 0.0)
    y = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain
    if PARTS > 0:
        tl.debug_barrier()  # In a short row several threads hold each value; all have read it before one writes.
        tl.store(X + at, x, inside)
    tl.store(Y + at, y, inside)


def rms_norm(x: torch.Tensor, norm: Norm, *, overlap: bool, plus: torch.Tensor | None = None) -> torch.Tensor:
    """The parts in `plus` [batch, parts, size] are first added to `x`, in place."""
    batch, size = x.shape
    assert x.is_contiguous() and norm.gain.shape == (size,)
    assert plus is None or (plus.is_contiguous() and plus.shape[::2] == x.shape)
    out, parts = torch.empty_like(x), 0 if plus is None else plus.shape[1]
    block = triton.next_power_of_2(size)
    _rms_norm[(batch,)](
        x, plus, norm.gain, out, norm.eps, size, block, parts, overlap, num_warps=16, launch_pdl=overlap
    )
    return out

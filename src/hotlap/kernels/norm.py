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
def _rms_norm(X, GAIN, Y, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * SIZE + column
    gain = tl.load(GAIN + column, column < SIZE, 0.0).to(tl.float32)
    wait_for_inputs(OVERLAP)
    x = tl.load(X + at, column < SIZE, 0.0).to(tl.float32)
    tl.store(Y + at, x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain, column < SIZE)


def rms_norm(x: torch.Tensor, norm: Norm, *, overlap: bool) -> torch.Tensor:
    batch, size = x.shape
    assert x.is_contiguous() and norm.gain.shape == (size,)
    out = torch.empty_like(x)
    block = triton.next_power_of_2(size)
    _rms_norm[(batch,)](x, norm.gain, out, norm.eps, size, block, overlap, num_warps=8, launch_pdl=overlap)
    return out

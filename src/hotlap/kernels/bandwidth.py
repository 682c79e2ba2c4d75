"""A kernel that does nothing but read, to measure a card's memory bandwidth."""

import torch
import triton
import triton.language as tl

BLOCK = 8192


@triton.jit
def _sum_blocks(X, SUMS, BLOCK: tl.constexpr):
    block = tl.program_id(0).to(tl.int64)
    tl.store(SUMS + block, tl.sum(tl.load(X + block * BLOCK + tl.arange(0, BLOCK))))


def sum_blocks(x: torch.Tensor) -> torch.Tensor:
    assert x.is_contiguous() and x.numel() % BLOCK == 0
    sums = x.new_empty(x.numel() // BLOCK)
    _sum_blocks[(len(sums),)](x, sums, BLOCK, num_warps=8)
    return sums

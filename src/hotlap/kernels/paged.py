"""What the attention kernels share: how they find a token in the paged cache, rotate a head, and merge splits.

A layer's keys, and its values, are [pages, kv_heads, page_size, head_dim]. Kernels read where these two tensors lie
from device memory, so a CUDA graph stays valid when the cache grows or is freed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.norm import Norm


class Pages(NamedTuple):
    """One layer's cache, and the pages of each sequence in it."""

    addresses: torch.Tensor  # [2], of the keys and of the values
    block_tables: torch.Tensor  # all sequences' page numbers, end to end
    table_start: torch.Tensor  # [sequences], where each one's numbers start
    seq_lens: torch.Tensor  # [sequences], new tokens included; 0 for a row that only pads the batch
    page_size: int


@dataclass(frozen=True)
class Heads:
    """What one layer's attention computes."""

    num_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # the keys that a query sees, its own included
    norms: tuple[Norm, Norm] | None = None  # for each query head and each key head

    def __post_init__(self) -> None:
        assert self.norms is None or self.norms[0].eps == self.norms[1].eps

    @property
    def group(self) -> int:
        return self.num_heads // self.kv_heads

    @property
    def gains(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return (self.norms[0].gain, self.norms[1].gain) if self.norms else (None, None)

    @property
    def scalars(self) -> tuple[int, float, float]:
        """The kernels' `window`, `scale` and `eps`."""
        return self.window or 2**30, self.scale, self.norms[0].eps if self.norms else 0.0

    def constants(self, pages: Pages, rotation: torch.Tensor) -> dict[str, int]:
        return {
            "KV_HEADS": self.kv_heads,
            "GROUP": self.group,
            "SIZE": self.head_dim,
            "BLOCK_D": max(16, triton.next_power_of_2(self.head_dim)),
            "PAIRS": rotation.shape[2],
            "PAGE": pages.page_size,
        }


@dataclass(frozen=True)
class Split:
    """How one head's cache entries are shared out."""

    num_splits: int  # a power of two
    block_n: int  # keys that a program takes at a time
    num_warps: int
    num_stages: int
    block_m: int = 16  # queries that a program of the varlen kernel takes


@triton.jit
def cache_pointers(ADDRESSES, LIKE):
    keys = tl.load(ADDRESSES).to(tl.pointer_type(LIKE.dtype.element_ty))
    values = tl.load(ADDRESSES + 1).to(tl.pointer_type(LIKE.dtype.element_ty))
    return tl.multiple_of(keys, 16), tl.multiple_of(values, 16)


@triton.jit
def entry_offsets(table, position, live, head, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr):
    """Where one head's entries for these positions start. Those that are not `live` lie in the null page."""
    position = position.to(tl.uint32)  # It makes the division a shift.
    page = tl.load(table + position // PAGE, live, 0)
    return ((page * KV_HEADS + head) * PAGE + (position % PAGE).to(tl.int32)).to(tl.int64) * SIZE


@triton.jit
def rotate(x, other, cos, sin, GAIN, eps, d, partner, SIZE: tl.constexpr, PAIRS: tl.constexpr):
    """Rotate heads `x`, whose elements are paired with those of `other`. With a gain, normalise them first."""
    wide = x.to(tl.float32)
    other = other.to(tl.float32)
    if GAIN is not None:
        scale = tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / SIZE + eps)
        wide *= scale * tl.load(GAIN + d, d < SIZE, 0.0).to(tl.float32)
        other *= scale * tl.load(GAIN + partner, d < 2 * PAIRS, 0.0).to(tl.float32)
    return (wide * cos + tl.where(d < PAIRS, -other, other) * sin).to(x.dtype)


@triton.jit
def merge_splits(
    partial, out, GROUP: tl.constexpr, BLOCK_G: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """`partial` is [GROUP, SPLITS, SIZE + 16]: each split's `acc`, then its `m` and its `l`."""
    g = tl.arange(0, BLOCK_G)[:, None, None]
    d = tl.arange(0, BLOCK_D)[None, None, :]
    rows = partial + (tl.minimum(g, GROUP - 1) * SPLITS + tl.arange(0, SPLITS)[None, :, None]) * (SIZE + 16)
    # Other processors wrote these, so they are read past this one's own cache.
    acc = tl.load(rows + d, d < SIZE, 0.0, cache_modifier=".cg")
    m = tl.load(rows + SIZE, cache_modifier=".cg")
    l = tl.load(rows + SIZE + 1, cache_modifier=".cg")
    alpha = tl.exp(m - tl.max(m, 1, keep_dims=True))
    result = tl.sum(acc * alpha, 1, keep_dims=True) / tl.maximum(tl.sum(l * alpha, 1, keep_dims=True), 1e-30)
    tl.store(out + g * SIZE + d, result, (g < GROUP) & (d < SIZE))

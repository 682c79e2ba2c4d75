"""What the attention kernels share: how they find a token in the paged cache, rotate a head, and merge splits.

A layer's keys, and its values, are [pages, kv_heads, page_size, head_dim]. Kernels read where these two tensors lie
from device memory, so a CUDA graph stays valid when the cache grows or is freed.
"""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.norm import Norm, load_gain


class Pages(NamedTuple):
    """One layer's cache, and the pages of each sequence in it."""

    addresses: torch.Tensor  # [2], of the keys and of the values
    block_tables: torch.Tensor  # all sequences' page numbers, end to end
    table_start: torch.Tensor  # [sequences], where each one's numbers start
    seq_lens: torch.Tensor  # [sequences], new tokens included; 0 for a row that only pads the batch
    page_size: int


class Layout(enum.Enum):
    """What a token's row of the attention's input holds."""

    STACKED = enum.auto()  # all queries, all keys, all values
    BY_HEAD = enum.auto()  # each head's query, key and value in turn
    KEYS_AS_VALUES = enum.auto()  # all queries, and all keys, which are the values too
    GATED = enum.auto()  # each head's query and the gate of its result in turn, all keys, all values
    QUERIES = enum.auto()  # An earlier layer has stored the keys and values.


@dataclass(frozen=True)
class Heads:
    """What one layer's attention computes."""

    num_heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None  # the keys that a query sees, its own included
    norms: tuple[Norm, Norm] | None = None  # for each query head and each key head
    norms_values: bool = False  # each value head too, with their eps and no gain
    interleaved: bool = False  # The rope pairs neighbours, and not the two halves.
    soft_cap: float | None = None  # of the scores
    sinks: torch.Tensor | None = None  # [heads], the score of one more key, which has no value
    growth: tuple[float, int] = (0.0, 1)  # (beta, length): queries times 1 + beta * log(1 + position // length)
    layout: Layout = Layout.STACKED

    def __post_init__(self) -> None:
        assert self.norms is None or (self.norms[0][1:] == self.norms[1][1:] and self.norms[0].is_rms)
        assert self.norms or not self.norms_values
        assert self.layout is not Layout.BY_HEAD or self.group == 1

    @property
    def group(self) -> int:
        return self.num_heads // self.kv_heads

    @property
    def width(self) -> int:
        """Of a row of the input."""
        others = {Layout.KEYS_AS_VALUES: 1, Layout.QUERIES: 0}.get(self.layout, 2)
        return self.query_width + others * self.kv_heads * self.head_dim

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_dim * (2 if self.layout is Layout.GATED else 1)

    def gates_in(self, qkv: torch.Tensor) -> torch.Tensor | None:
        """They lie in it as the queries do in `qkv`."""
        return qkv[:, self.head_dim :] if self.layout is Layout.GATED else None

    @property
    def gains(self) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        return (self.norms[0].gain, self.norms[1].gain) if self.norms else (None, None)

    @property
    def scalars(self) -> tuple[int, float, float]:
        """The kernels' `window`, `scale` and `eps`."""
        return self.window or 2**30, self.scale, self.norms[0].eps if self.norms else 0.0

    def constants(self, pages: Pages, rotation: torch.Tensor) -> dict[str, float]:
        """For all attention kernels."""
        return {
            "KV_HEADS": self.kv_heads,
            "SIZE": self.head_dim,
            "BLOCK_D": max(16, triton.next_power_of_2(self.head_dim)),
            "PAGE": pages.page_size,
            "WIDTH": self.width,
            "STRIDE": self.head_dim * {Layout.BY_HEAD: 3, Layout.GATED: 2}.get(self.layout, 1),
            "PAIRS": rotation.shape[2],
            "INTERLEAVED": self.interleaved,
            "OFFSET": self.norms[0].offset if self.norms else 0.0,
        }

    @property
    def store_constants(self) -> dict[str, int]:
        """For those that store new entries: where the first head's key and value start in a row."""
        if self.layout is Layout.BY_HEAD:
            key, value, stride = self.head_dim, 2 * self.head_dim, 3 * self.head_dim
        else:
            key, value, stride = self.query_width, self.width - self.kv_heads * self.head_dim, self.head_dim
        return {"KEY_AT": key, "VALUE_AT": value, "KV_STRIDE": stride, "NORMS_VALUES": self.norms_values}

    @property
    def score_constants(self) -> dict[str, float]:
        """For those that attend."""
        beta, length = self.growth
        return {"GROUP": self.group, "SOFT_CAP": self.soft_cap or 0.0, "BETA": beta, "GROWTH_LENGTH": length}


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
def pairing(d, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr):
    """For a head's elements: the one that each turns with, their pair's number, and whether it is the pair's first."""
    if INTERLEAVED:
        partner, pair, is_first = d ^ 1, d // 2, d % 2 == 0
    else:
        is_first = d < PAIRS
        partner, pair = tl.where(is_first, d + PAIRS, d - PAIRS), tl.where(is_first, d, d - PAIRS)
    return partner, pair, is_first


@triton.jit
def inverse_rms(x, eps, SIZE: tl.constexpr):
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / SIZE + eps)


@triton.jit
def query_growth(position, BETA: tl.constexpr, GROWTH_LENGTH: tl.constexpr):
    factor = 1.0
    if BETA != 0.0:
        factor = 1.0 + BETA * tl.log(1.0 + (tl.maximum(position, 0) // GROWTH_LENGTH).to(tl.float32))
    return factor


@triton.jit
def head_gains(GAIN, d, partner, SIZE: tl.constexpr, PAIRS: tl.constexpr, OFFSET: tl.constexpr):
    """Those of a head's elements and of their partners, if there are any."""
    gains = ()
    if GAIN is not None:
        gains = load_gain(GAIN, d, d < SIZE, OFFSET), load_gain(GAIN, partner, d < 2 * PAIRS, OFFSET)
    return gains


@triton.jit
def rotate(x, other, cos, sin, gains, eps, is_first, SIZE: tl.constexpr):
    """Rotate heads `x`, whose elements are paired with those of `other`. With gains, normalise them first."""
    wide = x.to(tl.float32)
    other = other.to(tl.float32)
    if len(gains) > 0:
        scale = inverse_rms(wide, eps, SIZE)
        wide *= scale * gains[0]
        other *= scale * gains[1]
    return (wide * cos + tl.where(is_first, -other, other) * sin).to(x.dtype)


@triton.jit
def gated(result, GATES, at, live):
    if GATES is not None:
        result *= tl.sigmoid(tl.load(GATES + at, live, 0.0).to(tl.float32))
    return result


@triton.jit
def merge_splits(
    partial, out, GATES, first_gate, GROUP: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr
):
    """`partial` is [GROUP, SPLITS, SIZE + 16]: each split's `acc`, then its `m` and its `l`.

    A thread merges all splits of its own values. A sum along an axis would pass through shared memory.
    """
    for first in range(0, GROUP * SIZE, BLOCK):
        place = first + tl.arange(0, BLOCK)
        live = place < GROUP * SIZE
        g, d = place // SIZE, place % SIZE
        rows = partial + g * SPLITS * (SIZE + 16)
        accs, ms, ls = (), (), ()
        top = tl.full((BLOCK,), float("-inf"), tl.float32)
        for split in tl.static_range(SPLITS):
            row = rows + split * (SIZE + 16)
            # Other processors wrote these, so they are read past this one's own cache.
            accs += (tl.load(row + d, live, 0.0, cache_modifier=".cg"),)
            ms += (tl.load(row + SIZE, live, 0.0, cache_modifier=".cg"),)
            ls += (tl.load(row + SIZE + 1, live, 0.0, cache_modifier=".cg"),)
            top = tl.maximum(top, ms[split])
        acc, l = tl.zeros_like(top), tl.zeros_like(top)
        for split in tl.static_range(SPLITS):
            alpha = tl.exp(ms[split] - top)
            acc += accs[split] * alpha
            l += ls[split] * alpha
        tl.store(out + place, gated(acc / tl.maximum(l, 1e-30), GATES, first_gate + g * 2 * SIZE + d, live), live)

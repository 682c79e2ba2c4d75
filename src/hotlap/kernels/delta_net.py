"""The gated delta net: what its kernels share, and the one that takes a single new token per sequence.

Queries, keys and values go through a short causal convolution and SiLU, and queries and keys are scaled to length 1.
Each value head has a state S [keys, values], which for each token decays, and is then corrected towards the value:

    S *= exp(g);  S += outer(k, beta * (v - k @ S));  result = rms_norm(q @ S) * silu(z)
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.norm import Norm
from hotlap.kernels.pdl import wait_for_inputs


class States(NamedTuple):
    """One layer's pools: the convolution's last inputs [pages, channels, taps], and S [pages, heads, keys, values]."""

    addresses: torch.Tensor  # [2], of those two
    block_tables: torch.Tensor
    table_start: torch.Tensor  # [sequences], where each has the page to read, and then the page to write
    seq_lens: torch.Tensor  # [sequences], new tokens included; 0 for a row that only pads the batch


@dataclass(frozen=True)
class DeltaHeads:
    """What one layer computes between its projections."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    convolution: torch.Tensor  # [channels, 1, taps], of all queries, all keys and all values
    log_rates: torch.Tensor  # [value heads]: g = -exp(log_rate) * softplus(a + rate_bias)
    rate_biases: torch.Tensor
    norm: Norm  # of each head's result
    # The projections give all queries, keys, values and z, and all b and a. Or they give them key head by key head.
    by_key_head: bool = False

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one page in each pool."""
        return (self.channels, self.convolution.shape[2]), (self.value_heads, self.key_dim, self.value_dim)

    @property
    def constants(self) -> dict[str, int]:
        """For all of its kernels."""
        return {
            "KEY_HEADS": self.key_heads,
            "GROUP": self.value_heads // self.key_heads,
            "DK": self.key_dim,
            "DV": self.value_dim,
            "BY_KEY_HEAD": self.by_key_head,
        }

    @property
    def blocks(self) -> tuple[int, int]:
        """Powers of two that hold a key and a value, and that the matrix unit takes."""
        return max(16, triton.next_power_of_2(self.key_dim)), max(16, triton.next_power_of_2(self.value_dim))

    def check(self, qkvz: torch.Tensor, ba: torch.Tensor, out: torch.Tensor) -> None:
        assert out.shape == (len(qkvz), self.value_heads * self.value_dim)
        assert qkvz.shape[1] == self.channels + out.shape[1] and ba.shape == (len(qkvz), 2 * self.value_heads)
        assert self.norm.is_rms and not self.norm.offset and len(self.convolution) == self.channels
        assert all(tensor.is_contiguous() for tensor in (qkvz, ba, out, self.convolution))


@triton.jit
def columns_of(
    head, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BY_KEY_HEAD: tl.constexpr
):
    """Where a value head's query, key, value and z start in a row. The channels' order is that without BY_KEY_HEAD."""
    if BY_KEY_HEAD:
        query = head // GROUP * 2 * (DK + GROUP * DV)
        key = query + DK
        value = key + DK + head % GROUP * DV
        z = value + GROUP * DV
    else:
        query = head // GROUP * DK
        key = query + KEY_HEADS * DK
        value = 2 * KEY_HEADS * DK + head * DV
        z = value + KEY_HEADS * GROUP * DV
    return query, key, value, z


@triton.jit
def load_gates(
    BA, row, live, head, rate, rate_bias, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, BY_KEY_HEAD: tl.constexpr
):
    """`beta` and `g`. Both are zero for a token that is not `live`, which therefore leaves the state alone."""
    at = BA + row * 2 * KEY_HEADS * GROUP + (head // GROUP * GROUP + head if BY_KEY_HEAD else head)
    b = tl.load(at, live, 0.0).to(tl.float32)
    a = tl.load(at + (GROUP if BY_KEY_HEAD else KEY_HEADS * GROUP), live, 0.0).to(tl.float32) + rate_bias
    # In 1 + small, float32 would lose the digits of `small`, by which a slow head forgets.
    small = tl.exp(-tl.abs(a))
    log1p = tl.where(small < 0.01, small * (1.0 - small * (0.5 - small / 3.0)), tl.log(1.0 + small))
    return tl.where(live, tl.sigmoid(b), 0.0), tl.where(live, -rate * (tl.maximum(a, 0.0) + log1p), 0.0)


@triton.jit
def load_rate(LOG_RATES, RATE_BIASES, head):
    return tl.exp(tl.load(LOG_RATES + head).to(tl.float32)), tl.load(RATE_BIASES + head).to(tl.float32)


@triton.jit
def pages_of(POOL, table, PAGE_SIZE: tl.constexpr):
    """The page to read and the page to write."""
    return POOL + tl.load(table).to(tl.int64) * PAGE_SIZE, POOL + tl.load(table + 1).to(tl.int64) * PAGE_SIZE


@triton.jit
def inputs_pool(ADDRESSES, LIKE):
    return tl.multiple_of(tl.load(ADDRESSES).to(tl.pointer_type(LIKE.dtype.element_ty)), 16)


@triton.jit
def state_pool(ADDRESSES):
    return tl.multiple_of(tl.load(ADDRESSES + 1).to(tl.pointer_type(tl.float32)), 16)


@triton.jit
def inverse_length(x, AXIS: tl.constexpr):
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, AXIS) + 1e-6)


@triton.jit
def gated_norm(x, z, gain, eps, AXIS: tl.constexpr, DV: tl.constexpr):
    z = z.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) / DV + eps) * gain * z * tl.sigmoid(z)


@triton.jit
def _load_window(
    WEIGHTS, old, has_past, first, SIZE: tl.constexpr, BLOCK: tl.constexpr, TAPS: tl.constexpr, BLOCK_T: tl.constexpr
):
    """For the channels from `first` on: their weights, and their inputs with the last place left for the new one."""
    d = tl.arange(0, BLOCK)[:, None]
    tap = tl.arange(0, BLOCK_T)[None, :]
    at = (first + d) * TAPS + tap
    weights = tl.load(WEIGHTS + at, (d < SIZE) & (tap < TAPS), 0.0)
    return weights, tl.load(old + at + 1, has_past & (d < SIZE) & (tap < TAPS - 1), 0.0)


@triton.jit
def _convolve_one(weights, window, x, new, stores, first, SIZE: tl.constexpr, TAPS: tl.constexpr, IS_KEY: tl.constexpr):
    d = tl.arange(0, window.shape[0])[:, None]
    tap = tl.arange(0, window.shape[1])[None, :]
    window = tl.where(tap == TAPS - 1, x[:, None], window)
    tl.store(new + (first + d) * TAPS + tap, window, stores & (d < SIZE) & (tap < TAPS))
    products = window.to(tl.float32) * weights.to(tl.float32)
    # Where the result lies along the same axis as the state, Triton would move the whole state to this tile's layout.
    y = tl.sum(tl.trans(products), 0) if IS_KEY else tl.sum(products, 1)
    return y * tl.sigmoid(y)


@triton.jit
def _delta_step(
    QKVZ, BA, WEIGHTS, LOG_RATES, RATE_BIASES, GAIN, ADDRESSES, TABLES, TABLE_START, SEQ_LENS, OUT, eps,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BY_KEY_HEAD: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, TAPS: tl.constexpr, BLOCK_T: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head = tl.program_id(0)
    sequence = tl.program_id(1)
    length = tl.load(SEQ_LENS + sequence)
    table = TABLES + tl.load(TABLE_START + sequence)
    old_inputs, new_inputs = pages_of(inputs_pool(ADDRESSES, QKVZ), table, CHANNELS * TAPS)
    old_state, new_state = pages_of(state_pool(ADDRESSES), table, HEADS * DK * DV)
    i = tl.arange(0, BLOCK_K)
    j = tl.arange(0, BLOCK_V)
    cell = (head * DK + i[:, None]) * DV + j[None, :]
    inside = (i < DK)[:, None] & (j < DV)[None, :]

    state = tl.load(old_state + cell, (length > 1) & inside, 0.0, eviction_policy="evict_first")
    q_channel, k_channel, v_channel, _ = columns_of(head, KEY_HEADS, GROUP, DK, DV, False)
    q_weights, q_window = _load_window(WEIGHTS, old_inputs, length > 1, q_channel, DK, BLOCK_K, TAPS, BLOCK_T)
    k_weights, k_window = _load_window(WEIGHTS, old_inputs, length > 1, k_channel, DK, BLOCK_K, TAPS, BLOCK_T)
    v_weights, v_window = _load_window(WEIGHTS, old_inputs, length > 1, v_channel, DV, BLOCK_V, TAPS, BLOCK_T)
    rate, rate_bias = load_rate(LOG_RATES, RATE_BIASES, head)
    gain = tl.load(GAIN + j, j < DV, 0.0).to(tl.float32)
    wait_for_inputs(PDL)

    # All loads come before their first use, so that they share one trip to memory.
    row = QKVZ + sequence * (CHANNELS + HEADS * DV)
    q_at, k_at, v_at, z_at = columns_of(head, KEY_HEADS, GROUP, DK, DV, BY_KEY_HEAD)
    q = tl.load(row + q_at + i, i < DK, 0.0)
    k = tl.load(row + k_at + i, i < DK, 0.0)
    v = tl.load(row + v_at + j, j < DV, 0.0)
    z = tl.load(row + z_at + j, j < DV, 0.0)
    beta, g = load_gates(BA, sequence, length > 0, head, rate, rate_bias, KEY_HEADS, GROUP, BY_KEY_HEAD)
    leads_group = (length > 0) & (head % GROUP == 0)
    q = _convolve_one(q_weights, q_window, q, new_inputs, leads_group, q_channel, DK, TAPS, True)
    k = _convolve_one(k_weights, k_window, k, new_inputs, leads_group, k_channel, DK, TAPS, True)
    v = _convolve_one(v_weights, v_window, v, new_inputs, length > 0, v_channel, DV, TAPS, False)
    q *= inverse_length(q, 0) * DK**-0.5
    k *= inverse_length(k, 0)

    state *= tl.exp(g)
    correction = beta * (v - tl.sum(state * k[:, None], 0))
    state += k[:, None] * correction[None, :]
    tl.store(new_state + cell, state, (length > 0) & inside)
    result = gated_norm(tl.sum(state * q[:, None], 0), z, gain, eps, 0, DV)
    tl.store(OUT + (sequence * HEADS + head) * DV + j, result, j < DV)


def delta_step(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    states: States,
    heads: DeltaHeads,
    out: torch.Tensor,
    *,
    num_seqs: int,
    pdl: bool,
) -> None:
    """For the first `num_seqs` sequences, which have one token each. A sequence's first token starts from zeros.

    qkvz [tokens, channels + heads * values]; ba [tokens, 2 * heads]; out [tokens, heads * values].
    """
    heads.check(qkvz, ba, out)
    block_k, block_v = heads.blocks
    taps = heads.convolution.shape[2]
    _delta_step[heads.value_heads, num_seqs](
        qkvz, ba, heads.convolution, heads.log_rates, heads.rate_biases, heads.norm.gain, *states, out, heads.norm.eps,
        **heads.constants, BLOCK_K=block_k, BLOCK_V=block_v, TAPS=taps, BLOCK_T=triton.next_power_of_2(taps),
        num_warps=min(16, max(4, block_k * block_v // 2048)), PDL=pdl, launch_pdl=pdl,
    )  # fmt: skip

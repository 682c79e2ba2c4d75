"""The gated delta net for any number of new tokens per sequence, in chunks, as matrix products.

Within a chunk each token's correction of the state depends on the earlier ones', through a triangular system that
does not involve the state. So all chunks' systems are inverted side by side, and only the state goes from chunk to
chunk. With G the running sum of g in the chunk, and D[i, j] = exp(G[i] - G[j]) for j <= i:

    T = inverse(1 + below_diagonal(beta[i] * D * (k @ k.T))) * beta[j]
    corrections = T @ (v - exp(G) * k @ S)
    results = exp(G) * q @ S + (D * (q @ k.T)) @ corrections
    S = exp(G[-1]) * S + (exp(G[-1] - G) * k).T @ corrections
"""

import torch
import triton
import triton.language as tl

from hotlap.kernels.delta_net import (
    DeltaHeads,
    States,
    columns_of,
    gated_norm,
    inputs_pool,
    inverse_length,
    load_gates,
    load_rate,
    pages_of,
    state_pool,
)
from hotlap.kernels.pdl import wait_for_inputs

CHUNK = 32  # tokens
SCANNED_VALUES = 32  # of a head, by one program
# A token's row of the solved system, for each head: its row of T, its row of D * (q @ k.T), and four factors.
NUM_FACTORS: tl.constexpr = tl.constexpr(4)


@triton.jit
def _tokens_of(QUERY_START, sequence):
    """The sequence's first row in the batch, and how many it has."""
    start = tl.load(QUERY_START + sequence)
    return start.to(tl.int64), tl.load(QUERY_START + sequence + 1) - start


@triton.jit
def _load_inputs(source, old, token, count, has_past, d, live, WIDTH: tl.constexpr, TAPS: tl.constexpr):
    """The convolution's inputs for these new tokens. A negative one is an earlier step's."""
    x = tl.load(source + token.to(tl.int64) * WIDTH + d, live & (token >= 0) & (token < count), 0.0)
    return x + tl.load(old + d * TAPS + TAPS + token, live & (token < 0) & has_past, 0.0)


@triton.jit
def _convolve_channels(
    source, target, WEIGHTS, old, new, first, count, has_past, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, BLOCK_T: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One head's channels, from `first` on, for this program's chunk."""
    d = tl.arange(0, BLOCK)[None, :]
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[:, None]
    old += first * TAPS
    y = tl.zeros((CHUNK, BLOCK), tl.float32)
    for tap in tl.static_range(TAPS):
        x = _load_inputs(source, old, token + (tap + 1 - TAPS), count, has_past, d, d < SIZE, WIDTH, TAPS)
        y += x.to(tl.float32) * tl.load(WEIGHTS + (first + d) * TAPS + tap, d < SIZE, 0.0).to(tl.float32)
    tl.store(target + token * CHANNELS + first + d, y * tl.sigmoid(y), (token < count) & (d < SIZE))
    if tl.program_id(1) == 0:
        taps = tl.arange(0, BLOCK_T)[:, None]
        kept = (taps < TAPS) & (d < SIZE)
        last = _load_inputs(source, old, count - TAPS + taps, count, has_past, d, kept, WIDTH, TAPS)
        tl.store(new + (first + d) * TAPS + taps, last, kept)


@triton.jit(do_not_specialize=["first_seq"])
def _delta_convolve(
    QKVZ, WEIGHTS, ADDRESSES, TABLES, TABLE_START, SEQ_LENS, QUERY_START, QKV, first_seq,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BY_KEY_HEAD: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, TAPS: tl.constexpr, BLOCK_T: tl.constexpr, CHUNK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    WIDTH: tl.constexpr = CHANNELS + HEADS * DV
    sequence = first_seq + tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    start, count = _tokens_of(QUERY_START, sequence)
    has_past = tl.load(SEQ_LENS + sequence) > count
    old, new = pages_of(inputs_pool(ADDRESSES, QKVZ), TABLES + tl.load(TABLE_START + sequence), CHANNELS * TAPS)
    wait_for_inputs(PDL)
    if tl.program_id(1) * CHUNK < count:
        source = QKVZ + start * WIDTH
        target = QKV + start * CHANNELS
        q_at, k_at, v_at, _ = columns_of(head, KEY_HEADS, GROUP, DK, DV, BY_KEY_HEAD)
        q_channel, k_channel, v_channel, _ = columns_of(head, KEY_HEADS, GROUP, DK, DV, False)
        _convolve_channels(
            source + v_at, target, WEIGHTS, old, new, v_channel, count, has_past,
            DV, BLOCK_V, WIDTH, CHANNELS, TAPS, BLOCK_T, CHUNK,
        )  # fmt: skip
        # The value heads of a group share a query and a key. The first takes one, and the last the other.
        if head % GROUP == 0:
            _convolve_channels(
                source + q_at, target, WEIGHTS, old, new, q_channel, count, has_past,
                DK, BLOCK_K, WIDTH, CHANNELS, TAPS, BLOCK_T, CHUNK,
            )  # fmt: skip
        if head % GROUP == GROUP - 1:
            _convolve_channels(
                source + k_at, target, WEIGHTS, old, new, k_channel, count, has_past,
                DK, BLOCK_K, WIDTH, CHANNELS, TAPS, BLOCK_T, CHUNK,
            )  # fmt: skip


@triton.jit
def _invert(below, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """Of 1 + `below`, by doubling the inverted blocks on the diagonal. A series of powers would cancel badly."""
    i = tl.arange(0, below.shape[0])[:, None]
    j = tl.arange(0, below.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -below, 0.0))
    for level in range(1, LEVELS):
        between = tl.where((i ^ j) >> level == 1, below, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["first_seq"])
def _delta_solve(
    QKV, BA, LOG_RATES, RATE_BIASES, QUERY_START, SOLVED, first_seq,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BY_KEY_HEAD: tl.constexpr,
    BLOCK_K: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head = tl.program_id(0) % HEADS
    start, count = _tokens_of(QUERY_START, first_seq + tl.program_id(0) // HEADS)
    rate, rate_bias = load_rate(LOG_RATES, RATE_BIASES, head)
    wait_for_inputs(PDL)
    if tl.program_id(1) * CHUNK < count:
        t = tl.arange(0, CHUNK)
        d = tl.arange(0, BLOCK_K)[None, :]
        row = start + tl.program_id(1) * CHUNK + t
        live = tl.program_id(1) * CHUNK + t < count
        q_at, k_at, _, _ = columns_of(head, KEY_HEADS, GROUP, DK, DV, False)
        q = tl.load(QKV + row[:, None] * CHANNELS + q_at + d, live[:, None] & (d < DK), 0.0)
        k = tl.load(QKV + row[:, None] * CHANNELS + k_at + d, live[:, None] & (d < DK), 0.0)
        beta, g = load_gates(BA, row, live, head, rate, rate_bias, KEY_HEADS, GROUP, BY_KEY_HEAD)
        q_scale = inverse_length(q, 1) * DK**-0.5
        k_scale = inverse_length(k, 1)

        # Each sum of g is taken over its own tokens: a difference of running sums would lose the small ones.
        is_below = t[:, None] > t[None, :]
        later_g = tl.where(is_below, g[:, None], 0.0)
        to_keys = tl.where(t[:, None] >= t[None, :], tl.exp(tl.cumsum(later_g, 0)), 0.0) * k_scale[None, :]
        below = tl.dot(k, tl.trans(k), input_precision="ieee") * to_keys * (beta * k_scale)[:, None]
        inverse = _invert(tl.where(is_below, below, 0.0), LEVELS, PRECISION)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * to_keys * q_scale[:, None]

        solved = SOLVED + (row * HEADS + head) * (2 * CHUNK + NUM_FACTORS)
        tl.store(solved[:, None] + t[None, :], inverse * beta[None, :], live[:, None])
        tl.store(solved[:, None] + CHUNK + t[None, :], scores, live[:, None])
        from_start = tl.exp(tl.cumsum(g, 0))
        tl.store(solved + 2 * CHUNK, from_start * q_scale, live)
        tl.store(solved + 2 * CHUNK + 1, from_start * k_scale, live)
        tl.store(solved + 2 * CHUNK + 2, tl.exp(tl.sum(later_g, 0)) * k_scale, live)
        tl.store(solved + 2 * CHUNK + 3, tl.exp(tl.sum(g, 0)), live)


@triton.jit(do_not_specialize=["first_seq"])
def _delta_scan(
    QKV, SOLVED, ADDRESSES, TABLES, TABLE_START, SEQ_LENS, QUERY_START, RESULTS, first_seq,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BY_KEY_HEAD: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    STRIDE: tl.constexpr = 2 * CHUNK + NUM_FACTORS
    sequence = first_seq + tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS
    start, count = _tokens_of(QUERY_START, sequence)
    has_past = tl.load(SEQ_LENS + sequence) > count
    old, new = pages_of(state_pool(ADDRESSES), TABLES + tl.load(TABLE_START + sequence), HEADS * DK * DV)
    t = tl.arange(0, CHUNK)
    d = tl.arange(0, BLOCK_K)
    j = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    cell = (head * DK + d[:, None]) * DV + j
    inside = (d < DK)[:, None] & (j < DV)
    q_at, k_at, v_at, _ = columns_of(head, KEY_HEADS, GROUP, DK, DV, False)
    state = tl.load(old + cell, has_past & inside, 0.0)
    wait_for_inputs(PDL)

    for first in range(0, count, CHUNK):
        row = (start + first + t)[:, None]
        live = (first + t < count)[:, None]
        q = tl.load(QKV + row * CHANNELS + q_at + d[None, :], live & (d < DK)[None, :], 0.0).to(tl.float32)
        k = tl.load(QKV + row * CHANNELS + k_at + d[None, :], live & (d < DK)[None, :], 0.0).to(tl.float32)
        v = tl.load(QKV + row * CHANNELS + v_at + j, live & (j < DV), 0.0).to(tl.float32)
        solved = SOLVED + (row * HEADS + head) * STRIDE
        inverse = tl.load(solved + t[None, :], live, 0.0)
        scores = tl.load(solved + CHUNK + t[None, :], live, 0.0)
        q_from_start = tl.load(solved + 2 * CHUNK, live, 0.0)
        k_from_start = tl.load(solved + 2 * CHUNK + 1, live, 0.0)
        k_to_end = tl.load(solved + 2 * CHUNK + 2, live, 0.0)
        decay = tl.load(SOLVED + ((start + first) * HEADS + head) * STRIDE + 2 * CHUNK + 3)

        errors = v - k_from_start * tl.dot(k, state, input_precision=PRECISION)
        corrections = tl.dot(inverse, errors, input_precision=PRECISION)
        results = q_from_start * tl.dot(q, state, input_precision=PRECISION)
        results = tl.dot(scores, corrections, results, input_precision=PRECISION)
        tl.store(RESULTS + (row * HEADS + head) * DV + j, results, live & (j < DV))
        state = tl.dot(tl.trans(k), k_to_end * corrections, decay * state, input_precision=PRECISION)
    tl.store(new + cell, state, (count > 0) & inside)


@triton.jit(do_not_specialize=["first_seq"])
def _delta_norm(
    RESULTS, QKVZ, GAIN, QUERY_START, OUT, first_seq, eps,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, DK: tl.constexpr, DV: tl.constexpr, BY_KEY_HEAD: tl.constexpr,
    BLOCK_V: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    WIDTH: tl.constexpr = 2 * (KEY_HEADS * DK + HEADS * DV)
    head = tl.program_id(0) % HEADS
    start, count = _tokens_of(QUERY_START, first_seq + tl.program_id(0) // HEADS)
    wait_for_inputs(PDL)
    if tl.program_id(1) * CHUNK < count:
        token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)[:, None]
        j = tl.arange(0, BLOCK_V)[None, :]
        live = (token < count) & (j < DV)
        at = ((start + token) * HEADS + head) * DV + j
        _, _, _, z_at = columns_of(head, KEY_HEADS, GROUP, DK, DV, BY_KEY_HEAD)
        z = tl.load(QKVZ + (start + token) * WIDTH + z_at + j, live, 0.0)
        gain = tl.load(GAIN + j, j < DV, 0.0).to(tl.float32)
        tl.store(OUT + at, gated_norm(tl.load(RESULTS + at, live, 0.0), z, gain, eps, 1, DV), live)


def varlen_delta_net(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    states: States,
    heads: DeltaHeads,
    out: torch.Tensor,
    *,
    query_start: torch.Tensor,
    sequences: range,
    max_query_len: int,
    pdl: bool,
) -> None:
    """As `delta_step`, for `sequences`, of which the i-th has the tokens from `query_start[i]` to the next's.

    The rows of `out` that belong to none of them are left as they are.
    """
    heads.check(qkvz, ba, out)
    units = len(sequences) * heads.value_heads
    chunks = units, triton.cdiv(max_query_len, CHUNK)
    block_k, block_v = heads.blocks
    scanned = min(block_v, SCANNED_VALUES)
    taps = heads.convolution.shape[2]
    # The state is in float32. For a model in half precision, products of 10 bits are as exact as their inputs.
    precision = "ieee" if qkvz.dtype == torch.float32 else "tf32"
    common = {**heads.constants, "CHUNK": CHUNK, "PDL": pdl, "launch_pdl": pdl}
    qkv = qkvz.new_empty(len(qkvz), heads.channels)
    solved = qkvz.new_empty(len(qkvz), heads.value_heads, 2 * CHUNK + NUM_FACTORS.value, dtype=torch.float32)
    results = torch.empty_like(out, dtype=torch.float32)

    _delta_convolve[chunks](
        qkvz, heads.convolution, *states, query_start, qkv, sequences.start,
        BLOCK_K=block_k, BLOCK_V=block_v, TAPS=taps, BLOCK_T=triton.next_power_of_2(taps), num_warps=8, **common,
    )  # fmt: skip
    _delta_solve[chunks](
        qkv, ba, heads.log_rates, heads.rate_biases, query_start, solved, sequences.start,
        BLOCK_K=block_k, LEVELS=CHUNK.bit_length() - 1, PRECISION=precision, **common,
    )  # fmt: skip
    _delta_scan[units, block_v // scanned](
        qkv, solved, *states, query_start, results, sequences.start,
        BLOCK_K=block_k, BLOCK_V=scanned, PRECISION=precision, num_warps=8, num_stages=2, **common,
    )  # fmt: skip
    _delta_norm[chunks](
        results, qkvz, heads.norm.gain, query_start, out, sequences.start, heads.norm.eps, BLOCK_V=block_v, **common
    )

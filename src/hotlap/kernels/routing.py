"""From a router's logits to groups of tokens that share an expert, all on the device.

A token's experts take its slots 0 to top_k - 1. A pair, of a token and one of its experts, is numbered
token * top_k + slot.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hotlap.kernels.pdl import wait_for_inputs

ROUTE_BLOCK = 16
SORT_BLOCK = 1024
LARGEST_GROUP = 128
_TAKEN = tl.constexpr(-(2**31))


class Routing(NamedTuple):
    top_k: int
    renormalize: bool  # whether the softmax is over the chosen experts only
    scale: torch.Tensor | None = None  # [experts], a factor on each one's weight


class SortedPairs(NamedTuple):
    pairs: torch.Tensor  # [experts, tokens]; each row starts with that expert's pairs, in order
    weights: torch.Tensor  # those of `pairs`, flat, and room to read a whole group past any of them
    counts: torch.Tensor  # [experts]


class Chosen(NamedTuple):
    """By a single token."""

    experts: torch.Tensor  # [top_k]
    weights: torch.Tensor  # [top_k]


@triton.jit
def _top_k(logits, expert, E: tl.constexpr, TOP_K: tl.constexpr):
    """Each expert's slot, or -1. Of equal logits the first wins."""
    # Integers in the floats' order have a place for NaN too, so that any row gets TOP_K distinct experts.
    bits = logits.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    keys = tl.where(expert < E, keys, _TAKEN)
    slots = tl.full(logits.shape, -1, tl.int32)
    for slot in tl.static_range(TOP_K):
        is_best = keys == tl.max(keys, 1, keep_dims=True)
        is_chosen = expert == tl.min(tl.where(is_best, expert, E), 1, keep_dims=True)
        slots = tl.where(is_chosen, slot, slots)
        keys = tl.where(is_chosen, _TAKEN, keys)
    return slots


@triton.jit
def _choose(LOGITS, SCALE, token, tokens, E: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr):
    """Slots and weights, both [token, expert]."""
    WIDTH: tl.constexpr = triton.next_power_of_2(E)
    # This spreads a row over one warp, which then reduces it without shared memory.
    expert = tl.max_contiguous(tl.arange(0, WIDTH), WIDTH // 32 if WIDTH > 32 else min(WIDTH, 2))[None, :]
    exists = (token < tokens)[:, None] & (expert < E)
    logits = tl.load(LOGITS + token[:, None] * E + expert, exists, 0.0).to(tl.float32)
    slots = _top_k(logits, expert, E, TOP_K)

    logits = tl.where(slots >= 0 if RENORMALIZE else expert < E, logits, float("-inf"))
    weights = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    weights /= tl.sum(weights, 1, keep_dims=True)
    if SCALE is not None:
        weights *= tl.load(SCALE + expert, expert < E, 0.0).to(tl.float32)
    return tl.where(exists, slots, -1), weights


@triton.jit
def group_of_few(
    LOGITS, SCALE, group, tokens,
    E: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Of at most BLOCK tokens: the `group`th expert in use, and each token's pair with it, or -1, and weight.

    Past the last group the expert is E or more.
    """
    token = tl.arange(0, BLOCK)
    slots, weights = _choose(LOGITS, SCALE, token, tokens, E, TOP_K, RENORMALIZE)
    in_use = (tl.max(slots, 0) >= 0).to(tl.int32)
    expert = tl.sum((tl.cumsum(in_use, 0) <= group).to(tl.int32), 0)
    is_expert = tl.arange(0, slots.shape[1])[None, :] == expert
    slot = tl.max(tl.where(is_expert, slots, -1), 1)
    weight = tl.sum(tl.where(is_expert, weights, 0.0), 1)
    return expert, tl.where(slot >= 0, token * TOP_K + slot, -1), weight


@triton.jit
def group_of_sorted(COUNTS, program, tokens, E: tl.constexpr, BLOCK: tl.constexpr, ROW_BLOCKS: tl.constexpr):
    """A program's expert, its block of that expert's rows, and BLOCK entries of `SortedPairs` with their mask.

    Programs that read the same weights are neighbours, so that they meet in the L2 cache. Past the last group the
    expert is E or more.
    """
    each = tl.arange(0, triton.next_power_of_2(E))
    counts = tl.load(COUNTS + each, each < E, 0)
    programs = tl.cdiv(counts, BLOCK) * ROW_BLOCKS
    is_before = tl.cumsum(programs, 0) <= program
    expert = tl.sum(is_before.to(tl.int32), 0)
    program -= tl.sum(tl.where(is_before, programs, 0), 0)
    count = tl.sum(tl.where(each == expert, counts, 0), 0)
    groups = tl.maximum(tl.cdiv(count, BLOCK), 1)
    place = program % groups * BLOCK + tl.arange(0, BLOCK)
    return expert, program // groups, expert * tokens + place, place < count


@triton.jit(do_not_specialize=["tokens"])
def _route(
    LOGITS, SCALE, SLOTS, WEIGHTS, tokens,
    E: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    slots, weights = _choose(LOGITS, SCALE, token, tokens, E, TOP_K, RENORMALIZE)
    expert = tl.arange(0, slots.shape[1])[None, :]
    tl.store(SLOTS + expert * tokens + token[:, None], slots, (token < tokens)[:, None] & (expert < E))
    tl.store(WEIGHTS + token[:, None] * TOP_K + slots, weights, slots >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _sort_pairs(
    SLOTS, WEIGHTS, PAIRS, SORTED_WEIGHTS, COUNTS, tokens,
    TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """An expert gets a token at most once, so a row of its own holds its pairs and no program waits for another."""
    expert = tl.program_id(0)
    wait_for_inputs(PDL)
    count = 0
    start = 0
    while start < tokens:
        token = start + tl.arange(0, BLOCK)
        slot = tl.load(SLOTS + expert * tokens + token, token < tokens, -1).to(tl.int32)
        is_routed = (slot >= 0).to(tl.int32)
        pair = token * TOP_K + slot
        weight = tl.load(WEIGHTS + pair, slot >= 0)
        entry = expert * tokens + count + tl.cumsum(is_routed, 0) - 1
        tl.store(PAIRS + entry, pair, slot >= 0)
        tl.store(SORTED_WEIGHTS + entry, weight, slot >= 0)
        count += tl.sum(is_routed, 0)
        start += BLOCK
    tl.store(COUNTS + expert, count)


@triton.jit
def _route_one(
    LOGITS, SCALE, EXPERTS, WEIGHTS, E: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, PDL: tl.constexpr
):
    wait_for_inputs(PDL)
    slots, weights = _choose(LOGITS, SCALE, tl.arange(0, 1), 1, E, TOP_K, RENORMALIZE)
    tl.store(EXPERTS + slots, tl.arange(0, slots.shape[1])[None, :], slots >= 0)
    tl.store(WEIGHTS + slots, weights, slots >= 0)


def route_one(logits: torch.Tensor, routing: Routing, *, pdl: bool) -> Chosen:
    chosen = Chosen(*(logits.new_empty(routing.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32)))
    _route_one[(1,)](
        logits, routing.scale, *chosen, logits.shape[1], routing.top_k, routing.renormalize, pdl,
        num_warps=1, launch_pdl=pdl,
    )  # fmt: skip
    return chosen


def sort_pairs(logits: torch.Tensor, routing: Routing, *, pdl: bool) -> SortedPairs:
    tokens, num_experts = logits.shape
    assert routing.top_k <= torch.iinfo(torch.int8).max
    slots = logits.new_empty(num_experts, tokens, dtype=torch.int8)
    weights = logits.new_empty(tokens, routing.top_k, dtype=torch.float32)
    result = SortedPairs(
        pairs=logits.new_empty(num_experts, tokens, dtype=torch.int32),
        weights=logits.new_empty(num_experts * tokens + LARGEST_GROUP, dtype=torch.float32),
        counts=logits.new_empty(num_experts, dtype=torch.int32),
    )
    settings = {"TOP_K": routing.top_k, "num_warps": 8, "PDL": pdl, "launch_pdl": pdl}
    _route[(triton.cdiv(tokens, ROUTE_BLOCK),)](
        logits, routing.scale, slots, weights, tokens,
        E=num_experts, RENORMALIZE=routing.renormalize, BLOCK=ROUTE_BLOCK, **settings,
    )  # fmt: skip
    _sort_pairs[(num_experts,)](slots, weights, *result, tokens, BLOCK=SORT_BLOCK, **settings)
    return result

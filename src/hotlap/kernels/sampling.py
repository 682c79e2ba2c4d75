"""Draws a token for each row of logits, under its own penalty, temperature, top-k, top-p and min-p, without a sort.

`torch.multinomial` takes the token with the largest probability / noise, where the noise is exponential. So does this,
among the tokens that the filters keep. Those are always the best ones, which allows a short cut: take the winner of
all, and check that it is kept. If it is not, no worse token is either, so take the winner of the better ones, and
check again. One kernel sums up each chunk of the vocabulary, and a second one reads only the chunks that matter.
"""

import functools

import torch
import triton
import triton.language as tl

CHUNK = tl.constexpr(128)
SUMMED_CHUNKS = 16  # by one program
SCANNED_CHUNKS = 64  # at a time
# A row's parameters. An inverse temperature of 0 is greedy, and a top-k of 0 keeps all.
PARAMETERS = ("inverse_temperature", "top_k", "top_p", "log_min_p", "penalty", "seen_row")
WIDTH = tl.constexpr(len(PARAMETERS))
NEGLIGIBLE = tl.constexpr(128.0)  # This far below the best score, a probability is 0 in float32.
INVALID = tl.constexpr(-1)


@triton.jit
def _row_scaling(parameters, VOCABULARY: tl.constexpr):
    inverse_temperature = tl.load(parameters)
    seen_at = tl.load(parameters + 5).to(tl.int64) * VOCABULARY
    return tl.where(inverse_temperature > 0, inverse_temperature, 1.0), tl.load(parameters + 4), seen_at


@triton.jit
def _scores(logits, SEEN, scaling, token, live):
    """A NaN counts as the largest score, as it does for `torch.argmax`."""
    factor, penalty, seen_at = scaling
    x = tl.load(logits + token, live, float("-inf")).to(tl.float32)
    if SEEN is not None:
        seen = tl.load(SEEN + seen_at + token, live, 0) != 0
        x *= tl.where(seen, tl.where(x < 0, penalty, 1.0 / penalty), 1.0)
    return tl.where(x != x, float("inf"), x * factor)


@triton.jit
def _sum_chunks(
    LOGITS, NOISE, SEEN, PARAMETERS, SUMS, VOCABULARY: tl.constexpr, CHUNKS: tl.constexpr, BLOCK: tl.constexpr
):
    """For each chunk: its largest score, its winner's key and token, and its mass beside that largest score."""
    row = tl.program_id(0).to(tl.int64)
    parameters = PARAMETERS + row * WIDTH
    chunk = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    live = token < VOCABULARY
    score = _scores(LOGITS + row * VOCABULARY, SEEN, _row_scaling(parameters, VOCABULARY), token, live)
    top = tl.max(score, 1)
    sums = SUMS + row * 5 * CHUNKS + chunk
    rank = score
    key = top
    if NOISE is not None:
        if tl.load(parameters) > 0:
            p = tl.exp(tl.minimum(score, 3e38) - tl.clamp(top, -3e38, 3e38)[:, None])
            rank = p / tl.load(NOISE + row * VOCABULARY + token, live, 1.0)
            key = top + tl.log(tl.maximum(tl.max(rank, 1), 1e-30))
            tl.store(sums + 3 * CHUNKS, tl.sum(p, 1), chunk < CHUNKS)
    tl.store(sums, top, chunk < CHUNKS)
    tl.store(sums + CHUNKS, key, chunk < CHUNKS)
    tl.store(sums + 2 * CHUNKS, (chunk * CHUNK + tl.argmax(rank, 1)).to(tl.float32), chunk < CHUNKS)


@triton.jit
def _listed_tokens(listed, count, start, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    index = start + tl.arange(0, BLOCK)
    chunk = tl.load(listed + index, index < count, VOCABULARY).to(tl.int32)
    token = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    return token, token < VOCABULARY


@triton.jit
def _kth_largest(logits, SEEN, scaling, listed, count, k, low, high, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    """Bisect between the bounds. They move to scores that occur, so it ends after a few passes, ties or not."""
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        above = tl.zeros((BLOCK, CHUNK), tl.int32)
        least_above = tl.full((BLOCK, CHUNK), float("inf"), tl.float32)
        most_below = tl.full((BLOCK, CHUNK), float("-inf"), tl.float32)
        for start in range(0, count, BLOCK):
            token, live = _listed_tokens(listed, count, start, VOCABULARY, BLOCK)
            score = _scores(logits, SEEN, scaling, token, live)
            above += (score >= middle).to(tl.int32)
            least_above = tl.where(score >= middle, tl.minimum(least_above, score), least_above)
            most_below = tl.where(score >= middle, most_below, tl.maximum(most_below, score))
        found = tl.sum(above)
        if found >= k:
            low = tl.min(least_above)
            high = tl.where(found == k, low, high)
        else:
            high = tl.max(most_below)
    return low


@triton.jit
def _scan_above(
    logits, noise, SEEN, scaling, listed, count, top, floor, than_score, than_token,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The mass of the tokens that rank above the given one, and the winner among those of them that reach `floor`.

    Among equal scores the later token ranks higher, as after a stable sort in ascending order.
    """
    mass = tl.zeros((BLOCK, CHUNK), tl.float32)
    best = tl.full((BLOCK, CHUNK), -1.0, tl.float32)
    winner = tl.full((BLOCK, CHUNK), INVALID, tl.int32)
    for start in tl.range(0, count, BLOCK, num_stages=2):
        token, live = _listed_tokens(listed, count, start, VOCABULARY, BLOCK)
        score = _scores(logits, SEEN, scaling, token, live)
        above = (score > than_score) | ((score == than_score) & (token > than_token))
        p = tl.where(above, tl.exp(score - top), 0.0)
        rank = tl.where(above & (score >= floor), p / tl.load(noise + token, live, 1.0), -1.0)
        mass += p
        winner = tl.where(rank > best, token, winner)
        best = tl.maximum(best, rank)
    return tl.sum(mass), tl.min(tl.where(best == tl.max(best), winner, VOCABULARY))


@triton.jit
def _filtered_winner(
    logits, noise, SEEN, parameters, listed, tops, total, token,
    VOCABULARY: tl.constexpr, CHUNK_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`token` is the winner without filters, and `total` the mass of all tokens."""
    scaling = _row_scaling(parameters, VOCABULARY)
    k = tl.load(parameters + 1).to(tl.int32)
    top_p = tl.load(parameters + 2)
    top = tl.max(tops)
    floor = top + tl.load(parameters + 3)
    bound = tl.maximum(_scores(logits, SEEN, scaling, token, True), floor)
    if k > 0:  # If k chunks reach a score, so do k tokens.
        bound = top - NEGLIGIBLE
        step = NEGLIGIBLE + top * 0
        for _ in range(14):
            step /= 2
            bound = tl.where(tl.sum((tops >= bound + step).to(tl.int32)) >= k, bound + step, bound)
    wanted = (tops >= bound).to(tl.int32)
    count = tl.sum(wanted)
    tl.store(listed + tl.cumsum(wanted, 0) - 1, tl.arange(0, CHUNK_BLOCK).to(tl.float32), wanted > 0)
    tl.debug_barrier()

    if k > 0:
        kth = _kth_largest(logits, SEEN, scaling, listed, count, k, bound, top, VOCABULARY, BLOCK)
        total, token = _scan_above(logits, noise, SEEN, scaling, listed, count, top, floor, kth, -1, VOCABULARY, BLOCK)
    score = _scores(logits, SEEN, scaling, token, True)
    unsure = (top_p < 1) | (score < floor)
    while unsure:
        mass, better = _scan_above(
            logits, noise, SEEN, scaling, listed, count, top, floor, score, token, VOCABULARY, BLOCK
        )
        rejected = (better != INVALID) & ((score < floor) | (mass >= top_p * total))
        token = tl.where(rejected, better, token)
        score = _scores(logits, SEEN, scaling, token, True)
        unsure = rejected & (top_p < 1)
    return token


@triton.jit
def _choose(
    LOGITS, NOISE, SEEN, PARAMETERS, SUMS, TOKENS,
    VOCABULARY: tl.constexpr, CHUNKS: tl.constexpr, CHUNK_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    parameters = PARAMETERS + row * WIDTH
    sums = SUMS + row * 5 * CHUNKS
    chunk = tl.arange(0, CHUNK_BLOCK)
    keys = tl.load(sums + CHUNKS + chunk, chunk < CHUNKS, float("-inf"))
    winners = tl.load(sums + 2 * CHUNKS + chunk, chunk < CHUNKS, VOCABULARY).to(tl.int32)
    token = tl.min(tl.where(keys == tl.max(keys), winners, VOCABULARY))
    if NOISE is not None:
        if tl.load(parameters) > 0:
            tops = tl.load(sums + chunk, chunk < CHUNKS, float("-inf"))
            top = tl.max(tops)
            filters = (tl.load(parameters + 1) > 0) | (tl.load(parameters + 2) < 1)
            if tl.abs(top) == float("inf"):
                token = token * 0 + INVALID
            elif filters | (tl.load(parameters + 3) > float("-inf")):
                total = tl.sum(tl.load(sums + 3 * CHUNKS + chunk, chunk < CHUNKS, 0.0) * tl.exp(tops - top))
                token = _filtered_winner(
                    LOGITS + row * VOCABULARY, NOISE + row * VOCABULARY, SEEN, parameters, sums + 4 * CHUNKS,
                    tops, total, token, VOCABULARY, CHUNK_BLOCK, BLOCK,
                )  # fmt: skip
    tl.store(TOKENS + row, token)


@functools.cache
def _chunks_of(vocabulary: int) -> tuple[int, int, int]:
    """Their number, that as a power of two, and the programs that sum them up. Triton's helpers are slow."""
    chunks = triton.cdiv(vocabulary, CHUNK.value)
    return chunks, triton.next_power_of_2(chunks), triton.cdiv(chunks, SUMMED_CHUNKS)


def sample(
    logits: torch.Tensor, parameters: torch.Tensor, noise: torch.Tensor | None, seen: torch.Tensor | None
) -> torch.Tensor:
    """Return a token for each row, or -1 for a row that is sampled and whose scores make no distribution.

    logits and noise [rows, vocabulary]; parameters [rows, PARAMETERS]. Without noise all rows are greedy. `seen`
    [any, vocabulary] marks the tokens that are penalised.
    """
    rows, vocabulary = logits.shape
    assert logits.is_contiguous() and parameters.shape == (rows, len(PARAMETERS)) and vocabulary < 2**24
    assert noise is None or (noise.shape == logits.shape and noise.is_contiguous())
    chunks, chunk_block, programs = _chunks_of(vocabulary)
    sums = parameters.new_empty(rows, 5, chunks)  # The last of the five is for the list of chunks that matter.
    tokens = parameters.new_empty(rows, dtype=torch.int32)
    _sum_chunks[rows, programs](logits, noise, seen, parameters, sums, vocabulary, chunks, SUMMED_CHUNKS)
    _choose[(rows,)](
        logits, noise, seen, parameters, sums, tokens, vocabulary, chunks, chunk_block,
        min(SCANNED_CHUNKS, chunk_block), num_warps=4 if noise is None else 16,
    )  # fmt: skip
    return tokens

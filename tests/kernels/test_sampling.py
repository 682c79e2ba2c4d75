"""The fused sampler and its twin in PyTorch, against transformers' processors and `torch.multinomial`."""

import math
import random

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hotlap.engine.choose import Chooser, Filters
from tests.models import DEVICE


@pytest.fixture(params=["triton", "pytorch"])
def choose(request, monkeypatch):
    monkeypatch.setattr("hotlap.engine.choose.FUSED_ON", (DEVICE,) * (request.param == "triton"))
    return Chooser()


def stock_scores(logits, filters, seen):
    processors = [RepetitionPenaltyLogitsProcessor(filters.repetition_penalty)]
    if filters.temperature:
        processors += [TemperatureLogitsWarper(filters.temperature)]
        processors += [TopKLogitsWarper(filters.top_k)] if filters.top_k else []
        processors += [TopPLogitsWarper(filters.top_p)] if filters.top_p < 1 else []
        processors += [MinPLogitsWarper(filters.min_p)]
    scores = logits.float()[None]
    for processor in processors:
        scores = processor(seen.nonzero().T, scores)
    return scores[0]


def draw_filters(rng):
    return Filters(
        repetition_penalty=rng.choice([1.0, 1.7, 0.6]),
        temperature=rng.choice([0.0, 0.6, 1.0, 2.5, 2.5]),
        top_k=rng.choice([0, 0, 1, 3, 50, 400, 10**6]),
        top_p=rng.choice([1.0, 1.0, 0.9, 0.3, 0.0]),
        min_p=rng.choice([0.0, 0.0, 0.05, 0.6, 1.0]),
    )


SIZES = [(101, 40), (9000, 40), pytest.param(151936, 600, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)  # In half precision many scores tie.
@pytest.mark.parametrize(("vocabulary", "rows"), SIZES)
def test_each_row_gets_stocks_token_under_its_own_filters(choose, vocabulary, rows, dtype):
    rng = random.Random(vocabulary)
    torch.manual_seed(0)
    filters = [draw_filters(rng) for _ in range(rows)]
    spreads = torch.tensor([rng.choice([0.3, 1.0, 6.0]) for _ in range(rows)], device=DEVICE)
    logits = (torch.randn(rows, vocabulary, device=DEVICE) * spreads[:, None]).to(dtype)
    logits[::3, vocabulary // 3 :] = -math.inf
    seen = (torch.rand(rows, vocabulary, device=DEVICE) < 0.3).char()
    noise = torch.empty(rows, vocabulary, device=DEVICE).exponential_()
    order = rng.sample(range(rows), rows)
    want = []
    for row, one in enumerate(filters):
        scores = stock_scores(logits[row], one, seen[order[row]])
        want.append(int((scores.softmax(-1) / noise[row] if one.temperature else scores).argmax()))
    assert choose(logits, filters, noise, seen, order).tolist() == want


@pytest.mark.parametrize("filters", [Filters(1.0, 1.0, 70, 0.9), Filters(1.0, 1.0, 10), Filters(1.0, 1.0, 0, 0.5)])
def test_it_keeps_as_many_equal_scores_as_stock(choose, filters):
    """Noise near zero makes a token win if it is kept at all."""
    torch.manual_seed(0)
    logits = torch.randn(400, device=DEVICE)
    logits[100:] = 1.0
    kept = int(stock_scores(logits, filters, logits < -9)[100:].isfinite().sum())
    probes = torch.tensor([min(399, 400 - kept), max(100, 399 - kept)], device=DEVICE)  # the later ones are kept
    noise = torch.ones(2, 400, device=DEVICE).scatter_(1, probes[:, None], 1e-9)
    assert (choose(logits.repeat(2, 1), [filters] * 2, noise) == probes).tolist() == [kept > 0, kept == 300]


def test_the_noise_is_what_multinomial_draws(choose):
    logits = torch.randn(7, 300, device=DEVICE)
    torch.manual_seed(3)
    want = torch.multinomial(logits.softmax(-1), 1)[:, 0]
    torch.manual_seed(3)
    assert (
        choose(logits, [Filters(temperature=1.0)] * 7, torch.empty_like(logits).exponential_()).tolist()
        == want.tolist()
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_scores_that_make_no_distribution(choose):
    logits = torch.zeros(4, 300, device=DEVICE)
    logits[0, 200], logits[1, 130], logits[2], logits[3, [140, 290]] = math.nan, math.inf, -math.inf, 99.0
    assert choose(logits, [Filters()] * 4, None).tolist() == logits.argmax(-1).tolist() == [200, 130, 0, 140]
    sampled = choose(logits, [Filters(temperature=1.0, top_k=5)] * 4, torch.ones_like(logits))
    assert sampled.tolist() == [-1, -1, -1, 140]

"""The long-lived way into the engine."""

import dataclasses
import gc
import math
import random
from collections import defaultdict

import pytest
import torch

import hotlap
from hotlap.engine.sequence import Sequence
from hotlap.llm.stream import open_stream
from tests.models import DEVICE, alone, calls, reasons, tiny

REQUESTS = [
    {"input_ids": [5, 6, 7], "max_new_tokens": 6, "logprobs": True},
    {"input_ids": list(range(2, 40)), "max_new_tokens": 5, "do_sample": True, "top_p": 0.8, "seed": 3},
    {"input_ids": [9], "max_new_tokens": 7, "repetition_penalty": 2.0},
]


@pytest.fixture(params=[pytest.param("waits", marks=pytest.mark.slow), "runs ahead"])
def model(request, monkeypatch):
    monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", (DEVICE,) if request.param == "runs ahead" else ())
    return hotlap.tune(tiny(), backends=["eager"])


def expected(requests, stock=None):
    stock = stock or tiny()
    return [alone(stock, {name: value for name, value in one.items() if name != "logprobs"}) for one in requests]


def drain(stream, progress=()):
    progress = list(progress)
    while stream.num_open:
        progress += stream.step()
    tokens = defaultdict(list)
    for one in progress:
        tokens[one.id] += one.tokens
    return tokens, {one.id: one for one in progress if one.has_ended}


@pytest.mark.parametrize("finished_only", [False, True])
def test_requests_that_join_at_any_step_get_stocks_tokens(model, finished_only):
    progress = []
    with open_stream(model, None, {}, finished_only=finished_only) as stream:
        for request in REQUESTS:
            stream.submit(stream.read(request))
            progress += stream.step() + stream.step()
        tokens, last = drain(stream, progress)
    assert [tokens[index] for index in range(3)] == expected(REQUESTS)
    assert len(last[0].tokens) == len(last[0].logprobs) == (6 if finished_only else 1)
    assert (last[1].logprobs, last[1].finish_reason, calls(model)) == ([], "length", (3, 0))


@pytest.mark.slow
def test_cancelled_requests_leave_nothing_behind_and_change_no_other(model):
    rng = random.Random(0)
    progress, kept = [], {}
    with open_stream(model, None, {}) as stream:
        for index in range(60):
            kept[stream.submit(stream.read(REQUESTS[index % 3]))] = index % 3
            if rng.random() < 0.5:
                stream.cancel(victim := rng.choice(list(kept)[-4:]))
                del kept[victim]
            progress += stream.step()
        tokens, _ = drain(stream, progress)
        stream.cancel(stream.submit(stream.read(REQUESTS[0])))
        gc.collect()
        assert stream.pages_in_use == 0
        assert sum(type(one) is Sequence for one in gc.get_objects()) < 10
    answers = expected(REQUESTS)
    assert [tokens[index] for index in kept] == [answers[kind] for kind in kept.values()]


def test_a_request_without_a_distribution_fails_alone(model):
    with open_stream(model, None, {}) as stream:
        good = stream.read(REQUESTS[1])
        params = dataclasses.replace(good.params, processor=lambda ids, scores: scores * math.nan)
        stream.submit(dataclasses.replace(good, params=params))
        stream.submit(good)
        tokens, last = drain(stream)
        assert stream.pages_in_use == 0
    assert "inf or nan" in last[0].error and last[0].finish_reason is None
    assert [tokens[1]] == expected(REQUESTS[1:2])


def test_a_request_that_outgrows_the_cache_fails_alone(model, monkeypatch):
    with open_stream(model, None, {}) as stream:
        long = stream.read({"input_ids": [5] * 40, "max_new_tokens": 99})
        blocks = stream.batcher.scheduler.blocks
        blocks.most_bytes = 5 * blocks.cache.page_bytes[0]
        with pytest.raises(hotlap.HotlapError, match=r"This request needs .* lower max_new_tokens"):
            stream.read({"input_ids": [5] * 40, "max_new_tokens": 99})
        stream.submit(long)
        stream.submit(stream.read(REQUESTS[1]))
        tokens, last = drain(stream)
    assert "does not fit" in last[0].error
    assert [tokens[1]] == expected(REQUESTS[1:2])


def test_a_step_that_runs_out_of_memory_ends_only_its_own_requests(model, monkeypatch):
    def run(*_):
        raise torch.OutOfMemoryError

    with open_stream(model, None, {}) as stream:
        stream.submit(stream.read(REQUESTS[1]))
        with monkeypatch.context() as patch:
            patch.setattr("hotlap.engine.executor.Executor.run", run)
            (failed,) = stream.step()
        stream.submit(stream.read(REQUESTS[1]))  # Its prompt's pages were announced, and never filled.
        tokens, _ = drain(stream)
    assert "out of memory" in failed.error
    assert [tokens[1]] == expected(REQUESTS[1:2])


def test_a_late_check_does_not_spoil_the_running_requests(model):
    with open_stream(model, None, {}) as stream:
        stream.submit(stream.read(REQUESTS[1]))
        progress = stream.step() + stream.step()
        checks = stream.plan.checks
        checks.check_up_to = lambda length: checks.check_changed_model()
        stream.submit(stream.read(REQUESTS[2]))
        tokens, _ = drain(stream, progress)
    assert checks.problems and [tokens[0], tokens[1]] == expected(REQUESTS[1:])


def test_a_request_that_the_fast_path_refuses_runs_the_stock_code_beside_the_others():
    def build():
        return tiny(
            max_position_embeddings=64, rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
        )

    model = hotlap.tune(build(), backends=["eager"])
    requests = [{"input_ids": [5] * 60, "max_new_tokens": 4}, REQUESTS[2]]
    with open_stream(model, None, {}) as stream:
        for request in requests:
            stream.submit(stream.read(request))
        tokens, _ = drain(stream)
    assert [tokens[0], tokens[1]] == expected(requests, build())
    assert calls(model) == (1, 1) and "dynamic rope" in reasons(model)


def test_a_model_without_a_fast_path_runs_the_stock_code(model):
    model.model.norm.register_forward_hook(lambda *_: None)
    with open_stream(model, None, {}) as stream:
        for request in REQUESTS:
            stream.submit(stream.read(request))
        stream.cancel(2)
        tokens, last = drain(stream)
    assert list(tokens.values()) == expected(REQUESTS[:2]) and len(last[0].logprobs) == 6
    assert calls(model) == (0, 3) and "hook" in reasons(model)

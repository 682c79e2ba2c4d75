"""What the engine computes and keeps."""

import pytest
import torch

import hotlap
from hotlap.engine.executor import Executor
from hotlap.engine.kv_cache import PAGE_SIZE, KVCache
from hotlap.engine.scheduler import Policy
from tests.models import alone, calls, prompts, tiny


@pytest.fixture
def steps(monkeypatch):
    """The spans of each step that runs."""
    seen = []
    run = Executor.run

    def watched(executor, runner, spans):
        seen.append([(span.sequence.index, span.start, span.end) for span in spans])
        return run(executor, runner, spans)

    monkeypatch.setattr(Executor, "run", watched)
    return seen


def computed(steps):
    return sum(end - start for spans in steps for _, start, end in spans)


def tuned(steps, *shape, **changes):
    model = hotlap.tune(tiny(*shape, **changes), backends=["eager"])
    steps.clear()
    return model


def cache_of(model):
    return model.generate.plan.parts.executor.cache


def test_the_samples_of_a_prompt_compute_and_store_it_once(steps):
    model = tuned(steps)
    options = prompts(200) | {"max_new_tokens": 1, "do_sample": True, "num_return_sequences": 16}
    stock = tiny()
    torch.manual_seed(0)
    want = stock.generate(**options)
    torch.manual_seed(0)
    assert torch.equal(model.generate(**options), want)
    assert computed(steps) == 200 + 15
    assert cache_of(model).num_pages[0] < 200 // PAGE_SIZE + 2 * 16


def test_requests_share_a_prefix_within_a_call_and_never_across_calls(steps):
    model = tuned(steps)
    prefix = list(range(2, 2 + 4 * PAGE_SIZE))
    for _ in range(2):
        hotlap.generate(model, [[*prefix, token, 9] for token in range(10)], max_new_tokens=1)
    assert computed(steps) == 2 * (len(prefix) + 10 * 2)


def test_a_long_prompt_is_read_in_chunks_beside_the_rows_that_decode(steps, monkeypatch):
    monkeypatch.setattr("hotlap.llm.parts.Policy", lambda: Policy(max_tokens=50))
    monkeypatch.setattr("hotlap.llm.parts.CPU_POLICY", Policy(max_tokens=50))
    hotlap.generate(tuned(steps), [[3, 4], [5] * 140], max_new_tokens=3)
    assert steps[:3] == [[(0, 0, 2), (1, 0, 48)], [(0, 2, 3), (1, 48, 98)], [(0, 3, 4), (1, 98, 140)]]


def test_a_finished_row_of_a_rectangle_costs_nothing(steps):
    model = tuned(steps)
    batch = prompts(5, 9)
    first = model.generate(**batch, max_new_tokens=1)[0, -1].item()
    steps.clear()
    assert model.generate(**batch, max_new_tokens=8, eos_token_id=first).shape[1] == 17
    assert [row for spans in steps[2:] for row, _, _ in spans] == [1] * 6


def test_the_pages_that_a_window_has_passed_are_freed(steps):
    model = tuned(steps, "mistral")
    request = {"input_ids": [5, 6, 7], "max_new_tokens": 300}
    assert hotlap.generate(model, [request])[0].tokens == alone(tiny("mistral"), request)
    assert cache_of(model).num_pages[0] <= 6


def test_the_pool_grows_with_the_text_and_not_with_its_limit(steps, monkeypatch):
    monkeypatch.setattr("hotlap.engine.scheduler.LOOKAHEAD_BYTES", 0)
    model = tuned(steps, max_position_embeddings=100_000)
    hotlap.generate(model, [[5, 6, 7]], max_new_tokens=90_000, eos_token_id=list(range(101)))
    assert cache_of(model).num_pages[0] * PAGE_SIZE < 400


@pytest.mark.parametrize(("kept", "is_freed"), [(2**30, False), (2**12, True)])
def test_a_large_pool_is_freed_after_its_call(steps, monkeypatch, kept, is_freed):
    monkeypatch.setattr("hotlap.engine.executor.KEPT_BYTES", kept)
    model = tuned(steps)
    model.generate(**prompts(90), max_new_tokens=2)
    assert (cache_of(model).num_pages == [1]) == is_freed


def test_a_request_that_can_never_fit_is_refused_before_any_work(steps, monkeypatch):
    model = tuned(steps)
    monkeypatch.setattr(KVCache, "most_bytes", lambda cache: 5 * sum(cache.page_bytes))
    with pytest.raises(hotlap.HotlapError, match=r"Request 1 needs .* GB .* lower max_new_tokens"):
        hotlap.generate(model, [[5], {"input_ids": [5] * 30, "max_new_tokens": 60}])
    assert steps == []
    with pytest.raises(torch.OutOfMemoryError, match="use fewer rows"):
        model.generate(**prompts(30, 31, 32), max_new_tokens=2)
    assert len(hotlap.generate(model, [[5]])[0].tokens) == 20 and calls(model)[1] == 0


def test_when_the_allocator_refuses_the_pool_asks_for_less(steps, monkeypatch):
    model = tuned(steps)
    grow = KVCache.grow

    def within_eight_pages(cache, group, num_pages):
        if num_pages > 8:
            raise torch.OutOfMemoryError
        grow(cache, group, num_pages)

    monkeypatch.setattr(KVCache, "grow", within_eight_pages)
    requests = [{"input_ids": [token] * 20, "max_new_tokens": 30} for token in range(5, 11)]
    assert [one.tokens for one in hotlap.generate(model, requests)] == [alone(tiny(), one) for one in requests]

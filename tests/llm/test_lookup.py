"""Prompt lookup gives what plain decoding gives."""

from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

import hotlap
from hotlap.engine.foresight import Noise
from hotlap.engine.kv_cache import KVCache
from hotlap.engine.prompt_lookup import Ngrams
from hotlap.hf import compat
from hotlap.layers.decoder import FusedRunner
from hotlap.llm.draft_costs import Prices
from hotlap.llm.stream import open_stream
from tests.engine.conftest import replayed  # noqa: F401
from tests.llm.drafting import cheap_checks, few_words, streamed  # noqa: F401
from tests.models import DEVICE, Collector, alone, calls, logits_of, prompts, reasons, tiny

pytestmark = pytest.mark.usefixtures("cheap_checks")


def tally(model):
    return hotlap.report(model).to_dict()["prompt_lookup"]


@pytest.mark.parametrize(
    ("name", "backend", "quantize"),
    [
        ("phi3", "fused", None),
        pytest.param("qwen3", "fused", "int8", marks=pytest.mark.slow),
        ("gpt2", "eager", None),
        ("gemma3", "eager", None),
    ],
)
def test_the_logits_are_those_of_plain_steps(name, backend, quantize):
    model = hotlap.tune(few_words(name), strategy=backend, quantize=quantize, batch_sizes=[1])
    prompt = {key: value[:1] for key, value in prompts(14, 17, vocabulary=5).items()}  # padded
    want = logits_of(model if quantize else few_words(name), 20, **prompt)
    torch.testing.assert_close(logits_of(model, 20, **prompt, prompt_lookup_num_tokens=3), want, rtol=1e-4, atol=1e-4)
    found = tally(model)
    assert 0 < found["accepted"] < found["drafted"] and found["accepted"] + found["steps"] == 19
    assert calls(model)[1] == 0 and f"{found['accepted']} of {found['drafted']} drafts" in str(hotlap.report(model))


@pytest.mark.parametrize("seed", range(6))
def test_processors_stops_streamers_and_caches_see_only_accepted_tokens(seed, monkeypatch):
    monkeypatch.setattr("hotlap.engine.scheduler.LOOKAHEAD_BYTES", 0)
    model = hotlap.tune(few_words("mistral", seed=seed), backends=["eager"], batch_sizes=[1])
    options = {"max_new_tokens": 300, "min_new_tokens": 50 * seed, "eos_token_id": 4, "repetition_penalty": 1.3}

    def run(model, **more):
        streamer, cache = Collector(), DynamicCache(config=model.config)
        more |= {"streamer": streamer, compat.cache_argument(model): cache}
        ids = model.generate(**prompts(9, seed=seed, vocabulary=5), **options, **more)
        return ids.tolist(), streamer.seen, cache.get_seq_length(), cache.layers[1].keys

    got, want = run(model, prompt_lookup_num_tokens=7 * seed + 1), run(few_words("mistral", seed=seed))
    assert got[:3] == want[:3] and calls(model) == (1, 0)
    torch.testing.assert_close(got[3], want[3], rtol=1e-4, atol=1e-4)


def test_a_compiled_step_takes_no_drafts_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr("hotlap.llm.backends.compile_by_layer", lambda module: module.forward)
    model, options = hotlap.tune(few_words("llama"), strategy="inductor"), prompts(9, vocabulary=5)
    got = model.generate(**options, max_new_tokens=9, prompt_lookup_num_tokens=3)
    assert torch.equal(got, few_words("llama").generate(**options, max_new_tokens=9))
    assert (calls(model), tally(model)) == ((1, 0), None) and "drafts nothing" in str(hotlap.report(model))


def test_drafts_stay_inside_the_table_of_positions():
    model = hotlap.tune(few_words("gpt2", max_position_embeddings=64), backends=["eager"])
    options = prompts(50, vocabulary=5) | {"max_new_tokens": 14}
    assert torch.equal(model.generate(**options, prompt_lookup_num_tokens=10), model.generate(**options))


def test_drafts_do_not_reach_across_the_long_rope_switch():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 6, "long_factor": [5.0] * 6}
    model = few_words("phi3", rope_parameters=rope, original_max_position_embeddings=48, sliding_window=None)
    hotlap.tune(model, backends=["eager"], batch_sizes=[1])
    got, want = (logits_of(model, 14, **prompts(43, vocabulary=5), prompt_lookup_num_tokens=n) for n in (9, None))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert calls(model) == (2, 0) and tally(model)["drafted"]


def test_a_wrong_check_of_drafts_is_never_used(monkeypatch):
    model, options = hotlap.tune(tiny(), strategy="fused", batch_sizes=[1]), prompts(6) | {"max_new_tokens": 4}
    logits = FusedRunner.logits
    monkeypatch.setattr(FusedRunner, "logits", lambda *args: logits(*args).roll(1, 0))
    assert torch.equal(model.generate(**options, prompt_lookup_num_tokens=2), tiny().generate(**options))
    assert calls(model) == (0, 1) and "failed its verification" in reasons(model)


SAMPLING = {"do_sample": True, "temperature": 0.5, "top_p": 0.9}


@pytest.mark.parametrize(
    ("lengths", "options", "runs_ahead"),
    [
        ((12,), SAMPLING, True),
        ((12, 30, 7), {}, True),
        ((12, 30, 7), SAMPLING, False),
        ((12, 30, 7), SAMPLING, True),
        ((12, 30, 7), SAMPLING | {"repetition_penalty": 1.1}, True),
    ],
)
def test_sampling_and_batches_give_stocks_tokens_without_drafts(lengths, options, runs_ahead, monkeypatch):
    monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", (DEVICE,) if runs_ahead else ())
    stock = few_words("mistral")
    model = hotlap.tune(few_words("mistral"), backends=["eager"])
    for seed, eos in enumerate((None, 1)):
        call = prompts(*lengths, seed=seed, vocabulary=5) | options | {"max_new_tokens": 40, "eos_token_id": eos}
        assert streamed(model, seed, **call, prompt_lookup_num_tokens=4) == streamed(stock, seed, **call)
    assert calls(model) == (2, 0) and 0 < tally(model)["accepted"] < tally(model)["drafted"]


def test_the_rows_of_a_batch_do_not_wait_for_each_others_drafts():
    model = hotlap.tune(few_words("llama"), backends=["eager"])
    batch = prompts(20, 20, 20, 20, vocabulary=5)
    model.generate(**batch, max_new_tokens=40, prompt_lookup_num_tokens=3)
    together = tally(model)["accepted"]
    for row in batch["input_ids"]:
        model.generate(row[None], max_new_tokens=40, prompt_lookup_num_tokens=3)
    assert together >= 0.9 * (tally(model)["accepted"] - together) > 20


def test_no_row_gets_further_ahead_than_there_is_room_for_noise(monkeypatch):
    monkeypatch.setattr("hotlap.engine.foresight.MOST_NOISE_BYTES", 3 * (2 * 5 * 4))
    held, of = set(), Noise.of
    monkeypatch.setattr(Noise, "of", lambda noise, *args: (of(noise, *args), held.add(len(noise.columns)))[0])
    model = hotlap.tune(few_words("llama"), backends=["eager"])
    call = prompts(20, 9, vocabulary=5) | SAMPLING | {"max_new_tokens": 60}
    assert streamed(model, 0, **call, prompt_lookup_num_tokens=8) == streamed(few_words("llama"), 0, **call)
    assert max(held) == 3


@pytest.mark.slow
@pytest.mark.usefixtures("replayed")
def test_a_batch_with_drafts_replays_a_graph():
    model = hotlap.tune(few_words("qwen2"), strategy="fused")
    call = prompts(14, 20, 9, 11, 12, vocabulary=5) | {"max_new_tokens": 12}
    assert streamed(model, 0, **call, prompt_lookup_num_tokens=5) == streamed(few_words("qwen2"), 0, **call)
    assert calls(model) == (1, 0) and tally(model)["accepted"]


@pytest.mark.parametrize("pages", [6, 999])
def test_each_request_may_ask_for_it(pages, monkeypatch):
    monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", (DEVICE,))
    stock = few_words("llama")
    model = hotlap.tune(few_words("llama"), backends=["eager"])
    hotlap.generate(model, [[2]] * 2, max_new_tokens=1, prompt_lookup_num_tokens=1)  # It verifies, with room.
    assert tally(model) == {"steps": 0, "drafted": 0, "accepted": 0}
    monkeypatch.setattr(KVCache, "most_bytes", lambda cache: pages * sum(cache.page_bytes))
    model.generate.plan.parts.executor.cache.release()
    kinds = [{}, SAMPLING | {"seed": 3}, {"repetition_penalty": 1.2, "min_new_tokens": 9, "eos_token_id": 1}]
    requests = [
        {"input_ids": prompts(5 + 3 * index, seed=index, vocabulary=5)["input_ids"][0].tolist(), "max_new_tokens": 30}
        | kinds[index % 3]
        for index in range(7)
    ]
    asking = [requests[0] | {"prompt_lookup_num_tokens": None}, *requests[1:]]
    got = hotlap.generate(model, asking, prompt_lookup_num_tokens=4, logprobs=True)
    assert [result.tokens for result in got] == [alone(stock, request) for request in requests]
    plain = hotlap.generate(model, requests, logprobs=True)
    for one, other in zip(got, plain, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
    assert calls(model) == (3, 0) and 0 < tally(model)["accepted"] < tally(model)["drafted"]
    with pytest.raises(hotlap.HotlapError, match="prompt_lookup_num_tokens=0"):
        hotlap.generate(model, [[2]], prompt_lookup_num_tokens=0)


def test_a_stream_drafts_only_while_a_request_asks_for_it():
    stock, model = few_words("llama"), hotlap.tune(few_words("llama"), backends=["eager"])
    plain = {"input_ids": [2, 3, 4] * 3, "max_new_tokens": 20}
    asking = plain | {"prompt_lookup_num_tokens": 3}
    with open_stream(model, None, {}, finished_only=True) as stream:
        for requests in ([asking, plain], [plain], [plain, asking]):
            before, ended = Counter(tally(model)), []
            for request in requests:
                stream.submit(stream.read(request))
                ended += stream.step()
            assert (stream.batcher.engine.drafter is not None) == (asking in requests)
            while stream.num_open:
                ended += stream.step()
            assert [one.tokens for one in ended] == [alone(stock, plain)] * len(requests)
            assert (tally(model)["accepted"] > before["accepted"]) == (asking in requests)


def test_a_recurrent_model_drafts_nothing_for_its_requests():
    model, request = hotlap.tune(tiny("qwen3_5"), backends=["eager"]), {"input_ids": [2, 3] * 4, "max_new_tokens": 6}
    (result,) = hotlap.generate(model, [request], prompt_lookup_num_tokens=3)
    assert result.tokens == alone(tiny("qwen3_5"), request) and (calls(model), tally(model)) == ((1, 0), None)
    assert "the model has recurrent state" in str(hotlap.report(model).to_dict()["notes"])


def test_it_stops_drafting_in_new_text_and_resumes_in_a_copy(monkeypatch):
    monkeypatch.setattr("hotlap.llm.draft_costs.ON_CPU", Prices(layer=1.0, checking=1e5, doubling_tokens=512))
    monkeypatch.setattr("hotlap.llm.draft_costs.EAGER_ON_GPU", Prices(layer=1.0, checking=1e5, doubling_tokens=512))
    model, prompt = hotlap.tune(tiny(), backends=["eager"]), list(range(2, 62))
    script = [*prompt[::-1][1:41], *prompt[:50]]  # Each token is in the prompt, so there is always a guess.
    seen = []

    def forced(ids, scores):
        seen.append(dict(tally(model) or {}))
        return torch.full_like(scores, -torch.inf).index_fill(1, ids.new_tensor([script[ids.shape[1] - 60]]), 0)

    ids = torch.tensor([prompt], device=DEVICE)
    out = model.generate(ids, max_new_tokens=90, logits_processor=[forced], prompt_lookup_num_tokens=4)
    assert out[0, 60:].tolist() == script
    assert 0 < seen[10]["drafted"] == seen[40]["drafted"] and seen[40]["accepted"] == 0
    assert tally(model)["accepted"] >= 25


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=20), st.integers(1, 4))
def test_a_draft_follows_the_latest_of_the_longest_matches(tokens, longest):
    ngrams = Ngrams(longest)
    for token in tokens:
        ngrams.add(token)
    sizes, ends = range(1, longest + 1), range(1, len(tokens))
    matches = [
        (size, end) for size in sizes for end in ends if end >= size and tokens[end - size : end] == tokens[-size:]
    ]
    assert ngrams.draft(3) == ((3 * tokens[max(matches)[1] :])[:3] if matches else [])


def test_verifying_drafts_never_changes_the_model_under_other_threads(monkeypatch):
    model, seen = tiny(dtype=torch.float16), set()
    linear = torch.nn.functional.linear

    def watching(x, *args):
        seen.add((x.dtype, frozenset(weight.dtype for weight in model.parameters())))
        return linear(x, *args)

    monkeypatch.setattr(torch.nn.functional, "linear", watching)
    hotlap.tune(model, backends=["eager"], batch_sizes=[1]).generate(**prompts(6), max_new_tokens=3)
    seen.clear()
    model.generate(**prompts(6), max_new_tokens=3, prompt_lookup_num_tokens=2)
    assert seen == {(dtype, frozenset([torch.float16])) for dtype in (torch.float16, torch.float32)}

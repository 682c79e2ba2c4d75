"""Prompt lookup gives what plain greedy decoding gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache

import hotlap
from hotlap.engine.speculation import Ngrams
from hotlap.hf import compat
from hotlap.layers.decoder import FusedRunner
from tests.models import DEVICE, Collector, calls, logits_of, prompts, reasons, tiny


def tally(model):
    return hotlap.report(model).to_dict()["prompt_lookup"]


def few_words(name, **changes):
    """With so few tokens, many drafts are right and many are wrong."""
    return tiny(name, vocab_size=5, **changes)


@pytest.mark.parametrize(
    ("name", "backend", "quantize"),
    [
        ("phi3", "fused", None),
        ("qwen3", "fused", "int8"),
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


def test_what_stock_does_in_its_own_way_goes_to_stock():
    model = hotlap.tune(tiny(), backends=["eager"])
    model.generate(**prompts(6), max_new_tokens=3, prompt_lookup_num_tokens=2, do_sample=True)
    assert calls(model) == (0, 1) and "with sampling" in reasons(model)
    with pytest.raises(ValueError, match="batch"):
        model.generate(torch.ones(2, 3, dtype=torch.long, device=DEVICE), max_new_tokens=3, prompt_lookup_num_tokens=2)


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
    assert ngrams.draft(3) == (tokens[max(matches)[1] :][:3] if matches else [])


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

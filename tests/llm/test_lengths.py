"""Models that treat a long text in another way than the short ones of tuning."""

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.llama import modeling_llama as llama

import hotlap
from hotlap.hf.forward_runner import ForwardRunner
from tests.models import alone, calls, candidates, logits_of, prompts, reasons, tiny

EAGER_ATTENTION = llama.eager_attention_forward
GPT_NEO = {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 256}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}


def agree(model, twin, new_tokens, **options):
    got, want = (logits_of(one, new_tokens, **options) for one in (model, twin))
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4)


def first_and_last_keys(module, query, key, value, mask, **options):
    hidden = torch.zeros(key.shape[2], device=key.device)
    hidden[4:-160] = -1e9
    return EAGER_ATTENTION(module, query, key, value, hidden + (0 if mask is None else mask), **options)


@pytest.mark.parametrize("way", ["registered", "patched"])
@pytest.mark.parametrize("batch_sizes", [[1], [1, 2]])
def test_an_attention_that_drops_keys_only_in_long_texts(way, batch_sizes, monkeypatch):
    if way == "registered":
        monkeypatch.setitem(AttentionInterface._global_mapping, "sinks", first_and_last_keys)
        monkeypatch.setitem(AttentionMaskInterface._global_mapping, "sinks", eager_mask)
    else:
        monkeypatch.setattr(llama, "eager_attention_forward", first_and_last_keys)
    model, twin = tiny(), tiny()
    for one in (model, twin):
        one.set_attn_implementation("sinks" if way == "registered" else "eager")
    hotlap.tune(model, backends=["fused"], batch_sizes=batch_sizes)
    assert candidates(model)["fused"]["status"] == "unsupported"
    agree(model, twin, 3, **prompts(30))
    assert calls(model) == (1, 0)
    agree(model, twin, 3, **prompts(400, *[300] * (len(batch_sizes) - 1)))
    if len(batch_sizes) == 1:
        assert calls(model) == (2, 0)
    else:  # Stock's first keys are padding, which the engine leaves out.
        assert calls(model) == (1, 1) and "a text of over 128 tokens" in reasons(model)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_gpt_neo_past_its_window(backend):
    model = hotlap.tune(tiny("gpt_neo", **GPT_NEO), strategy=backend)
    agree(model, tiny("gpt_neo", **GPT_NEO), 16, **prompts(250))
    assert calls(model) == (1, 0)


def test_a_runner_that_is_wrong_only_past_a_window_serves_only_shorter_calls(monkeypatch):
    def planted(self, rows, cache, run=ForwardRunner.run_rectangle, **options):
        return run(self, rows, cache, **options).roll(int(len(rows.columns) > 256), -1)

    monkeypatch.setattr(ForwardRunner, "run_rectangle", planted)
    model, twin = hotlap.tune(tiny("gpt_neo", **GPT_NEO), backends=["eager"]), tiny("gpt_neo", **GPT_NEO)
    for new_tokens in (16, 6):
        agree(model, twin, new_tokens, **prompts(250))
        request = {"input_ids": [5, 6] * 125, "max_new_tokens": new_tokens}
        assert hotlap.generate(model, [request])[0].tokens == alone(twin, request)
    assert calls(model) == (2, 2) and "a text of over 256 tokens" in reasons(model)


def test_a_length_that_is_too_long_to_verify_is_left_to_stock():
    model = hotlap.tune(tiny("mistral", sliding_window=50_000, max_position_embeddings=10**6), backends=["eager"])
    for new_tokens in (40_000, 60_000):
        model.generate(**prompts(3), max_new_tokens=new_tokens, eos_token_id=list(range(101)))
    assert calls(model) == (1, 1) and "lower max_new_tokens" in reasons(model)


def test_dynamic_rope_is_fast_until_it_stretches():
    shape = {"max_position_embeddings": 32, "rope_parameters": DYNAMIC}
    model, twin = hotlap.tune(tiny(**shape), backends=["eager"]), tiny(**shape)
    for length, use_cache in [(28, True), (6, True), (28, False), (6, False)]:
        agree(model, twin, 16, **prompts(length), use_cache=use_cache)
    assert calls(model) == (2, 2) and "dynamic rope" in reasons(model)


def test_a_model_that_sees_later_tokens_needs_stock_without_a_cache(monkeypatch):
    def unmasked(module, query, key, value, mask, **options):
        # The first queries also see later keys, but only in a text that tuning does not try.
        return EAGER_ATTENTION(module, query, key, value, None if query.shape[2] == 17 else mask, **options)

    monkeypatch.setattr(llama, "eager_attention_forward", unmasked)
    model, twin = tiny(), tiny()
    for one in (model, twin):
        one.set_attn_implementation("eager")
    agree(hotlap.tune(model, backends=["eager"], batch_sizes=[1]), twin, 3, **prompts(16), use_cache=False)
    assert calls(model) == (0, 1) and "use_cache=False" in reasons(model)

"""Models and calls for which it matters where a token lies in the rectangle or in the cache."""

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, LlamaForCausalLM

import hotlap
from hotlap.engine.kv_cache import KVCache
from hotlap.engine.scheduler import Policy
from hotlap.hf import compat
from hotlap.llm.reference_run import ignores_padding
from tests.models import alone, calls, logits_of, prompts, reasons, tiny

BART = {"d_model": 48, "decoder_layers": 2, "decoder_attention_heads": 4, "forced_eos_token_id": None}
LLAMA4 = {"floor_scale": 30, "head_dim": 12, "moe_layers": [], "intermediate_size_mlp": 72, "no_rope_layer_interval": 1}
LONG_ROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 6, "long_factor": [5.0] * 6,
    "original_max_position_embeddings": 48,
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "shape", "backend"),
    [("bart", BART, "eager"), ("llama4_text", LLAMA4, "eager"), ("bart", BART, "inductor")],
    ids=["bart", "llama4", "bart-traced"],
)
def test_padding_that_changes_a_models_results_is_kept(name, shape, backend, monkeypatch):
    monkeypatch.setattr("hotlap.llm.backends.compile_by_layer", lambda module: module.forward)
    monkeypatch.setattr("hotlap.llm.backends.start_cpp_compiler", lambda: None)
    stock, batch = tiny(name, **shape), prompts(70, 6, 33)
    model = hotlap.tune(tiny(name, **shape), strategy=backend)
    torch.testing.assert_close(logits_of(model, **batch), logits_of(stock, **batch), rtol=1e-4, atol=1e-4)
    requests = [{"input_ids": [5, 6] * count, "max_new_tokens": 3, "logprobs": True} for count in (35, 3)]
    together = hotlap.generate(model, requests)[1].logprobs
    assert together == pytest.approx(hotlap.generate(model, requests[1:])[0].logprobs, abs=1e-5)
    assert calls(model) == (3, 0)


def test_a_model_that_takes_its_rotations_from_the_caches_length_keeps_its_padding():
    class Counting(LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, past_key_values=None, use_cache=None, **options):
            cache = {compat.cache_argument(stock): past_key_values or options.pop("cache", None)}
            return super().forward(input_ids, attention_mask, **cache, use_cache=use_cache)

    stock, model, batch = tiny(), tiny(), prompts(120, 6)
    model.__class__ = Counting
    assert ignores_padding(stock) and ignores_padding(tiny("bloom")) and not ignores_padding(model)
    hotlap.tune(model, backends=["eager"])
    torch.testing.assert_close(logits_of(model, **batch), logits_of(stock, **batch), rtol=1e-3, atol=1e-3)
    assert calls(model) == (1, 0)


def test_what_a_passed_cache_has_dropped_is_never_read(monkeypatch):
    def second_turn(model):
        cache = {compat.cache_argument(model): DynamicCache(config=model.config)}
        model(batch["input_ids"][:, :50], **cache)
        return logits_of(model, **batch, **cache)

    batch = prompts(60)
    model = hotlap.tune(tiny("mistral"), backends=["eager"])
    pool = KVCache._pool
    monkeypatch.setattr(KVCache, "_pool", lambda *args: pool(*args).fill_(torch.nan))
    torch.testing.assert_close(second_turn(model), second_turn(tiny("mistral")), rtol=1e-4, atol=1e-4)
    assert calls(model) == (1, 0)


def test_rows_that_end_at_the_long_rope_switch_hand_their_cache_back(monkeypatch):
    monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", ("cuda", "cpu"))
    shape = {"rope_parameters": dict(LONG_ROPE), "original_max_position_embeddings": 48, "sliding_window": None}
    model = hotlap.tune(tiny("phi3", **shape), backends=["eager"])
    model.generate.plan.parts.policy = Policy(max_tokens=60)
    options = {"max_new_tokens": 5, "eos_token_id": list(range(101)), "return_dict_in_generate": True}
    out = model.generate(**prompts(48, 48, 48), **options)
    assert (compat.cache_in(out).get_seq_length(), calls(model)) == (48, (1, 0))


def test_only_phi_is_computed_again_at_the_long_rope_switch():
    model = hotlap.tune(tiny(rope_parameters=dict(LONG_ROPE)), backends=["eager"])
    for new_tokens in (4, 14):
        request = {"input_ids": list(range(2, 47)), "max_new_tokens": new_tokens}
        assert hotlap.generate(model, [request])[0].tokens == alone(tiny(rope_parameters=dict(LONG_ROPE)), request)
    assert calls(model) == (1, 1) and "long-rope switch" in reasons(model)


def test_generate_batch_needs_no_limit_and_cuts_none_short(monkeypatch):
    model = hotlap.tune(tiny(max_position_embeddings=2**30), backends=["eager"])
    (result,) = model.generate_batch([[5]], GenerationConfig(eos_token_id=list(range(101)))).values()
    assert (len(result.generated_tokens), calls(model)) == (1, (1, 0))

    model = hotlap.tune(tiny(max_position_embeddings=40), backends=["eager"])
    monkeypatch.setattr(type(model), "generate_batch", lambda *_: "stock's")
    assert model.generate_batch([[5] * 35], GenerationConfig(max_new_tokens=20)) == "stock's"
    assert "last position" in reasons(model)

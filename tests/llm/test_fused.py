"""The fused step through whole small models, against stock transformers."""

import dataclasses

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import DynamicCache

import hotlap
from hotlap.hf import compat
from hotlap.kernels.embed import Rope
from hotlap.layers import attention
from tests.llm.bugs import in_each, in_heads, plant
from tests.models import calls, candidates, decode_graph, logits_of, prompts, reasons, tiny, winners


@pytest.mark.parametrize("name", ["llama3", "qwen2"])
def test_it_gives_stocks_tokens(name):
    """The differential tests have every family."""
    model, batches = tiny(name), [prompts(9), prompts(1, 12, 5)]
    want = [model.generate(**batch, max_new_tokens=4) for batch in batches]
    hotlap.tune(model, strategy="fused")
    for batch, tokens in zip(batches, want, strict=True):
        assert torch.equal(model.generate(**batch, max_new_tokens=4), tokens)
    assert (winners(model), calls(model)) == (["fused", "fused"], (2, 0))


def test_prefill_takes_chunks_embeddings_and_an_earlier_turn():
    model, stock, batch = hotlap.tune(tiny("mistral"), strategy="fused"), tiny("mistral"), prompts(23, 4)
    parts = model.generate.plan.parts
    parts.policy = dataclasses.replace(parts.policy, max_tokens=10)

    def three_calls(model):
        embedded = {"inputs_embeds": model.model.embed_tokens(batch["input_ids"]).detach()}
        cache = {compat.cache_argument(model): DynamicCache(config=model.config)}
        found = [logits_of(model, 2, **embedded, attention_mask=batch["attention_mask"])]
        found.append(logits_of(model, 1, **batch, **cache))
        return [*found, logits_of(model, 2, **{k: torch.cat([v, v[:, -3:]], 1) for k, v in batch.items()}, **cache)]

    torch.testing.assert_close(three_calls(model), three_calls(stock), rtol=1e-4, atol=1e-4)
    assert (winners(model), calls(model)) == (["fused", "fused"], (3, 0))


def test_what_an_earlier_call_left_in_the_cache_is_never_read():
    model, batch = hotlap.tune(tiny("phi3"), strategy="fused"), prompts(5, 14)
    want = logits_of(model, **batch)
    cache = model.generate.plan.parts.executor.cache
    for pool in (*cache.keys, *cache.values):
        pool.fill_(torch.nan)
    assert torch.equal(logits_of(model, **batch), want) and cache.keys[0].isnan().any()


def test_a_wrong_prefill_loses_to_eager(monkeypatch):
    def without_window(qkv, rotation, pages, heads, *args, attend=attention.varlen_attention, **options):
        attend(qkv, rotation, pages, dataclasses.replace(heads, window=None), *args, **options)

    monkeypatch.setattr(attention, "varlen_attention", without_window)
    monkeypatch.setattr("hotlap.engine.executor.CAPTURES_ON", ())
    model = hotlap.tune(tiny("phi3"), strategy="fused", batch_sizes=[1])
    assert winners(model) == ["eager", "fused"]
    assert hotlap.report(model).to_dict()["graphs"][0]["candidates"][1]["status"] == "wrong"


def test_float16_is_as_close_to_float32_as_stock_is():
    candidate = candidates(hotlap.tune(tiny("phi3", torch.float16), strategy="fused"))["fused"]
    assert 1e-4 < candidate["error"] <= candidate["allowed_error"] < 0.03


BUGS = {
    "window": in_heads(window=lambda window: window - 1),
    "scale": in_heads(scale=lambda scale: scale * 1.1),
    "rotation": in_each(Rope, scaling=1.1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("bug", [*BUGS, "another row's pages"])
def test_a_planted_bug_never_wins(monkeypatch, bug, dtype):
    def with_first_table(qkv, rotation, pages, *args, attend=attention.decode_attention, **options):
        table_start = pages.table_start[:1].repeat(len(pages.table_start))
        attend(qkv, rotation, pages._replace(table_start=table_start), *args, **options)

    if bug in BUGS:
        plant(monkeypatch, BUGS[bug])
    else:
        monkeypatch.setattr(attention, "decode_attention", with_first_table)
    model = hotlap.tune(tiny("phi3", dtype), backends=["fused"])
    assert (candidates(model)["fused"]["status"], decode_graph(model)["winner"]) == ("wrong", "eager")


def _with_adapted_experts(model):
    return get_peft_model(model, LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])).eval()


def _with_own_layer(model):
    model.model.layers[1].mlp.down_proj.__class__ = type("Mine", (nn.Linear,), {})
    return model


def _with_learnt_multiplier(model):
    model.model.layers[0].residual_multiplier = nn.Parameter(torch.tensor(0.6, device=model.device))
    return model


def _with_reversed_layers(model):
    model.model.layers = model.model.layers[::-1]
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny("opt"), "model type opt"),
        (lambda: tiny(hidden_act="relu"), "ReLU"),
        (lambda: tiny("olmoe", clip_qkv=1.0), "clip_qkv"),
        (lambda: _with_adapted_experts(tiny("mixtral")), "merge_and_unload"),
        (lambda: tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}), "dynamic"),
        (lambda: _with_own_layer(tiny()), "down_proj, a Mine"),
        (lambda: get_peft_model(tiny(), LoraConfig(lora_bias=True)).eval(), "not plain LoRA"),
        (lambda: _with_learnt_multiplier(tiny("granite")), "is a tensor"),
        (lambda: _with_reversed_layers(tiny()), "layer_idx"),
    ],
)
def test_what_it_does_not_know_rules_it_out(make, reason):
    candidate = candidates(hotlap.tune(make(), backends=["fused"]))["fused"]
    assert candidate["status"] == "unsupported" and reason in candidate["reason"]


def test_long_rope_switches_like_a_full_forward_pass():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 3, "long_factor": [3.0, 5.0, 9.0]}
    shape = {"original_max_position_embeddings": 16, "sliding_window": None, "partial_rotary_factor": 0.5}
    model = tiny("phi3", rope_parameters=rope, **shape)
    want = ids = prompts(13)["input_ids"]
    for _ in range(7):
        want = torch.cat([want, model(want).logits[:, -1:].argmax(-1)], 1)
    hotlap.tune(model, strategy="fused", batch_sizes=[1])
    assert torch.equal(model.generate(ids, max_new_tokens=7), want)
    runners = model.generate.plan.runners
    assert torch.equal(model.generate(ids, max_new_tokens=2), want[:, :15])
    assert calls(model) == (2, 0) and model.generate.plan.runners is runners


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_adapters_can_be_switched_disabled_and_merged_after_tuning(name):
    def adapted():
        first = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        model = get_peft_model(tiny(name, num_hidden_layers=1), first)
        model.add_adapter("other", LoraConfig(r=3, target_modules=["v_proj", "o_proj"], init_lora_weights=False))
        return model.eval()

    def logits(model):
        def run():
            options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
            return model.generate(**prompts(6), **options).logits[1]

        found = [run()]
        with model.disable_adapter():
            found.append(run())
        model.set_adapter("other")
        found.append(run())
        model.merge_adapter()
        return torch.stack([*found, run()])

    want, model = logits(adapted()), hotlap.tune(adapted(), strategy="fused")
    assert not torch.allclose(want[0], want[1], atol=0.01) and not torch.allclose(want[1], want[2], atol=0.01)
    torch.testing.assert_close(logits(model), want, rtol=1e-4, atol=1e-4)
    assert calls(model) == (4, 0), reasons(model)


def test_the_next_call_uses_new_weights():
    model, stock, batch = hotlap.tune(tiny("phi3"), strategy="fused", batch_sizes=[1]), tiny("phi3"), prompts(5)

    def train(model):
        model(**batch, labels=batch["input_ids"]).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    def resize(model):
        torch.manual_seed(0)
        model.resize_token_embeddings(111, mean_resizing=False)

    changes = [
        lambda model: None,
        train,
        lambda model: model.load_state_dict(tiny("phi3", seed=1).state_dict()),
        lambda model: model.load_state_dict(tiny("phi3", seed=2).state_dict(), assign=True),
        resize,
        lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.data[:80]),
    ]
    for change in changes:
        change(model), change(stock)
        options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
        got, want = (one.generate(**batch, **options).logits for one in (model, stock))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert calls(model) == (len(changes), 0)


def test_an_adapter_that_is_loaded_after_tuning_is_verified_and_fast(monkeypatch):
    def logits(model, **lora):
        torch.manual_seed(0)
        adapted = get_peft_model(model, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **lora))
        options = prompts(4) | {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
        return adapted.generate(**options).logits, adapted.merge_and_unload().generate(**options).logits

    model, stock = hotlap.tune(tiny(num_hidden_layers=1), strategy="fused", batch_sizes=[1]), tiny(num_hidden_layers=1)
    torch.testing.assert_close(logits(model), logits(stock), rtol=1e-4, atol=1e-4)
    assert calls(model) == (2, 0), reasons(model)

    monkeypatch.setattr("hotlap.models.lora.active_name", lambda layer: None)  # a planted bug
    torch.testing.assert_close(logits(model), logits(stock), rtol=1e-4, atol=1e-4)
    assert calls(model) == (3, 1) and "allowed" in reasons(model)

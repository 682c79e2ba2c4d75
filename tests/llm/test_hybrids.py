"""Models with recurrent layers. The differential tests show that they give stock's tokens."""

import copy
import sys
import types

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DynamicCache
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

import hotlap
from hotlap.engine.kv_cache import KVCache
from hotlap.hf import compat
from hotlap.hf.caches import cache_spec_of
from hotlap.kernels.delta_net import States
from hotlap.layers import delta_net
from tests.models import alone, calls, candidates, logits_of, prompts, reasons, tiny, winners

CLOSE = {"rtol": 2e-4, "atol": 2e-4}
BACKENDS = ["eager", pytest.param("fused", marks=pytest.mark.slow)]


def tuned(model, backend, **options):
    hotlap.tune(model, strategy=backend, **options)
    assert winners(model)[1] == backend
    return model


def held_by(cache):
    return [compat.states_of(layer) for layer in cache.layers if compat.is_recurrent(layer)], int(
        cache.get_seq_length()
    )


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("lengths", [(9,), (6, 2)])
def test_a_cache_goes_back_and_forth_between_turns(monkeypatch, backend, lengths):
    """The first turn ends with an EOS, by when the next step has run ahead."""
    monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", ("cuda", "cpu"))
    stock = tiny("qwen3_5")
    model, batch = tuned(copy.deepcopy(stock), backend), prompts(*lengths)
    eos = stock.generate(**batch, max_new_tokens=3)[:, -1].tolist()

    def two_turns(first, second):
        cache = {compat.cache_argument(stock): DynamicCache(config=stock.config)}
        ids = first.generate(**batch, **cache, max_new_tokens=9, eos_token_id=eos)
        after_one = copy.deepcopy(held_by(*cache.values()))
        ids = torch.cat([ids, ids[:, -2:]], 1)
        mask = torch.nn.functional.pad(batch["attention_mask"], (0, ids.shape[1] - max(lengths)), value=1)
        return after_one, logits_of(second, input_ids=ids, attention_mask=mask, **cache), held_by(*cache.values())

    want = two_turns(stock, stock)
    assert want[0][1] <= max(lengths) + 2
    for first, second in ((model, stock), (stock, model)):
        torch.testing.assert_close(two_turns(first, second), want, **CLOSE)
    assert calls(model) == (2, 0), reasons(model)


def test_a_row_whose_cache_is_all_padding_starts_from_nothing():
    stock, batch = tiny("qwen3_5"), prompts(9, 3)

    def continued(model):
        cache = {compat.cache_argument(stock): DynamicCache(config=stock.config)}
        with torch.no_grad():
            stock(**{name: columns[:, :4] for name, columns in batch.items()}, **cache)
        return logits_of(model, **batch, **cache)

    model = tuned(copy.deepcopy(stock), "eager")
    torch.testing.assert_close(continued(model), continued(stock), **CLOSE)
    assert calls(model) == (1, 0)


def one_after_another(model):
    """Each request takes the pages of the one before it."""
    requests = [{"input_ids": [7 + index] * 3, "max_new_tokens": 4} for index in range(3)]
    return [one.tokens for one in hotlap.generate(model, requests)], [alone(tiny("qwen3_5"), one) for one in requests]


@pytest.mark.slow
def test_a_state_that_is_not_reset_between_requests_shows(monkeypatch):
    model = tuned(tiny("qwen3_5"), "fused", batch_sizes=[1])
    got, want = one_after_another(model)
    assert got == want
    monkeypatch.setattr(delta_net, "States", lambda *fields: States(*fields[:3], fields[3] + (fields[3] > 0)))
    model.generate.plan.parts.executor.drop_graphs()
    got, want = one_after_another(model)
    assert got != want and calls(model) == (2, 0)


@pytest.mark.slow
def test_a_state_that_is_not_handed_on_never_wins(monkeypatch):
    step = delta_net.delta_step

    def from_nothing(qkvz, ba, states, *others, **options):
        step(qkvz, ba, states._replace(seq_lens=states.seq_lens.clamp(max=1)), *others, **options)

    monkeypatch.setattr(delta_net, "delta_step", from_nothing)
    model = hotlap.tune(tiny("qwen3_5"), backends=["fused"], batch_sizes=[1])
    assert (candidates(model)["fused"]["status"], winners(model)[1]) == ("wrong", "eager")


def test_requests_take_turns_when_their_states_do_not_fit(monkeypatch):
    stock = tiny("qwen3_5")
    model = tuned(copy.deepcopy(stock), "eager")
    cache = model.generate.plan.parts.executor.cache
    room = 9 * cache.page_bytes[0] + 5 * cache.page_bytes[1]
    monkeypatch.setattr(KVCache, "most_bytes", lambda cache: room)
    requests = [{"input_ids": [5] * 20 + [index], "max_new_tokens": 30} for index in range(6)]
    assert [one.tokens for one in hotlap.generate(model, requests)] == [alone(stock, one) for one in requests]
    assert cache.nbytes <= room and calls(model) == (1, 0)


def test_the_limit_counts_the_state_once():
    spec = cache_spec_of(tiny("qwen3_5"))
    state = 4 * (2 * 12 * 20 + (2 * 12 + 2 * 20) * 4)
    assert [spec.bytes_read(tokens) for tokens in (0, 10)] == [state, state + 10 * 4 * 2 * 2 * 32]


def test_prompt_lookup_gives_plain_generations_tokens():
    stock = tiny("qwen3_5")
    model, ids = tuned(copy.deepcopy(stock), "eager"), prompts(4)["input_ids"].repeat(1, 3)
    got = model.generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=3)
    assert torch.equal(got, stock.generate(ids, max_new_tokens=12)) and calls(model) == (1, 0)


def test_a_compiler_is_not_tried():
    model = hotlap.tune(tiny("qwen3_5"), backends=["inductor"])
    assert "recurrent states" in candidates(model)["inductor"]["reason"] and winners(model) == ["eager", "eager"]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_head": 24, "mamba_d_state": 8}),
    ],
)
def test_other_hybrids_keep_stocks_results(kind, shape):
    model, stock, batch = hotlap.tune(tiny(kind, **shape)), tiny(kind, **shape), prompts(7, 3)
    assert torch.equal(logits_of(model, **batch), logits_of(stock, **batch))
    assert calls(model) == (0, 1) and "other state" in reasons(model)


@pytest.mark.slow
def test_adapters_quantisation_and_a_saved_file(tmp_path):
    def adapted():
        config = LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear", task_type="CAUSAL_LM")
        return get_peft_model(tiny("qwen3_5"), config).eval()

    hotlap.save(tuned(adapted(), "fused"), tmp_path / "model.hotlap")
    model, batch = hotlap.load(adapted(), tmp_path / "model.hotlap"), prompts(5, 2)
    torch.testing.assert_close(logits_of(model, **batch), logits_of(adapted(), **batch), **CLOSE)
    assert (winners(model)[1], calls(model)) == ("fused", (1, 0))
    quantized = tuned(tiny("qwen3_next"), "fused", quantize="int8", batch_sizes=[1])
    assert 1e-3 < hotlap.report(quantized).to_dict()["quantization"]["logit_change"] < 0.3


@pytest.mark.parametrize(("package", "is_fused"), [("causal_conv1d", True), ("another_package", False)])
def test_the_kernel_packages_that_transformers_calls_do_not_rule_fused_out(monkeypatch, package, is_fused):
    installed = types.ModuleType(package)
    installed.__file__ = f"/site-packages/{package}/__init__.py"
    installed.original = modeling_qwen3_5.causal_conv1d_update
    exec("def causal_conv1d_update(*args):\n    return original(*args)", vars(installed))
    monkeypatch.setitem(sys.modules, package, installed)
    choose = use_kernel_func_from_hub_with_fallback("causal_conv1d_update", package)
    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_update", choose(installed.original))
    model = hotlap.tune(tiny("qwen3_5"), backends=["fused"], batch_sizes=[1])
    assert (candidates(model)["fused"]["status"] in ("won", "passed")) == is_fused

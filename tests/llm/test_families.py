"""What is particular to each fused family. The differential tests show that each gives stock's tokens."""

import copy
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache

import hotlap
from hotlap.hf import compat
from hotlap.kernels.activation import IDENTITY, Activation
from hotlap.kernels.delta_net import DeltaHeads
from hotlap.kernels.embed import Embedding
from hotlap.kernels.experts import Stack
from hotlap.kernels.linear import Epilogue
from hotlap.kernels.norm import Norm
from hotlap.kernels.paged import Layout
from hotlap.kernels.routing import Routing
from hotlap.layers.attention import ONLY_ROPE, Attention
from hotlap.layers.layer_inputs import AddLayerInput
from hotlap.layers.mlp import MLP
from hotlap.layers.moe import MoE
from hotlap.layers.rescale import Rescale
from hotlap.models.registry import FAMILIES, WITH_IMAGES
from tests.llm.bugs import in_each, in_heads, plant
from tests.models import (
    DEVICE,
    FUSED,
    SHAPES,
    alone,
    calls,
    candidates,
    logits_of,
    prompts,
    reasons,
    sharpen,
    tiny,
    winners,
)

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def fused(model, **options):
    hotlap.tune(model, strategy="fused", **{"batch_sizes": [1]} | options)
    assert winners(model) == ["fused", "fused"]
    return model


def test_every_family_is_in_the_differential_tests():
    assert {SHAPES[name][0] for name in FUSED} == set(FAMILIES)


def test_the_docs_table_of_models_is_true():
    page = (Path(__file__).parents[2] / "docs" / "language-models.md").read_text()
    rows = [line.split("|") for line in page.split("| Family |")[1].split("\n\n")[0].splitlines()[2:]]
    paths = {kind: row[3].strip() for row in rows for kind in re.findall(r"`(\w+)`", row[2])}
    assert {kind for kind, path in paths.items() if path == "`fused`"} == {*FAMILIES, *WITH_IMAGES}
    for kind in paths.keys() - {*FAMILIES, *WITH_IMAGES}:
        model = hotlap.tune(tiny(kind), backends=["fused"], batch_sizes=[1])
        model.generate(**prompts(3), max_new_tokens=1)
        assert calls(model) == ((0, 1) if paths[kind] == "stock" else (1, 0))
        assert "fused" not in winners(model)


@pytest.mark.slow
def test_gpt_oss_as_it_is_loaded_in_float16(tmp_path):
    tiny("gpt_oss").save_pretrained(tmp_path)
    model = hotlap.from_pretrained(tmp_path, dtype=torch.float16).to(DEVICE)
    assert model.model.norm.weight.dtype == torch.float32
    fused(model)


def swapping(old, new):
    return lambda value: new if value == old else value


BUGS = {
    "gemma: no offset": in_each(Norm, offset=0.0),
    "gemma: unscaled embeddings": in_each(Embedding, scale=None),
    "gemma: SiLU": in_each(Activation, name=swapping("gelu_tanh", "silu")),
    "gemma2: uncapped scores": in_heads(soft_cap=None),
    "gemma2: uncapped logits": in_each(Epilogue, activation=swapping(Activation("soft_cap", 3.0), IDENTITY)),
    "gemma2: no post-norm": in_each(MLP, post_norm=None),
    "gemma3: one rope": in_each(Attention, rope="full_attention"),
    "gemma4: raw values": in_heads(norms_values=False),
    "gemma4: no layer scalar": in_each(Rescale, factor=torch.ones_like),
    "gemma4-shared: another layer's input": in_each(AddLayerInput, layer=0),
    "ministral: a window everywhere": in_heads(window=6),
    "ministral3: queries that don't grow": in_heads(growth=(0.0, 1)),
    "smollm3: a rope everywhere": in_each(Attention, rope=ONLY_ROPE),
    "granite: unscaled residuals": in_each(Epilogue, scale=swapping(0.6, 1.0)),
    "granite: unscaled embeddings": in_each(Embedding, multiplier=1.0),
    "olmo2: raw queries": in_each(Attention, qk_norms=None),
    "olmo3: no post-norm": in_each(Attention, post_norm=None),
    "glm: rope by halves": in_heads(interleaved=False),
    "glm4: no post-norm": in_each(MLP, post_norm=None),
    "gpt2: late positions": in_each(Embedding, positions=lambda table: table[1:]),
    "gpt2: norms that keep the mean": in_each(Norm, centered=False),
    "gpt_neox: stacked heads": in_heads(layout=Layout.STACKED),
    "mixtral: one expert": in_each(Routing, top_k=1),
    "qwen2_moe: no shared expert": in_each(MoE, shared=None),
    "qwen3_moe: weights that don't add up": in_each(Routing, renormalize=False),
    "qwen3_5: a state that never decays": in_each(DeltaHeads, log_rates=lambda rates: rates - 99),
    "qwen3_5: no bias on the decay": in_each(DeltaHeads, rate_biases=torch.zeros_like),
    "qwen3_5: a mirrored convolution": in_each(DeltaHeads, convolution=lambda weight: weight.flip(2)),
    "qwen3_5_moe: no shared expert": in_each(MoE, shared=None),
    "qwen3_next: stacked projections": in_each(DeltaHeads, by_key_head=False),
    "olmoe: weights that add up": in_each(Routing, renormalize=True),
    "gpt_oss: no sinks": in_heads(sinks=None),
    # transformers 5.17 clamps at 7 whatever the config says, which a tiny model never reaches.
    "gpt_oss: another clamp": in_each(Activation, limit=lambda limit: limit and 0.7),
    "gpt_oss: no biases": in_each(Stack, bias=None),
    "gemma4-moe: unscaled experts": in_each(Routing, scale=None),
    "gpt_neox: the other GELU": in_each(Activation, name=swapping("gelu", "gelu_tanh")),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_never_wins(monkeypatch, bug):
    plant(monkeypatch, BUGS[bug])
    model = hotlap.tune(tiny(bug.split(":")[0]), backends=["fused"], batch_sizes=[1])
    assert (candidates(model)["fused"]["status"], winners(model)) == ("wrong", ["eager", "eager"])


def test_planting_nothing_does_no_harm(monkeypatch):
    plant(monkeypatch, in_each(Norm))
    fused(tiny("gemma4"))


def test_layers_that_share_keys_continue_a_callers_cache_and_need_tokens():
    model, stock, batch = fused(tiny("gemma4-shared")), tiny("gemma4-shared"), prompts(9)

    def two_turns(model):
        cache = {compat.cache_argument(model): DynamicCache(config=model.config)}
        first = logits_of(model, 1, **batch, **cache)
        return first, logits_of(model, 2, **{k: torch.cat([v, v[:, -3:]], 1) for k, v in batch.items()}, **cache)

    def embedded(model):
        return logits_of(model, inputs_embeds=model.get_input_embeddings()(batch["input_ids"]).detach())

    torch.testing.assert_close(two_turns(model), two_turns(stock), **CLOSE)
    assert torch.equal(embedded(model), embedded(stock))
    assert calls(model) == (2, 1) and "pass input_ids" in reasons(model)


def test_a_call_past_a_table_of_positions_is_left_to_stock():
    model, stock = fused(tiny("gpt2", max_position_embeddings=32)), tiny("gpt2", max_position_embeddings=32)
    ids = prompts(30)["input_ids"]
    want = stock.generate(ids, max_new_tokens=3)
    assert torch.equal(model.generate(ids, max_new_tokens=3), want) and calls(model) == (1, 0)
    assert torch.equal(model.generate(ids, max_new_tokens=4, eos_token_id=int(want[0, 30])), want[:, :31])
    assert calls(model) == (1, 1) and "32 positions" in reasons(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "text", "tokens"),
    [
        ("gemma3", "gemma3", {"image_token_id": 100}),
        ("gemma4", "gemma4-shared", {"image_token_id": 100, "video_token_id": 99, "audio_token_id": 98}),
        ("mistral3", "ministral3", {"image_token_id": 100}),
    ],
)
def test_text_takes_the_fast_path_in_a_model_with_images(kind, text, tokens):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 32, "patch_size": 2} | ({"model_type": "pixtral"} if kind == "mistral3" else {})
    config = AutoConfig.for_model(kind, text_config=tiny(text).config, vision_config=vision, **tokens)
    stock = sharpen(AutoModelForImageTextToText.from_config(config)).eval().to(DEVICE)
    model, batch = fused(copy.deepcopy(stock)), prompts(9)
    batch["input_ids"][0, 3:6] = torch.tensor([98, 99, 100])
    torch.testing.assert_close(logits_of(model, **batch), logits_of(stock, **batch), **CLOSE)
    assert calls(model) == (1, 0), reasons(model)


UNLIKE_LLAMA = ["gpt2", "gpt_neox", "granite", "gemma4-shared", "gemma4-moe", "qwen2_moe", "gpt_oss"]


@pytest.mark.slow
@pytest.mark.parametrize("name", UNLIKE_LLAMA)
def test_adapters_lookup_requests_and_a_saved_file(name, tmp_path):
    def adapted():
        options = {"target_modules": "all-linear", "fan_in_fan_out": name == "gpt2", "task_type": "CAUSAL_LM"}
        if name in ("qwen2_moe", "gpt_oss"):  # PEFT may count experts and routers among the linear layers.
            options["target_modules"] = ["q_proj", "k_proj", "v_proj", "o_proj"]
        return get_peft_model(tiny(name), LoraConfig(r=2, init_lora_weights=False, **options)).eval()

    hotlap.save(fused(adapted(), batch_sizes=[1, 2]), tmp_path / "model.hotlap")
    model, stock = hotlap.load(adapted(), tmp_path / "model.hotlap"), adapted()
    call = {"input_ids": prompts(4)["input_ids"].repeat(1, 3), "max_new_tokens": 3}
    assert torch.equal(model.generate(**call, prompt_lookup_num_tokens=2), stock.generate(**call))
    requests = [{"input_ids": ids, "max_new_tokens": 2, "do_sample": True, "seed": 1} for ids in ([5, 6, 7], [8])]
    assert [one.tokens for one in hotlap.generate(model, requests)] == [alone(stock, one) for one in requests]
    assert (winners(model), calls(model)) == (["fused", "fused"], (2, 0)), reasons(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", UNLIKE_LLAMA)
def test_it_can_be_quantised(name):
    model = fused(tiny(name), quantize="int8", batch_sizes=[1, 2])
    assert 1e-3 < hotlap.report(model).to_dict()["quantization"]["logit_change"] < 0.3


@pytest.mark.slow
def test_quantised_experts_can_be_compiled():
    model = hotlap.tune(tiny("mixtral"), quantize="int8", strategy="inductor", batch_sizes=[1])
    quantized_bytes = hotlap.report(model).to_dict()["quantization"]["weight_bytes"]
    assert winners(model)[1] == "inductor" and quantized_bytes < sum(one.nbytes for one in model.parameters()) / 3

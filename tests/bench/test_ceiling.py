from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hotlap.bench.ceiling import ceiling
from hotlap.bench.spec import Lengths
from hotlap.bench.workloads import LENGTHS
from hotlap.engine.kv_cache import CacheSpec, Paged
from hotlap.hf.caches import cache_spec_of
from hotlap.llm.quantize import Quantized
from hotlap.llm.roofline import Weights, as_read, fastest_step, weight_bytes
from tests.llm.mixtures import mixture
from tests.models import BASE, tiny

SHAPES = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize(
    ("shape", "name", "expected"),
    [("qwen3-0.6b", "ragged", 26_800), ("llama-3.1-8b", "ragged", 10_950), ("llama-3.1-8b", "many", 28_900)],
)
def test_the_ceilings_of_an_h100(shape, name, expected):
    config = AutoConfig.from_pretrained(SHAPES / shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    found = ceiling(LENGTHS[name], Weights.of(model), lambda tokens: tokens * per_token, 3.166e12, 790e12)
    assert found == pytest.approx(expected, rel=0.005)


def test_a_small_case_by_hand():
    weights = Weights(head=10, dense=40, experts=0, routed=1.0, dense_bytes=100, expert_bytes=0)
    prefill = 2 * (7 * 40 + 2 * 10) / 150
    steps = 2 * 2 * 50 / 150 + 100 / 100  # Two rows are bound by arithmetic, and one by reading.
    cache = (4 + 5 + 5) / 100
    found = ceiling([Lengths(3, 3), Lengths(4, 2)], weights, lambda tokens: tokens, 100, 150)
    assert found == pytest.approx(5 / (prefill + steps + cache))


def test_a_token_pays_only_for_its_own_experts():
    weights = Weights.of(tiny("mixtral"))
    assert (weights.experts, weights.routed) == (2 * 3 * 3 * 48 * 72, 2 / 3)
    assert weights.flops(1, 0) == pytest.approx(2 * (weights.dense + 2 * 2 * 3 * 48 * 72))
    assert weights.bytes_read(1000) - weights.bytes_read(1) == pytest.approx(4 * weights.experts / 3)


@pytest.mark.parametrize(
    ("shape", "expected"), [("gemma-3-4b", 403), ("qwen3-30b-a3b", 515), ("gemma-4-26b-a4b", 406), ("gpt-oss-20b", 438)]
)
def test_the_limits_of_an_h100_for_one_request(monkeypatch, shape, expected):
    monkeypatch.setattr("hotlap.llm.roofline.read_bandwidth", lambda _: 3.166e12)
    config = AutoConfig.from_pretrained(SHAPES / shape)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert 1 / fastest_step(model, spec_without_weights(model), 1, 128 + 512) == pytest.approx(expected, rel=0.005)


def spec_without_weights(model):
    layers = []
    for layer in model.model.layers:
        attention = layer.self_attn
        entry = attention.k_proj.out_features // attention.head_dim, attention.head_dim
        layers.append(Paged(*entry, *entry, attention.sliding_window))
    return CacheSpec(tuple(layers), model.dtype, model.device)


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss", "gemma4_text"])
def test_a_step_reads_the_distinct_experts_of_its_tokens(name):
    model = mixture(name)
    stacks = [weight for path, weight in model.named_parameters() if ".experts." in path]
    one_expert = sum(weight[0].nbytes for weight in stacks)
    scores = torch.rand(4000, 5, len(stacks[0]), generator=torch.Generator().manual_seed(0))
    distinct = torch.zeros(4000, len(stacks[0])).scatter(1, scores.topk(4).indices.flatten(1), 1.0).sum(1).mean()
    others = weight_bytes(model) - sum(weight.nbytes for weight in stacks)
    assert Weights.of(model).bytes_read(1) - others == pytest.approx(4 * one_expert)
    assert Weights.of(model).bytes_read(5) - others == pytest.approx(distinct.item() * one_expert, rel=0.01)


def test_a_text_step_does_not_read_the_vision_tower():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = BASE | {"head_dim": 16}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma3", text_config=text, vision_config=vision))
    assert Weights.of(model) == Weights.of(tiny("gemma3_text", head_dim=16))


def test_layers_that_share_keys_read_them_too():
    kinds = ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"]
    own, shared = (
        mixture("gemma4_text", num_hidden_layers=5, layer_types=kinds, num_kv_shared_layers=count) for count in (0, 2)
    )
    assert len(cache_spec_of(shared).layers) == 3
    assert as_read(shared, cache_spec_of(shared)) == cache_spec_of(own)


def test_quantised_weights_are_fewer_bytes_and_the_same_arithmetic():
    model = tiny()
    twin = Quantized(model, "int8").twin
    plain, quantized = Weights.of(model), Weights.of(model, twin)
    assert quantized.bytes_read(1) == weight_bytes(twin) < plain.bytes_read(1) / 3
    assert quantized.flops(3, 1) == plain.flops(3, 1)

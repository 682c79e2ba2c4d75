from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hotlap.bench.ceiling import Weights, ceiling
from hotlap.bench.spec import Lengths
from hotlap.bench.workloads import LENGTHS
from tests.models import tiny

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
    weights = Weights(head=10, dense=40, experts=0, routed=1.0, itemsize=2)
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


def test_quantised_weights_are_fewer_bytes_and_the_same_arithmetic():
    plain = Weights.of(tiny())
    quantized = Weights.of(tiny(), 12345)
    assert quantized.bytes_read(1) == pytest.approx(12345) and quantized.flops(3, 1) == plain.flops(3, 1)

import json
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from hotlap.bench.loading import load_config, load_model
from hotlap.bench.random_weights import random_model
from hotlap.bench.spec import ModelSpec
from hotlap.errors import HotlapError
from hotlap.hf.compat import expert_counts
from hotlap.hf.experts import experts_of
from hotlap.llm.reference_run import ReferenceRun, random_prompt
from hotlap.torch_compat import allocations_during
from hotlap.tuning.verify import median_error

SHAPES = Path(__file__).parents[2] / "benchmarks"
MIXTURES = ["qwen3-30b-a3b", "gemma-4-26b-a4b", "gpt-oss-20b"]
CPU = torch.device("cpu")


def narrow(name):
    """Its weights are larger to match, so that each product has about the gain that it has at full width."""
    shape = json.loads((SHAPES / name / "config.json").read_text())
    shape["initializer_range"] = 0.02 * (shape["hidden_size"] / 128) ** 0.5
    shape |= {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 6, "vocab_size": 512}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    if "moe_intermediate_size" in shape:
        shape |= {"moe_intermediate_size": 32, "num_experts": 64}
    return AutoConfig.for_model(**shape)


@pytest.mark.parametrize("name", MIXTURES)
def test_the_tokens_of_one_text_spread_over_the_experts(name):
    model = random_model(narrow(name), torch.float32, CPU).eval()
    chosen = []
    experts_of(model)[-1].register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
    prompt = random_prompt(model, 128, [0])
    with torch.no_grad():
        predicted = model(**prompt).logits.argmax(-1)
    per_token, total = expert_counts(model.config)
    distinct = [len(tokens.unique()) for tokens in chosen[0][64:].split(8)]
    assert sum(distinct) / len(distinct) > 0.85 * total * (1 - (1 - per_token / total) ** 8)
    assert (predicted == prompt["input_ids"]).float().mean() < 0.1  # or greedy steps would all take the same


def test_rounding_leaves_gemma_4_close_enough_to_be_verified():
    run = ReferenceRun.take(random_model(narrow("gemma-4-26b-a4b"), torch.bfloat16, CPU).eval(), 64, [0], 5)
    assert median_error(run.logits[0], run.reference[0]) < 0.1


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_is_built_without_a_second_copy(name):
    built = []
    peak = max(accumulate(allocations_during(lambda: built.append(random_model(narrow(name), torch.bfloat16, CPU)))))
    weights = sum(weight.nbytes for weight in built[0].parameters())
    buffers = sum(buffer.nbytes for buffer in built[0].buffers())
    assert weights <= peak - buffers < 1.1 * weights


def test_the_cache_of_a_model_whose_layers_differ_is_counted():
    spec = ModelSpec(str(SHAPES / "gemma-4-26b-a4b"), "cpu", "bfloat16", random_weights=True)
    per_token = 2 * 2 * (25 * 8 * 256 + 5 * 2 * 512)
    with pytest.raises(HotlapError, match=f"the KV cache {per_token:.1f} GB"):
        load_model(spec, load_config(spec), cached_tokens=10**9)

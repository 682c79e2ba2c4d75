"""Real shapes with sharpened random weights, in half precision."""

import gc
import json
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hotlap
from hotlap.llm.mode import inference
from hotlap.llm.stock import DECODE, Transcript
from tests.models import calls, candidates, prompts, sharpen, tiny

pytestmark = pytest.mark.gpu


def shaped(name, dtype):
    """Two layers, because the rounding in a full stack of random ones puts stock itself over 3% off."""
    shape = json.loads((Path(__file__).parents[2] / "benchmarks" / name / "config.json").read_text())
    config = AutoConfig.for_model(**shape | {"num_hidden_layers": 2})
    torch.manual_seed(0)
    with torch.device("cuda"):
        return sharpen(AutoModelForCausalLM.from_config(config, dtype=dtype), attention=1.3).eval()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("phi-3-mini", torch.bfloat16),
        ("phi-3-mini", torch.float16),
        ("llama-2-7b", torch.bfloat16),
        ("llama-3.1-8b", torch.bfloat16),
        ("llama-3.2-1b", torch.float16),
        ("qwen2.5-7b", torch.bfloat16),
        ("qwen3-0.6b", torch.bfloat16),
    ],
    ids=str,
)
def test_the_fused_step_is_as_close_to_float32_as_stock_is(name, dtype):
    model = shaped(name, dtype)
    cases = [(1, [0], 24), (250, [0], 24), (2030, [0], 40), (300, [0, 299, 17, 150, 0], 24), (90, range(0, 80, 2), 8)]
    with inference(model.device):
        transcripts = [Transcript.take(model, length, list(pads), steps) for length, pads, steps in cases]
    hotlap.tune(model, strategy="fused")
    assert candidates(model)["fused"]["cuda_graph"]
    for transcript in transcripts:
        expectation = transcript.expectation(DECODE)
        with inference(model.device):
            logits, again = (transcript.replay(model.generate.plan.decoder, DECODE) for _ in range(2))
        error, _ = expectation.check(logits)
        print(
            f"{name} {dtype} {tuple(transcript.prompt.inputs.shape)}: {error:.2%}, stock {expectation.stock_error:.2%}"
        )
        assert error <= 1.5 * expectation.stock_error < 1.5 * 0.03
        assert torch.equal(logits, again)  # A result that moves is a race.


def test_the_fused_step_holds_no_copy_of_the_weights():
    model = shaped("phi-3-mini", torch.bfloat16)
    model.generate(**prompts(4), max_new_tokens=2)  # cuBLAS takes its workspace
    gc.collect()
    before = torch.cuda.memory_allocated()
    hotlap.tune(model, strategy="fused").generate(**prompts(4), max_new_tokens=9)
    assert torch.cuda.memory_allocated() - before < model.model.layers[0].self_attn.qkv_proj.weight.nbytes


def test_memory_stays_flat_over_a_thousand_calls():
    model, rng, marks = hotlap.tune(tiny("mistral", torch.bfloat16), strategy="fused"), random.Random(0), []
    for index in range(1, 1001):
        lengths = [rng.randint(1, 600) for _ in range(rng.randint(1, 4))]
        model.generate(**prompts(*lengths), max_new_tokens=rng.randint(1, 12), do_sample=index % 2 == 0)
        if index % 250 == 0:
            model.generate(**prompts(*[5] * 5), max_new_tokens=3)
            marks.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    print(marks)
    assert marks[-1][0] == marks[0][0] and marks[-1][1] <= marks[0][1] + 2**24
    assert calls(model) == (1004, 0)

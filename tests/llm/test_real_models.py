import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer, pipeline

import hotlap
from tests.models import DEVICE, calls, candidates, decode_graph

pytestmark = pytest.mark.hub

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "Once upon a time, in a small village by the sea, there"]


def load(name, **options):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options).to(DEVICE), tokenizer


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(SMOL, "eager", marks=pytest.mark.slow),
        ("distilbert/distilgpt2", "eager"),
        pytest.param("distilbert/distilgpt2", "inductor", marks=pytest.mark.slow),
    ],
)
def test_generate_and_pipelines_give_stocks_text(name, backend):
    model, tokenizer = load(name)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE)
    writer = pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)

    def run():
        streamer = TextIteratorStreamer(tokenizer)
        single = tokenizer(TEXTS[0], return_tensors="pt").to(DEVICE)
        stopped = model.generate(**single, max_new_tokens=40, stop_strings=".", tokenizer=tokenizer, streamer=streamer)
        assert stopped.shape[1] < 45
        written = writer(TEXTS[1], do_sample=False, max_new_tokens=8)
        return model.generate(**batch, max_new_tokens=12).tolist(), stopped.tolist(), "".join(streamer), written

    want = run()
    assert hotlap.tune(writer, strategy=backend) is writer
    assert run() == want
    assert (calls(model), decode_graph(model)["winner"]) == ((3, 0), backend)


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2"])
def test_the_fused_step_on_real_weights(name):
    whole, _ = load(name)
    config = copy.deepcopy(whole.config)
    config.update({"num_hidden_layers": 2, "vocab_size": 500})
    model = AutoModelForCausalLM.from_config(config).eval().to(DEVICE)
    weights = whole.state_dict()
    model.load_state_dict({name: weights[name][: len(value)] for name, value in model.state_dict().items()})
    assert candidates(hotlap.tune(model, strategy="fused", batch_sizes=[1]))["fused"]["error"] < 1e-4

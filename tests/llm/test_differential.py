"""Draws an architecture, padding, lengths and options, and compares with stock transformers."""

import copy
import random

import pytest
import torch

import hotlap
from tests.models import DEVICE, FUSED, SHAPES, Collector, calls, decode_graph, prompts, tiny

OPTIONS = {
    "eos_token_id": [list(range(5, 25)), 7],
    "min_new_tokens": [3],
    "repetition_penalty": [1.5],
    "no_repeat_ngram_size": [1, 2],
    "use_cache": [False],
    "cache_implementation": ["dynamic"],
    "output_scores": [True],
    "output_logits": [True],
}
SAMPLING = {"temperature": [0.6], "top_k": [5], "top_p": [0.8], "min_p": [0.1], "num_return_sequences": [2]}


def draw_call(rng, model, longest):
    def some(choices):
        return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.35}

    lengths = [rng.choice([1, 2, rng.randint(3, 40)]) for _ in range(rng.choice([1, 1, 2, 3]))]
    call = prompts(*lengths, seed=rng.randrange(999)) | some(OPTIONS) | {"max_new_tokens": rng.randint(1, longest)}
    call["return_dict_in_generate"] = "output_scores" in call or "output_logits" in call
    if rng.random() < 0.15:
        return call | {"num_beams": 2, "return_dict_in_generate": False}
    if rng.random() < 0.4:
        call |= {"do_sample": True} | some(SAMPLING)
    if rng.random() < 0.2:
        call["inputs_embeds"] = model.get_input_embeddings()(call.pop("input_ids")).detach()
    return call


def run(model, call):
    streamer = None if "num_beams" in call else Collector()
    torch.manual_seed(0)  # The loop draws as stock does, so one seed gives the same samples.
    out = model.generate(**call, streamer=streamer)
    tensors = [out.sequences, out.scores, out.logits] if call["return_dict_in_generate"] else [out]
    return tensors, streamer and streamer.seen


def compare(name, backend, seed, count, longest):
    rng, stock = random.Random(f"{name} {seed}"), tiny(name, seed=seed)
    model, fallbacks = hotlap.tune(copy.deepcopy(stock), strategy=backend), 0
    for index in range(count):
        call = draw_call(rng, stock, longest)
        (got, streamed), (want, want_streamed) = run(model, call), run(stock, call)
        torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4, msg=lambda text, call=call: f"{call}\n{text}")
        needs_tokens = backend == "fused" and getattr(stock.config, "hidden_size_per_layer_input", 0) > 0
        fallbacks += "num_beams" in call or (needs_tokens and "inputs_embeds" in call)
        assert (streamed, calls(model)) == (want_streamed, (index + 1 - fallbacks, fallbacks)), call
    assert decode_graph(model)["winner"] == backend
    return model


@pytest.mark.parametrize("name", SHAPES)
def test_eager(name, monkeypatch):
    monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", ("cuda", "cpu"))
    compare(name, "eager", 0, count=25, longest=20)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_fused(name):
    compare(name, "fused", 1, *((40, 40) if DEVICE == "cuda" else (5, 5)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_inductor(name):
    model = compare(name, "inductor", 2, count=15, longest=20)
    assert decode_graph(model)["candidates"][1]["cuda_graph"] == (DEVICE == "cuda")

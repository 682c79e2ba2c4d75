"""Whatever shares its steps, each request gets the tokens that stock gives it alone."""

import copy
import random

import pytest
from transformers import GenerationMixin

import hotlap
from hotlap.engine.kv_cache import PAGE_SIZE, KVCache
from hotlap.engine.mode import inference
from hotlap.engine.request_sampler import RequestSampler
from hotlap.engine.sequence import Sequence
from hotlap.hf import compat
from hotlap.hf.requests import RequestReader
from tests.models import DEVICE, FUSED, alone, tiny, winners

OPTIONS = {"eos_token_id": [list(range(5, 12))], "min_new_tokens": [4], "repetition_penalty": [1.5, 0.8]}
SAMPLING = {"temperature": [0.6, 1.4], "top_k": [0, 5], "top_p": [0.8], "min_p": [0.1], "typical_p": [0.7]}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 6, "long_factor": [5.0] * 6}


def draw_requests(rng, count, longest):
    def some(choices):
        return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.3}

    def tokens(length):
        return [rng.randrange(2, 101) for _ in range(length)]

    prefixes = [[], tokens(PAGE_SIZE), tokens(2 * PAGE_SIZE + 5)]
    requests = []
    for _ in range(count):
        prompt = rng.choice(prefixes) + tokens(rng.choice([0, 1, rng.randint(2, 30)])) or tokens(1)
        request = {"input_ids": prompt, "max_new_tokens": rng.randint(1, longest)} | some(OPTIONS)
        if rng.random() < 0.5:
            request |= {"do_sample": True, "seed": rng.randrange(999)} | some(SAMPLING)
        requests.append(request)
    return requests


def serve(model, requests, rng, **policy):
    """The requests arrive, and some are preempted, between random steps. Return their tokens, and the scheduler."""
    plan = model.generate.plan
    read = RequestReader(model, model.generate.defaults, None, {}).read_all(requests)
    sequences = [Sequence.of(index, one.prompt, one.max_new_tokens) for index, one in enumerate(read)]
    sampler = RequestSampler(model.device)
    engine = plan.parts.engine(plan.runners, sampler, rope_switch=compat.long_rope_switch(model.config), **policy)
    to_come = list(zip(sequences, read, strict=True))
    with inference(model.device):
        while to_come or engine.has_work:
            while to_come and rng.random() < 0.6:
                sequence, request = to_come.pop(0)
                sampler.add(sequence, request.params)
                engine.add(sequence)
            if engine.scheduler.running and rng.random() < 0.03:
                engine.scheduler._preempt(rng.choice(engine.scheduler.running))
            engine.step()
    return [sequence.new_tokens for sequence in sequences], engine.scheduler


def compare(monkeypatch, stock, backend, rounds, count, longest, **options):
    model = hotlap.tune(copy.deepcopy(stock), strategy=backend, **options)
    assert winners(model)[1] == backend
    cache = model.generate.plan.parts.executor.cache
    preemptions = 0
    for seed in range(rounds):
        rng = random.Random(f"{stock.config.model_type} {seed}")
        requests = draw_requests(rng, count, longest)
        cache.release()
        pages = 3 + (2 * PAGE_SIZE + 35 + longest) // PAGE_SIZE if seed % 2 == 0 else 999
        monkeypatch.setattr(KVCache, "most_bytes", lambda cache, pages=pages: pages * sum(cache.page_bytes))
        monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", ("cuda", "cpu") if seed % 4 < 3 else ())
        got, scheduler = serve(model, requests, rng, max_tokens=rng.choice([7, 24, 200]), max_rows=rng.choice([3, 99]))
        assert got == [alone(stock, request) for request in requests], seed
        assert cache.nbytes <= cache.most_bytes()
        for pool in scheduler.blocks.pools:
            assert not pool.refs and sorted([*pool.free, *pool.evictable]) == list(range(1, pool.untouched))
        preemptions += scheduler.num_preemptions
    assert preemptions or any(cache.windows)  # Within a window, the pages hardly ever run out.


@pytest.mark.parametrize("name", ["llama", "phi3", "gpt2", "gemma3", "qwen3_5"])
def test_eager(monkeypatch, name):
    compare(monkeypatch, tiny(name), "eager", rounds=4, count=10, longest=60)


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED if DEVICE == "cuda" else ["qwen2", "qwen3_5"])
def test_fused(monkeypatch, replayed, name):
    rounds, count = (6, 24) if DEVICE == "cuda" else (1, 7)
    compare(monkeypatch, tiny(name), "fused", rounds, count, longest=50)


@pytest.mark.slow
def test_inductor(monkeypatch):
    compare(monkeypatch, tiny("gemma3"), "inductor", rounds=4, count=10, longest=60)


def test_a_model_whose_results_change_with_padding(monkeypatch):
    model = tiny("bart", d_model=48, decoder_layers=2, decoder_attention_heads=4, forced_eos_token_id=None)
    compare(monkeypatch, model, "eager", rounds=3, count=10, longest=60)


def test_a_long_rope_switches_for_each_request_at_its_own_length(monkeypatch):
    rope = LONG_ROPE | {"original_max_position_embeddings": 48}
    stock = tiny("phi3", rope_parameters=rope, original_max_position_embeddings=48, sliding_window=None)
    model = hotlap.tune(copy.deepcopy(stock), backends=["eager"])
    requests = draw_requests(random.Random(0), 12, 30)
    got = serve(model, requests, random.Random(0), max_tokens=24)[0]
    # Phi's own preparation loses the context at the switch, so the reference reads the whole text at every step.
    monkeypatch.setattr(type(stock), "prepare_inputs_for_generation", GenerationMixin.prepare_inputs_for_generation)
    assert got == [alone(stock, request | {"use_cache": False}) for request in requests]

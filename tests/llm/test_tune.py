import gc
import json
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import hotlap
from hotlap.bench.meters import compilations
from hotlap.hf import compat
from hotlap.hf.forward_runner import ForwardRunner
from hotlap.llm.backends import Inductor
from hotlap.llm.reference_run import phase_of
from hotlap.tuning.timing import Timing
from tests.models import DEVICE, calls, candidates, decode_graph, prompts, reasons, tiny, winners


def test_the_graph_tables_name_the_axes():
    model = hotlap.tune(tiny("phi3", sliding_window=600), backends=["eager"])
    report, cache = json.loads(json.dumps(hotlap.report(model).to_dict())), compat.cache_argument(model)
    prefill, decode = report["graphs"]

    def shapes(graph, side, path):
        (row,) = (row for row in graph[side]["tensors"] if row["access_path"] == path)
        return row["shape"], row["min_shape"], row["max_shape"]

    assert (prefill["name"], decode["name"], report["calls"]) == ("prefill", "decode", {"tuned": 0, "fallback": 0})
    assert shapes(prefill, "inputs", "input_ids") == (["batch0", "dim1"], [1, 5], [2, 6])
    assert shapes(prefill, "outputs", 'output["logits"]') == (["batch0", 1, 101], [1, 1, 101], [2, 1, 101])
    assert shapes(decode, "inputs", "input_ids") == (["batch0", 1], [1, 1], [2, 1])
    keys = (["batch0", 4, "dim2", 12], [1, 4, 24, 12], [2, 4, 25, 12])
    assert shapes(decode, "inputs", f"{cache}.layers[0].keys") == keys
    assert shapes(decode, "outputs", f'output["{cache}"].layers[1].values') == keys
    assert {"access_path": "use_cache", "semantic_path": ["use_cache"], "value": "True"} in decode["inputs"]["other"]
    assert f"('{cache}', 'layers', 0, 'keys')" in str(hotlap.report(model))


def test_the_phase_comes_from_the_starting_position():
    model, ids = tiny(), prompts(1)["input_ids"]
    cache = model(ids)[compat.cache_argument(model)]
    assert phase_of({"input_ids": ids, "past_key_values": cache}) == "decode"
    assert phase_of({"input_ids": ids, "past_key_values": cache, "cache_position": torch.tensor([0])}) == "prefill"
    assert phase_of({"input_ids": ids, "past_key_values": None}) == "prefill"


@pytest.mark.parametrize("cache", ["dynamic", "no_cache"])
def test_other_caches_are_tuned_with_eager(cache):
    model, batch = tiny("phi3"), prompts(9, 2)
    want = model.generate(**batch, max_new_tokens=9)
    assert torch.equal(hotlap.tune(model, cache=cache).generate(**batch, max_new_tokens=9), want)
    assert (list(candidates(model)), calls(model)) == (["eager"], (1, 0))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", pytest.param("fused", marks=pytest.mark.gpu)])
def test_new_lengths_and_the_window_never_recompile(backend, monkeypatch):
    monkeypatch.setattr("hotlap.engine.scheduler.LOOKAHEAD_BYTES", 0)
    model, stock = hotlap.tune(tiny("phi3", sliding_window=300), strategy=backend), tiny("phi3", sliding_window=300)
    with compilations() as compiled:
        for lengths, new in [((1,), 3), ((2,), 530), ((255,), 3), ((400,), 9), ((1, 1), 2), ((290, 5), 20)]:
            options = prompts(*lengths) | {"max_new_tokens": new}
            assert torch.equal(model.generate(**options), stock.generate(**options))
    assert (compiled, calls(model)) == ([], (6, 0))
    assert candidates(model)[backend]["cuda_graph"] == (DEVICE == "cuda")


def test_tuning_leaves_the_model_and_the_random_state_alone():
    model = tiny("gpt2", torch.bfloat16).train()
    weights, random_state = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    assert hotlap.tune(model, backends=["eager"]) is model
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and all(module.training for module in model.modules())


def test_tuning_twice_and_untuning():
    model = tiny()
    before = set(vars(model))
    hotlap.tune(model, backends=["eager"]).generate(**prompts(3), max_new_tokens=2)
    with pytest.raises(hotlap.HotlapError, match="unknown backend"):
        hotlap.tune(model, backends=["warp"])
    assert calls(model) == (1, 0)
    hotlap.tune(model, backends=["eager"]).generate(**prompts(3), max_new_tokens=2)
    assert calls(model) == (1, 0)

    held, cache = model.generate, weakref.ref(model.generate.plan.parts.executor.cache.keys[0])
    assert hotlap.untune(hotlap.untune(model)) is model
    gc.collect()
    assert set(vars(model)) == before and cache() is None
    assert torch.equal(held(**prompts(3), max_new_tokens=2), model.generate(**prompts(3), max_new_tokens=2))
    with pytest.raises(hotlap.HotlapError, match="not tuned"):
        hotlap.report(model)


def test_a_batch_that_was_not_verified_runs_the_stock_code():
    model = hotlap.tune(tiny(), backends=["eager"], batch_sizes=[1])
    model.generate(**prompts(3, 4), max_new_tokens=2)
    assert calls(model) == (0, 1) and "batch_sizes" in reasons(model)


def test_a_recurrent_model_keeps_working():
    config = AutoConfig.for_model("mamba", vocab_size=101, hidden_size=16, num_hidden_layers=1)
    model, ids = AutoModelForCausalLM.from_config(config).eval().to(DEVICE), prompts(4)["input_ids"]
    want = model.generate(ids, max_new_tokens=3)
    assert torch.equal(hotlap.tune(model).generate(ids, max_new_tokens=3), want)
    assert calls(model) == (0, 1) and "other state" in reasons(model)


def test_slow_backends_are_skipped_near_the_limit(monkeypatch):
    monkeypatch.setattr("hotlap.llm.trials.fastest_step", lambda *_: 60.0)
    model = hotlap.tune(tiny("gpt2"), backends=["inductor"])
    assert candidates(model)["inductor"]["status"] == "skipped" and decode_graph(model)["winner"] == "eager"
    assert "of the bandwidth limit" in candidates(model)["inductor"]["reason"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache": "paged"}, "choose from static"),
        ({"batch_sizes": [0]}, "positive"),
        ({"batch_sizes": 4}, "a list"),
        ({"strategy": "quick"}, "choose from"),
        ({"strategy": "fused", "cache": "dynamic"}, "needs cache"),
        ({"strategy": "fused"}, "model type opt"),
    ],
)
def test_bad_arguments(options, message):
    model = tiny("opt")
    with pytest.raises(hotlap.HotlapError, match=message):
        hotlap.tune(model, **options)
    assert "generate" not in vars(model)


def test_an_encoder_is_refused():
    config = AutoConfig.for_model("bert", hidden_size=12, num_hidden_layers=1, vocab_size=9, intermediate_size=8)
    with pytest.raises(hotlap.HotlapError, match="BertModel"):
        hotlap.tune(AutoModel.from_config(config))


def test_unused_samples_get_a_note():
    model = hotlap.tune(tiny(), [prompts(3)], backends=["eager"])
    assert "samples were not used" in str(hotlap.report(model))


def test_a_model_that_gives_nan_is_left_to_stock():
    model = tiny()
    model.model.norm.weight.data[0] = torch.nan
    hotlap.tune(model, backends=["eager"]).generate(**prompts(3), max_new_tokens=1)
    assert calls(model) == (0, 1) and "NaN" in reasons(model)


def test_a_winner_that_fails_while_it_is_warmed_up_gives_way(monkeypatch):
    class Brittle(ForwardRunner):
        def decode_buckets(self, max_rows):
            raise RuntimeError("planted")

    def inductor_wins(calls, _):
        return {name: Timing((1.0 if name == "eager" else 0.1,)) for name in calls}

    monkeypatch.setattr(Inductor, "runner_for", lambda _, source: Brittle(source.model, source.spec, True))
    monkeypatch.setattr("hotlap.tuning.search.time_calls", inductor_wins)
    model = hotlap.tune(tiny(), backends=["inductor"])
    model.generate(**prompts(3), max_new_tokens=2)
    assert (winners(model), calls(model)) == (["eager", "eager"], (1, 0))
    assert "inductor won, but failed while warming up" in " ".join(hotlap.report(model).to_dict()["notes"])

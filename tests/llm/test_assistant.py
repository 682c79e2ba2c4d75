"""An `assistant_model` drafts in the engine, and the call gives what plain decoding gives."""

import copy
import gc
import itertools
import weakref
from collections import Counter

import pytest
import torch
from transformers import DynamicCache

import hotlap
from hotlap.engine.engine import Engine
from hotlap.engine.foresight import Foresight, Noise
from hotlap.engine.kv_cache import KVCache
from hotlap.engine.scheduler import Policy
from hotlap.hf import compat
from hotlap.layers.decoder import FusedRunner
from tests.engine.conftest import replayed  # noqa: F401
from tests.llm.drafting import cheap_checks, few_words, streamed  # noqa: F401
from tests.models import DEVICE, calls, logits_of, prompts, reasons, tiny

pytestmark = pytest.mark.usefixtures("cheap_checks")

SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.95}


def pair(name="llama", gap=0.15, layers=4, **changes):
    """A target, and its first layer alone as the assistant. The other layers add this share of their usual part."""
    target = tiny(name, num_hidden_layers=layers, **changes)
    assistant = tiny(name, num_hidden_layers=1, **changes)
    own = assistant.state_dict()
    assistant.load_state_dict({key: value for key, value in target.state_dict().items() if key in own})
    for key, value in target.state_dict().items():
        if key not in own and any(part in key for part in ("o_proj", "down_proj", "c_proj")):
            value *= gap
    return target, assistant


def tuned(stock, backend="eager", **options):
    return hotlap.tune(copy.deepcopy(stock), strategy=backend, batch_sizes=[1], **options)


def tally(model):
    return Counter(hotlap.report(model).to_dict()["assistant_model"])


def notes(model):
    return " ".join(hotlap.report(model).to_dict()["notes"])


def runner_of_assistant(model):
    return model.generate.drafting.assistant.draft_model.runner


@pytest.mark.parametrize(("name", "runs_ahead"), [("mistral", True), ("gpt2", False)])
def test_a_seed_gives_stocks_tokens_without_drafts(name, runs_ahead, monkeypatch):
    monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", (DEVICE,) if runs_ahead else ())
    stock, assistant = pair(name)
    model = tuned(stock)
    kinds = [{}, SAMPLING, SAMPLING | {"repetition_penalty": 1.2}, SAMPLING | {"eos_token_id": list(range(8))}]
    for seed, options in enumerate(kinds):
        call = prompts(13, seed=seed) | options | {"max_new_tokens": 45}
        assert streamed(model, seed, **call, assistant_model=assistant) == streamed(stock, seed, **call)
    found = tally(model)
    assert calls(model) == (4, 0) and 30 < found["accepted"] < found["drafted"]
    assert f"Assistant model: {found['accepted']} of {found['drafted']} drafts" in str(hotlap.report(model))


@pytest.mark.parametrize("options", [{}, SAMPLING, SAMPLING | {"output_scores": True, "return_dict_in_generate": True}])
def test_an_assistant_that_agrees_is_always_right(options):
    """So it has the target's noise and filters, and its pages are in order."""
    stock, assistant = pair("mistral", gap=0)
    model = tuned(stock)
    torch.manual_seed(0)
    model.generate(**prompts(20), **options, max_new_tokens=41, assistant_model=assistant, num_assistant_tokens=3)
    assert tally(model) == {"steps": 10, "drafted": 30, "accepted": 30}


def test_after_wrong_drafts_the_assistant_goes_on_from_the_targets_text(monkeypatch):
    """Its window has passed pages meanwhile, and its prompt is read in chunks."""
    monkeypatch.setattr("hotlap.llm.parts.CPU_POLICY", Policy(max_tokens=16))
    stock, assistant = pair("mistral", gap=0.3)
    model, seen, choose = tuned(stock), {}, Foresight.__call__

    def watching(foresee, places, logits):
        if foresee is not getattr(engines[-1].sampler, "foresee", None):
            known = engines[-1].scheduler.running[0].tokens
            if places[0][1] == len(known) - 40:
                seen[len(known)] = logits[0].clone()
        return choose(foresee, places, logits)

    engines, run = [], Engine.run
    monkeypatch.setattr(Engine, "run", lambda engine: (engines.append(engine), run(engine)))
    monkeypatch.setattr(Foresight, "__call__", watching)
    ids = model.generate(**prompts(40), max_new_tokens=120, assistant_model=assistant)
    want = assistant(ids).logits[0, [length - 1 for length in seen]]
    torch.testing.assert_close(torch.stack([*seen.values()]), want, rtol=1e-3, atol=1e-3)
    assert len(seen) > 20 and 0 < tally(model)["accepted"] < tally(model)["drafted"]


@pytest.mark.slow
@pytest.mark.usefixtures("replayed")
def test_fused_drafts_for_fused_on_graphs_of_its_own():
    stock, assistant = pair("phi3", layers=3)
    model, call = tuned(stock, "fused"), prompts(13) | SAMPLING | {"max_new_tokens": 12 if DEVICE == "cpu" else 60}
    drafts = {"assistant_model": assistant, "num_assistant_tokens": 3}
    assert streamed(model, 1, **call, **drafts) == streamed(stock, 1, **call)
    runner = runner_of_assistant(model)
    assert calls(model) == (1, 0) and tally(model)["accepted"] > 3
    assert isinstance(runner, FusedRunner) and runner.cuda_graph


def test_logits_caches_and_embeddings_are_those_of_plain_steps():
    stock, assistant = pair()
    model, prompt = tuned(stock), prompts(9)
    got, want = logits_of(model, 20, **prompt, assistant_model=assistant), logits_of(stock, 20, **prompt)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)

    def chat(model, **drafts):
        cache = DynamicCache(config=model.config)
        options = drafts | {compat.cache_argument(model): cache, "max_new_tokens": 12}
        ids = torch.cat([model.generate(**prompt, **options), prompts(3, seed=1)["input_ids"]], 1)
        ids = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        embeds = model.get_input_embeddings()(ids).detach()
        return ids, cache.layers[1].keys, model.generate(inputs_embeds=embeds, max_new_tokens=9, **drafts)

    torch.testing.assert_close(chat(model, assistant_model=assistant), chat(stock), rtol=1e-4, atol=1e-4)
    assert calls(model) == (4, 0)


def chi_square_of_two_tokens(samples):
    """Of the second and third new tokens, against the target's own probabilities. It has 24 degrees of freedom."""
    stock, assistant = pair(gap=0.6, layers=3, vocab_size=5)
    assistant.lm_head.weight.data *= 8  # A leaning towards drafts shows only if their distribution is another one.
    model, prompt = tuned(stock), prompts(4, vocabulary=5)["input_ids"]
    texts = torch.cartesian_prod(*[torch.arange(5, device=DEVICE)] * 3)
    with torch.no_grad():
        logits = stock(torch.cat([prompt.expand(125, -1), texts], 1)).logits[:, 3:6] / 2
    expected = samples * logits.softmax(-1).gather(2, texts[..., None]).prod(1).view(5, 25).sum(0).cpu()
    options = {"do_sample": True, "temperature": 2.0, "top_k": 0, "max_new_tokens": 4, "assistant_model": assistant}
    torch.manual_seed(0)
    drawn = torch.cat([model.generate(prompt, **options)[:, 5:7] for _ in range(samples)]).cpu()
    counts = torch.bincount(5 * drawn[:, 0] + drawn[:, 1], minlength=25)
    assert calls(model) == (samples, 0) and samples / 4 < tally(model)["accepted"] < tally(model)["drafted"]
    return float(((counts - expected) ** 2 / expected).sum())


CHI_SQUARE_LIMIT = 65.6  # One fair run in 100,000 exceeds it.


@pytest.mark.slow
def test_sampling_keeps_the_targets_distribution():
    assert chi_square_of_two_tokens(600) < CHI_SQUARE_LIMIT


@pytest.mark.slow
def test_a_second_chance_for_a_draft_is_caught(monkeypatch):
    """The bias: where the target's token is not the draft, it draws once more."""
    choose, drafts = Foresight.__call__, {}

    def biased(foresee, places, logits):
        tokens = choose(foresee, places, logits)
        if len(places) == 1:
            drafts[places[0]] = int(tokens)
            return tokens
        again = choose(Foresight(foresee.filters, Noise(1, 5)), places, logits)
        return torch.where(tokens == tokens.new_tensor([drafts.get(place, -1) for place in places]), tokens, again)

    monkeypatch.setattr(Foresight, "__call__", biased)
    assert chi_square_of_two_tokens(600) > CHI_SQUARE_LIMIT


@pytest.mark.parametrize("runs_ahead", [pytest.param(False, marks=pytest.mark.slow), True])
def test_it_backs_off_and_comes_back(runs_ahead, monkeypatch):
    monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", (DEVICE,) if runs_ahead else ())
    stock, assistant = pair(gap=0, layers=3)
    model, head, seen = tuned(stock), assistant.lm_head.weight.data, []

    class Spoiler:
        """The assistant is wrong for the first 150 tokens, and then right."""

        def put(self, _):
            if len(seen) in (0, 150):
                head.neg_()
            seen.append(tally(model))

        def end(self):
            pass

    out = model.generate(**prompts(5), max_new_tokens=260, assistant_model=assistant, streamer=Spoiler())
    assert torch.equal(out, stock.generate(**prompts(5), max_new_tokens=260))
    assert seen[150]["accepted"] == 0 and 1 <= seen[150]["drafted"] - seen[30]["drafted"] <= 3
    assert (tally(model) - seen[215])["accepted"] >= 35


def test_the_same_call_drafts_the_same_whatever_came_before():
    stock, assistant = pair(gap=0.5)
    model, found = tuned(stock), [Counter()]
    for seed in (0, 1, 0):
        streamed(model, seed, **prompts(8), **SAMPLING, max_new_tokens=30, assistant_model=assistant)
        found.append(tally(model))
    first, other, again = (after - before for before, after in itertools.pairwise(found))
    assert first == again != other


def test_it_follows_the_assistant_and_lets_go_of_it():
    stock, assistant = pair(gap=0)
    model, call = tuned(stock), prompts(8) | SAMPLING | {"max_new_tokens": 13}

    def accepted(assistant):
        before = tally(model)
        drafts = {"assistant_model": assistant, "num_assistant_tokens": 3}
        assert streamed(model, 0, **call, **drafts) == streamed(stock, 0, **call)
        return (tally(model) - before)["accepted"]

    assert accepted(assistant) == 9
    runner = runner_of_assistant(model)
    assert accepted(assistant) == 9 and runner_of_assistant(model) is runner
    assistant.lm_head.weight = torch.nn.Parameter(-assistant.lm_head.weight)
    assert accepted(assistant) == 0
    assistant.lm_head.weight.data.neg_()
    assistant.model.layers[0].self_attn.attention_dropout = 0.5  # Dropout would draw from the seed.
    assert accepted(assistant.train()) == 9 and assistant.training
    assert accepted(hotlap.tune(assistant.eval().double(), backends=["eager"], batch_sizes=[1])) == 9
    assistant.lm_head.weight.data.fill_(torch.nan)
    assert accepted(assistant) == 0 and calls(model) == (6, 0) and calls(assistant) == (0, 0)
    held = weakref.ref(assistant)
    kept = model.generate
    hotlap.untune(model)
    del assistant, runner
    gc.collect()
    assert held() is None and kept.drafting.assistant is None


def test_drafting_ends_with_the_assistants_positions():
    stock, assistant = few_words("gpt2", num_hidden_layers=4), few_words("gpt2", max_position_embeddings=16)
    model, call = tuned(stock), prompts(10, vocabulary=5) | {"max_new_tokens": 30}
    assert streamed(model, 0, **call, assistant_model=assistant) == streamed(stock, 0, **call)
    assert calls(model) == (1, 0) and tally(model)["drafted"]


def test_without_memory_for_the_assistant_the_call_goes_on(monkeypatch):
    stock, assistant = pair(gap=0)
    model, call = tuned(stock), prompts(10) | {"max_new_tokens": 40}
    most_bytes = KVCache.most_bytes
    monkeypatch.setattr(
        KVCache, "most_bytes", lambda cache: most_bytes(cache) if cache.spec.layers[1:] else 3 * cache.page_bytes[0]
    )
    assert streamed(model, 0, **call, assistant_model=assistant) == streamed(stock, 0, **call)
    assert calls(model) == (1, 0) and 0 < tally(model)["accepted"] < 25 and "did not fit" in notes(model)


def test_an_assistant_that_cannot_pay_drafts_nothing():
    stock = tiny()
    model, call = tuned(stock), prompts(6) | {"max_new_tokens": 6}
    assert torch.equal(model.generate(**call, assistant_model=stock), stock.generate(**call))
    assert "too slow to pay" in notes(model) and (calls(model), tally(model)) == ((1, 0), {})


@pytest.mark.parametrize(
    ("target", "assistant", "culprit"), [("qwen3_5", "llama", "the model"), ("llama", "qwen3_5", "the assistant_model")]
)
def test_a_recurrent_state_cannot_take_a_draft_back(target, assistant, culprit):
    stock, call = tiny(target), prompts(6) | SAMPLING | {"max_new_tokens": 6}
    model = tuned(stock)
    assert streamed(model, 0, **call, assistant_model=tiny(assistant)) == streamed(stock, 0, **call)
    assert f"{culprit} has recurrent state" in notes(model) and (calls(model), tally(model)) == ((1, 0), {})


def hooked(assistant):
    assistant.lm_head.register_forward_hook(lambda *_: None)
    return {"assistant_model": assistant}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda _: {"assistant_early_exit": 1}, "early exit"),
        (lambda _: {"use_mtp": True}, "multi-token prediction"),
        (lambda one: {"assistant_model": one, "assistant_ensemble_weight": 0.5}, "assistant_ensemble_weight"),
        (lambda _: {"assistant_model": tiny(vocab_size=50)}, "another tokenizer"),
        (lambda one: {"assistant_model": one, "assistant_tokenizer": object()}, "another tokenizer"),
        (lambda one: {"assistant_model": one.to("meta")}, "is on meta"),
        (lambda one: {"assistant_model": one} | prompts(6, 6), "and a batch"),
        (hooked, "the assistant_model cannot take the fast path (lm_head has the forward hook"),
    ],
)
def test_other_kinds_of_drafts_run_the_stock_code(options, reason, monkeypatch):
    stock, assistant = pair(layers=2)
    model = hotlap.tune(stock, backends=["eager"])
    monkeypatch.setattr(model.generate, "shadowed", lambda **_: "stock")
    monkeypatch.setattr("hotlap.llm.plan.Plan.check", lambda plan: None)
    assert model.generate(**prompts(6) | options(assistant), max_new_tokens=3) == "stock"
    assert calls(model) == (0, 1) and reason in reasons(model)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, SAMPLING])
def test_on_a_gpu_the_host_waits_once_a_round(options, monkeypatch):
    stock, assistant = pair(gap=0)
    model = tuned(stock, "fused")
    call = prompts(20) | options | {"max_new_tokens": 41, "assistant_model": assistant, "num_assistant_tokens": 4}
    model.generate(**call)
    rounds = tally(model)["steps"]
    assert runner_of_assistant(model).cuda_graph and rounds <= 10  # The first rounds draft fewer than four.
    run, waits = Engine.run, []

    def counting(engine):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning) as seen:
                run(engine)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        waits.extend(one for one in seen if "called a synchronizing" in str(one.message))

    monkeypatch.setattr(Engine, "run", counting)
    model.generate(**call)
    assert tally(model)["steps"] == 2 * rounds and rounds <= len(waits) < 2 * rounds  # The call has a few more.

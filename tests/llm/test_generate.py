"""A tuned generate() against the stock one."""

import copy
import io
import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, MistralForCausalLM, StaticCache

import hotlap
from hotlap.hf import compat
from tests.models import DEVICE, Collector, calls, prompts, reasons, tiny

BACKEND = "fused" if DEVICE == "cuda" else "eager"


@pytest.fixture
def stock():
    return tiny("mistral")


@pytest.fixture
def model():
    return hotlap.tune(tiny("mistral"), strategy=BACKEND)


def same(model, stock, **options):
    return torch.equal(model.generate(**options), stock.generate(**options))


def test_rows_end_at_their_own_eos(model, stock):
    batch = prompts(7, 3, 1)
    free = stock.generate(**batch, max_new_tokens=20)
    ends = [int(free[row, 7 + step]) for row, step in enumerate((2, 9, 5))]
    got = model.generate(**batch, max_new_tokens=20, eos_token_id=ends)
    assert torch.equal(got, stock.generate(**batch, max_new_tokens=20, eos_token_id=ends))
    assert got.shape[1] < 20 and (got[:, -1] == 0).any() and calls(model) == (1, 0)


def test_lengths_and_batch_sizes_change_in_any_order_and_the_cache_grows(model, stock, monkeypatch):
    monkeypatch.setattr("hotlap.engine.scheduler.LOOKAHEAD_BYTES", 0)
    shapes = [((3,), 4), ((1, 1), 1), ((2,), 530), ((300, 2, 9), 3), ((1,), 5), ((250,), 7)]
    for lengths, new in shapes:
        assert same(model, stock, **prompts(*lengths), max_new_tokens=new)
    assert calls(model) == (len(shapes), 0)


def test_a_row_does_not_depend_on_its_batch_mates(model):
    batch = prompts(4, 15)
    alone = model.generate(batch["input_ids"][:1, -4:], max_new_tokens=12)
    assert torch.equal(model.generate(**batch, max_new_tokens=12)[:1, 11:], alone)


def test_sampling_has_stocks_distribution_and_is_repeatable(model, stock):
    options = prompts(4) | {"do_sample": True, "temperature": 0.7, "top_k": 4, "top_p": 0.9, "max_new_tokens": 2}

    def counts(one, seed, **changes):
        torch.manual_seed(seed)
        ids = one.generate(**options | changes, num_return_sequences=2000)
        return torch.bincount(ids[:, 4] * 101 + ids[:, 5], minlength=101**2).double()

    def chi_square(a, b):
        return ((a - b) ** 2 / (a + b)).nansum()

    got = counts(model, 1)
    assert torch.equal(got, counts(model, 1)) and calls(model) == (2, 0)
    # At most 16 pairs can occur; with 15 degrees of freedom, 1 in 10,000 fair draws exceeds 44.3.
    assert chi_square(got, counts(stock, 2)) < 44.3 < chi_square(got, counts(stock, 2, temperature=0.4))


def test_the_models_own_generation_config_applies(model, stock):
    for one in (model, stock):
        one.generation_config.update(repetition_penalty=3.0, max_new_tokens=15)
    assert same(model, stock, **prompts(5))
    assert same(model, stock, **prompts(5), generation_config=GenerationConfig(max_length=9))
    assert calls(model) == (2, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": False},
        {"do_sample": False, "top_p": 0.5, "max_length": 9},
        {"max_new_tokens": 6, "max_length": 7, "min_length": 8},
        {"do_sample": False, "repetition_penalty": None, "max_new_tokens": 9, "top_h": None},
        {"do_sample": False, "watermarking_config": {"bias": 9.0}, "cache_config": {"a": 1}},
        {"do_sample": False, "top_p": None, "cache_config": {}},
        {"do_sample": False, "suppress_tokens": {"a": 3}.values()},
    ],
    ids=str,
)
def test_options_override_the_models_own_with_stocks_tokens_and_warnings(model, stock, monkeypatch, recwarn, options):
    def outcome(one):
        one.generation_config.update(do_sample=True, temperature=0.6, repetition_penalty=3.0)
        logged = set()
        for name in ("warning", "warning_once"):
            monkeypatch.setattr(logging.Logger, name, lambda _, text, *more, **options: logged.add(text))
        recwarn.clear()
        torch.manual_seed(0)
        tokens = one.generate(**prompts(5), **options).tolist()
        return tokens, logged | {str(warning.message) for warning in recwarn}

    warnings.simplefilter("always")
    assert outcome(model) == outcome(stock) and calls(model) == (1, 0)


class ReadsOwnEntry(MistralForCausalLM):
    def _get_logits_processor(self, generation_config, **options):
        generation_config.suppress_tokens = generation_config.banned
        return super()._get_logits_processor(generation_config, **options)


class HasOwnDefault(MistralForCausalLM):
    def _prepare_generation_config(self, generation_config, **options):
        return super()._prepare_generation_config(generation_config, **{"max_new_tokens": 2} | options)


class TouchesItsCache(MistralForCausalLM):
    def _prepare_cache_for_generation(self, generation_config, arguments, *others, **options):
        super()._prepare_cache_for_generation(generation_config, arguments, *others, **options)
        compat.cache_in(arguments).is_touched = True


@pytest.mark.parametrize("kind", [ReadsOwnEntry, HasOwnDefault, TouchesItsCache])
def test_a_models_own_preparations_see_what_stock_shows_them(stock, kind):
    first = int(stock.generate(**prompts(5), max_new_tokens=1)[0, -1])
    stock.__class__, stock.generation_config.banned = kind, [0]
    model = hotlap.tune(copy.deepcopy(stock), strategy="eager")
    assert same(model, stock, **prompts(5), max_new_tokens=5, banned=[first]) and calls(model) == (1, 0)


def test_streamers_and_callbacks_see_what_stock_shows_them(model, stock):
    def run(one):
        seen, streamer = [], Collector()

        def processor(ids, scores):
            seen.append(ids.tolist())
            return scores.roll(1, -1)

        def criterion(ids, scores, **_):
            seen.append(ids.tolist())
            return torch.full((len(ids),), ids.shape[1] >= 9, device=ids.device)

        options = {"logits_processor": [processor], "stopping_criteria": [criterion], "streamer": streamer}
        return one.generate(**prompts(4), max_new_tokens=20, **options).tolist(), seen, streamer.seen

    assert run(model) == run(stock) and calls(model) == (1, 0)


def test_a_second_turn_continues_from_the_returned_cache(model, stock):
    def chat(one):
        name = compat.cache_argument(one)
        first = one.generate(**prompts(6, 3), max_new_tokens=9, return_dict_in_generate=True)
        one.generate(**prompts(8, 8, seed=3), max_new_tokens=9)  # It must not disturb the cache that was handed out.
        ids = torch.cat([first.sequences, prompts(4, 4, seed=1)["input_ids"]], 1)
        mask = torch.cat([prompts(6, 3)["attention_mask"], torch.ones_like(ids[:, 6:])], 1)
        second = one.generate(ids, attention_mask=mask, max_new_tokens=5, **{name: first[name]})
        return second, first[name].get_seq_length(), [layer.keys for layer in first[name].layers]

    torch.testing.assert_close(chat(model), chat(stock), rtol=1e-4, atol=1e-4)
    assert calls(model) == (3, 0)


def test_an_empty_cache_that_was_passed_is_filled(model):
    cache = DynamicCache()
    model.generate(**prompts(5), max_new_tokens=3, **{compat.cache_argument(model): cache})
    assert (cache.get_seq_length(), calls(model)) == (7, (1, 0))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda model: {"num_beams": 2}, "beam search"),
        (lambda model: {"assistant_model": tiny(seed=3), "prompt_lookup_num_tokens": 2}, "assistant_model"),
        (lambda model: {"output_hidden_states": True}, "output_hidden_states"),
        (lambda model: {"position_ids": torch.arange(3, 9, device=DEVICE)[None]}, "position_ids"),
        (lambda model: {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1]], device=DEVICE)}, "on the left"),
        (
            lambda model: {compat.cache_argument(model): StaticCache(model.config, 20), "disable_compile": True},
            "StaticCache",
        ),
    ],
)
def test_other_options_run_the_stock_code_and_say_why_once(model, stock, caplog, options, reason):
    for _ in range(2):
        got, want = (one.generate(**prompts(6) | options(one), max_new_tokens=5) for one in (model, stock))
        assert torch.equal(got, want)
    assert calls(model) == (0, 2) and reason in reasons(model) and reason in str(hotlap.report(model))
    assert sum(reason in record.message for record in caplog.records if record.name == "hotlap") == 1
    assert same(model, stock, **prompts(6), max_new_tokens=5) and calls(model) == (1, 2)


def test_use_cache_none_gives_the_tokens_of_true_and_false(model, stock):
    options = prompts(7, 3) | {"max_new_tokens": 8}
    assert torch.equal(model.generate(**options, use_cache=None), stock.generate(**options, use_cache=False))
    assert calls(model) == (1, 0)


def test_hooks_run_through_the_stock_code(model):
    seen = []
    with model.model.layers[1].register_forward_hook(lambda *_: seen.append(1)):
        model.generate(**prompts(3), max_new_tokens=4)
    model.generate(**prompts(3), max_new_tokens=4)
    assert (len(seen), calls(model)) == (4, (1, 1)) and "hook" in reasons(model)


def test_another_dtype_is_followed(model, stock):
    for dtype in (torch.float16 if BACKEND == "fused" else torch.float64, torch.float32):
        assert same(model.to(dtype), stock.to(dtype), **prompts(3), max_new_tokens=4)
    assert calls(model) == (2, 0), reasons(model)


def test_inference_mode_may_come_and_go(model, stock):
    with torch.inference_mode():
        assert same(model, stock, **prompts(3), max_new_tokens=4, repetition_penalty=2.0)
    assert same(model, stock, **prompts(4), max_new_tokens=4) and calls(model) == (2, 0)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError, torch.OutOfMemoryError])
def test_the_next_call_works_after_an_error(model, stock, error):
    def fail(ids, scores):
        if ids.shape[1] == 6:
            raise error
        return scores

    with pytest.raises(error):
        model.generate(**prompts(3), max_new_tokens=9, logits_processor=[fail])
    assert same(model, stock, **prompts(3), max_new_tokens=9) and calls(model) == (2, 0)


def test_a_callback_may_call_generate(model, stock):
    def nested(ids, scores):
        model.generate(**prompts(2, seed=5), max_new_tokens=2)
        return scores

    got = model.generate(**prompts(3), max_new_tokens=4, logits_processor=[nested])
    assert torch.equal(got, stock.generate(**prompts(3), max_new_tokens=4)) and calls(model) == (1, 4)


@pytest.mark.parametrize("token", [101, -1])
def test_a_token_outside_the_vocabulary_is_a_python_error(model, stock, token):
    for beams in (1, 2):
        with pytest.raises(hotlap.HotlapError, match="outside the model's vocabulary of 101"):
            model.generate(torch.tensor([[3, token]], device=DEVICE), max_new_tokens=2, num_beams=beams)
    assert same(model, stock, **prompts(3), max_new_tokens=3)


def test_threads_and_later_calls_leave_results_alone(model, stock):
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_scores": True}
    batches = [prompts(*range(2, 3 + seed % 3), seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda batch: model.generate(**batch, **options), batches))
    for batch, got in zip(batches, outputs, strict=True):
        want = stock.generate(**batch, **options)
        torch.testing.assert_close((got.sequences, got.scores), (want.sequences, want.scores), rtol=1e-4, atol=1e-4)
    assert calls(model) == (8, 0)


def test_copies_are_ordinary_untuned_models(model, stock, tmp_path):
    assert same(model, stock, **prompts(3), max_new_tokens=3)
    assert model.state_dict().keys() == stock.state_dict().keys()
    model.save_pretrained(tmp_path)
    torch.save(model, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    twins = [copy.deepcopy(model), loaded, type(model).from_pretrained(tmp_path).to(DEVICE)]
    with torch.no_grad():
        model.lm_head.weight.neg_()
    for twin in twins:
        assert same(twin, stock, **prompts(3), max_new_tokens=3)
    assert calls(model) == (1, 0)
    assert same(hotlap.tune(twins[0], strategy=BACKEND), stock, **prompts(3), max_new_tokens=3)
    assert calls(twins[0]) == (1, 0)


def test_a_second_turn_may_pass_only_its_new_tokens(model, stock):
    def chat(one):
        name = compat.cache_argument(one)
        first = one.generate(**prompts(2), max_new_tokens=2, return_dict_in_generate=True)
        ids = torch.cat([first.sequences[:, -1:], prompts(7, seed=1)["input_ids"]], 1)
        mask = ids.new_ones(1, 3 + 8)
        return one.generate(ids, attention_mask=mask, max_new_tokens=6, **{name: first[name]}).tolist()

    assert chat(model) == chat(stock) and calls(model) == (2, 0)


def test_the_default_device_does_not_matter(model, stock):
    batch = prompts(5, 2)
    want = stock.generate(**batch, max_new_tokens=4)
    with torch.device("meta"):
        got = model.generate(**batch, max_new_tokens=4)
    assert torch.equal(got, want) and calls(model) == (1, 0)


def test_a_huge_length_limit_costs_nothing(model, stock):
    assert same(model, stock, **prompts(3), max_new_tokens=10**12, eos_token_id=list(range(50)))
    assert calls(model) == (1, 0)


def test_a_callback_may_wait_for_another_threads_call(model, monkeypatch):
    monkeypatch.setattr("hotlap.llm.routing.STALL_SECONDS", 0.05)

    def waiting(ids, scores):
        pool.submit(model.generate, **prompts(2), max_new_tokens=1).result(timeout=60)
        return scores

    with ThreadPoolExecutor(1) as pool:
        model.generate(**prompts(3), max_new_tokens=1, logits_processor=[waiting])
    assert calls(model) == (1, 1) and "stalled" in reasons(model)


def test_generate_may_be_wrapped_after_tuning(model, stock):
    tuned = model.generate
    model.generate = lambda **options: tuned(**options)
    assert same(model, stock, **prompts(3), max_new_tokens=2)
    model.generate = tuned
    assert calls(model) == (1, 0)


def _with_own_inputs():
    class Own(type(model := tiny())):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            return super().prepare_inputs_for_generation(*args, **kwargs)

    model.__class__ = Own
    return model


def _long_rope_llama():
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "original_max_position_embeddings": 60}
    return tiny(rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, **factors})


@pytest.mark.parametrize(
    ("make", "reason"),
    [(_with_own_inputs, "of its own"), (_long_rope_llama, "long-rope"), (lambda: tiny(sliding_window=300), "window")],
)
def test_models_whose_stock_loop_does_more_run_it(make, reason):
    model = hotlap.tune(make(), backends=["eager"])
    assert same(model, make(), **prompts(58), max_new_tokens=6) and reason in reasons(model)


def test_a_cache_is_used_under_its_older_name_too(model, stock):
    def two_turns(model):
        cache = DynamicCache(config=model.config)
        model.generate(**prompts(9), max_new_tokens=1, past_key_values=cache)
        new = {"input_ids": prompts(3, seed=1)["input_ids"], "attention_mask": prompts(12)["attention_mask"]}
        return model.generate(**new, max_new_tokens=4, past_key_values=cache).tolist(), cache.get_seq_length()

    assert two_turns(model) == two_turns(stock) and calls(model) == (2, 0)


def test_edits_to_the_generation_config_count_at_once(model, stock):
    for one in (model, stock):
        one.generation_config.suppress_tokens = [0]
    for _ in range(3):
        assert same(model, stock, **prompts(5), max_new_tokens=4)
        first = int(stock.generate(**prompts(5), max_new_tokens=1)[0, -1])
        for one in (model, stock):
            one.generation_config.suppress_tokens.append(first)
    model.config.top_k = 3
    with pytest.raises(ValueError, match="generation_config"):
        model.generate(**prompts(5), max_new_tokens=1)
    assert calls(model) == (3, 1)

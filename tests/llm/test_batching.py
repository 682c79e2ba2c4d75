"""`hotlap.generate`, and transformers' `generate_batch`."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import ContinuousBatchingConfig, GenerationConfig

import hotlap
from hotlap.hf.requests import OPTIONS, RequestReader
from tests.models import DEVICE, alone, calls, logits_of, reasons, tiny, winners

REQUESTS = [
    {"input_ids": [5, 6, 7], "max_new_tokens": 4},
    {"input_ids": list(range(2, 40)), "max_new_tokens": 3, "do_sample": True, "top_p": 0.8, "seed": 3},
    {"input_ids": [9], "max_new_tokens": 5, "repetition_penalty": 2.0},
]


@pytest.fixture(scope="module")
def _tuned():
    return hotlap.tune(tiny(), backends=["eager"])


@pytest.fixture
def model():
    return hotlap.tune(tiny(), backends=["eager"])


def tokens(results):
    return [result.tokens for result in results]


@pytest.mark.parametrize("backend", ["eager", "fused"])
def test_it_is_one_call_that_answers_in_order(backend):
    model = hotlap.tune(tiny("qwen3"), strategy=backend)
    results = hotlap.generate(model, iter(REQUESTS))
    assert tokens(results) == [alone(tiny("qwen3"), request) for request in REQUESTS]
    assert {(one.finish_reason, one.logprobs, one.text) for one in results} == {("length", None, None)}
    assert (winners(model), calls(model)) == ([backend] * 2, (1, 0))
    assert hotlap.generate(model, []) == []


def test_a_requests_options_come_before_the_calls_and_those_before_the_models(model):
    model.generation_config.max_new_tokens = 2
    assert [len(one.tokens) for one in hotlap.generate(model, [[5], np.array([6, 7]), torch.tensor([8])])] == [2] * 3
    requests = [[5], {"input_ids": [5], "max_new_tokens": 4}, {"input_ids": [5], "max_length": 6}]
    assert [len(one.tokens) for one in hotlap.generate(model, requests, max_new_tokens=3)] == [3, 4, 5]


def test_an_eos_is_included_and_stops_only_its_own_request(model):
    (whole,) = tokens(hotlap.generate(model, [[5, 6]], max_new_tokens=6))
    requests = [{"input_ids": [5, 6], "eos_token_id": whole[2]}, [5, 6]]
    results = hotlap.generate(model, requests, max_new_tokens=6)
    assert [(one.tokens, one.finish_reason) for one in results] == [(whole[:3], "stop"), (whole, "length")]


def test_a_request_ends_with_the_models_positions():
    model = hotlap.tune(tiny("gpt2", max_position_embeddings=64), backends=["eager"])
    (result,) = hotlap.generate(model, [[5] * 60], max_new_tokens=99)
    assert (len(result.tokens), result.finish_reason) == (4, "length")


def test_log_probabilities_are_the_models_own(model):
    request = {"input_ids": [5, 6, 7], "max_new_tokens": 4, "repetition_penalty": 3.0, "logprobs": True}
    result, other = hotlap.generate(model, [request, [8]])
    ids = torch.tensor([request["input_ids"]], device=DEVICE)
    logits = logits_of(tiny(), 4, input_ids=ids, repetition_penalty=3.0)[0]
    want = logits.log_softmax(-1)[range(4), result.tokens].tolist()
    assert result.logprobs == pytest.approx(want, abs=1e-4) and other.logprobs is None


def test_requests_without_a_seed_draw_from_pytorchs_generator(model):
    def sampled(seed):
        torch.manual_seed(seed)
        return tokens(hotlap.generate(model, [[5]] * 2, do_sample=True))

    first = sampled(0)
    assert first[0] != first[1] and sampled(0) == first != sampled(1)


def test_a_seeded_request_leaves_pytorchs_generator_alone(model):
    torch.manual_seed(0)
    want = torch.rand(1, device=DEVICE)
    torch.manual_seed(0)
    hotlap.generate(model, REQUESTS)
    assert torch.equal(torch.rand(1, device=DEVICE), want)


def test_off_the_fast_path_stock_gives_the_same_results(model):
    want = hotlap.generate(model, REQUESTS, logprobs=True)
    model.lm_head.register_forward_hook(lambda *_: None)
    got = hotlap.generate(model, REQUESTS, logprobs=True)
    assert tokens(got) == tokens(want) and got[1].logprobs == pytest.approx(want[1].logprobs, abs=1e-4)
    assert calls(model) == (1, 1) and "hook" in reasons(model)


def test_an_adapter_is_used():
    def adapted():
        return get_peft_model(tiny(), LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).eval()

    model = hotlap.tune(adapted(), backends=["eager"])
    assert tokens(hotlap.generate(model, REQUESTS)) == [alone(adapted(), request) for request in REQUESTS]
    assert calls(model) == (1, 0)


def test_quantised_steps_give_what_they_give_in_generate():
    model = hotlap.tune(tiny(), backends=["eager"], quantize="int8")
    assert tokens(hotlap.generate(model, REQUESTS)) == [alone(model, request) for request in REQUESTS]
    assert calls(model) == (4, 0)


def test_a_model_that_was_tuned_for_single_rows_takes_turns_and_says_so():
    model = hotlap.tune(tiny(), backends=["eager"], batch_sizes=[1])
    assert tokens(hotlap.generate(model, REQUESTS)) == [alone(tiny(), request) for request in REQUESTS]
    assert calls(model) == (1, 0) and "one at a time" in str(hotlap.report(model))


@pytest.mark.parametrize(("progress", "shown"), [(True, True), (False, False), (None, False)])
def test_the_progress_bar(model, capsys, progress, shown):
    hotlap.generate(model, REQUESTS, progress=progress)
    assert ("3/3" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([], "empty"),
        ([5, 101], "token id 101 is outside"),
        ([-1], "token id -1 is outside"),
        ([1.5], "flat list of token ids"),
        ([[5, 6]], "flat list of token ids"),
        (None, "flat list of token ids"),
        ([5] * 700, "700 positions: shorten it"),
        ("Hello", "pass tokenizer="),
        ({"max_new_tokens": 3}, "exactly one of input_ids"),
        ({"input_ids": [5], "temprature": 1.0}, "unknown option 'temprature'"),
        ({"input_ids": [5], "max_new_tokens": 0}, "a whole number from 1"),
        ({"input_ids": [5], "top_p": float("nan")}, "a number from 0 to 1"),
        ({"input_ids": [5], "do_sample": True, "temperature": 0}, "pass do_sample=False"),
        ({"input_ids": [5], "do_sample": "no"}, "True or False"),
        ({"input_ids": [5], "eos_token_id": "</s>"}, "expected a token id"),
        ({"input_ids": [5], "bad_words_ids": [[500]]}, "refused its options"),
        ({"input_ids": [5], "forced_eos_token_id": 500, "max_new_tokens": 3}, "refused its options"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_named_before_any_work(_tuned, bad, message):
    with pytest.raises(hotlap.HotlapError, match=f"request 2: .*{message}"):
        hotlap.generate(_tuned, [[5], [6], bad])
    assert calls(_tuned) == (0, 0)


@pytest.mark.parametrize(("decay", "words"), [([-(2**60), 3], "transformers refused"), ([1], "a start and a factor")])
def test_a_bad_length_penalty_is_refused_at_once(_tuned, decay, words):
    with pytest.raises(hotlap.HotlapError, match=words):
        hotlap.generate(_tuned, [[5]], exponential_decay_length_penalty=decay, eos_token_id=1)


def test_bad_calls(model):
    with pytest.raises(hotlap.HotlapError, match="put it in a list"):
        hotlap.generate(model, "Hello")
    with pytest.raises(hotlap.HotlapError, match=r"call hotlap\.tune"):
        hotlap.generate(tiny(), [[5]])
    with pytest.raises(hotlap.HotlapError, match="causal language model"):
        hotlap.generate(torch.nn.Linear(1, 1), [[5]])
    model.generation_config.num_beams = 2
    with pytest.raises(hotlap.HotlapError, match="num_beams"):
        hotlap.generate(model, [[5]])


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 120) | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.just([5, 6]) | VALUES, st.dictionaries(st.sampled_from(sorted({*OPTIONS, "attention_mask"})), VALUES, max_size=2)
)
def test_any_request_is_read_or_refused_in_words(_tuned, prompt, options):
    reader = RequestReader(_tuned, _tuned.generate.defaults, None, {})
    try:
        (request,) = reader.read_all([{"input_ids": prompt, **options}])
    except hotlap.HotlapError as error:
        assert str(error).startswith("request 0: ")
    else:
        assert request.prompt and request.max_new_tokens >= 1


def _fields(results):
    return [(key, one.request_id, one.prompt_ids, one.generated_tokens, one.status) for key, one in results.items()]


@pytest.mark.parametrize("options", [{}, {"eos_token_id": list(range(40))}, {"repetition_penalty": 2.0}], ids=str)
def test_generate_batch_gives_transformers_own_results(model, options):
    inputs = [request["input_ids"] for request in REQUESTS]
    config = GenerationConfig(**{"max_new_tokens": 6, "do_sample": False, "eos_token_id": -1} | options)
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64, return_logprobs=True, use_cuda_graph=False)

    def run(model):
        return model.generate_batch(inputs, copy.deepcopy(config), copy.deepcopy(batching), progress_bar=False)

    got, want = run(model), run(tiny())
    assert _fields(got) == _fields(want) and calls(model) == (1, 0)
    for key, result in got.items():
        assert type(result) is type(want[key]) and result.logprobs == pytest.approx(want[key].logprobs, abs=1e-3)


def test_generate_batch_names_the_samples_of_a_prompt_as_transformers_does(model):
    config = GenerationConfig(max_new_tokens=6, do_sample=True, num_return_sequences=3, eos_token_id=-1)

    def run(model):
        batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64, use_cuda_graph=False)
        return model.generate_batch([[5, 6], [7]], copy.deepcopy(config), batching, progress_bar=False)

    got = run(model)
    assert list(got)[:3] == ["req_0__child#0", "req_0__child#1", "req_0"] and calls(model) == (1, 0)
    assert set(run(tiny())) in (set(got), {"req_0", "req_1"})  # transformers 5.17 loses the other samples.
    assert len({tuple(result.generated_tokens) for result in got.values()}) == 6


def test_generate_batch_leaves_to_transformers_what_only_it_serves(model):
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64, use_cuda_graph=False)
    config = GenerationConfig(max_new_tokens=2, eos_token_id=-1)
    (result,) = model.generate_batch([[5]], config, batching, record_timestamps=True, progress_bar=False).values()
    assert len(result.timestamps) == 2 and calls(model) == (0, 1) and "record_timestamps" in reasons(model)
    assert "generate_batch" not in vars(hotlap.untune(model))

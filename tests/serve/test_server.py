"""The real `openai` client against a served tiny model."""

import asyncio
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model

import hotlap
from hotlap.bench.loading import load_config, load_model
from hotlap.bench.spec import ModelSpec
from hotlap.engine.executor import Executor
from hotlap.serve.adapters import parse_adapters, with_adapters
from tests.models import DEVICE, calls, reasons
from tests.serve.served import (
    KEY,
    PATIENCE,
    SCRIPTS,
    TOKENIZER,
    chat,
    serving,
    small,
    stock_text,
    stock_tokens,
    wait_until,
)

# OpenAI has retired its own models for /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

GREEDY = {"model": "tiny", "temperature": 0}
LEFT = 'responses_total{status="499"}'


def tuned(model):
    return hotlap.tune(model, backends=["eager"])


@pytest.fixture(scope="module")
def stock():
    return small()


@pytest.fixture(scope="module")
def _shared():
    model = tuned(small())
    with serving(model, send_buffer=4096) as endpoint:
        yield model, endpoint


@pytest.fixture
def api(_shared):
    model, endpoint = _shared
    yield endpoint
    endpoint.wait_until_idle()
    assert (calls(model)[1], endpoint.metric("kv_pages_in_use")) == (0, 0)


class Steps:
    """The engine takes a step only when it is let."""

    def __init__(self):
        self.permits = threading.Semaphore(0)
        self.is_free = False
        self.rows = []

    def free(self):
        self.is_free = True
        self.permits.release()


@pytest.fixture
def steps(api, monkeypatch):
    steps, run = Steps(), Executor.run

    def held(executor, runner, spans):
        assert steps.is_free or steps.permits.acquire(timeout=PATIENCE)
        steps.rows.append([span.end - span.start for span in spans])
        return run(executor, runner, spans)

    monkeypatch.setattr(Executor, "run", held)
    yield steps
    steps.free()


def streamed(chunks):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)


def test_32_streams_at_once_equal_stocks_text(api, stock, steps):
    prompts = [chat(f"{SCRIPTS[index % 7 :]} {index}") for index in range(32)]

    async def ask_all():
        async with api.new_client() as client:
            streams = [
                await client.chat.completions.create(messages=prompt, max_tokens=16, stream=True, **GREEDY)
                for prompt in prompts
            ]
            steps.free()
            return [[chunk async for chunk in stream] for stream in streams]

    answers = asyncio.run(ask_all())
    expected = [stock_tokens(stock, prompt, 16) for prompt in prompts]
    texts = TOKENIZER.batch_decode(expected, skip_special_tokens=True)
    assert [streamed(chunks) for chunks in answers] == texts
    assert max(map(len, steps.rows)) == 32
    # No token holds a whole character beyond ASCII, so each of these spans several.
    assert {len(character.encode()) for character in "".join(texts).replace("\ufffd", "")} >= {1, 2, 3}
    for chunks in answers:
        assert chunks[0].choices[0].delta.role == "assistant"
        assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_a_chat_gets_its_answer_in_openais_format(api, stock):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    status, text = api.call("/v1/chat/completions", GREEDY | {"messages": messages, "tools": [], "stop": None})
    answer = openai.types.chat.ChatCompletion.model_validate_json(text, strict=True)
    assert answer.choices[0].message.content == stock_text(stock, [{"role": "system", "content": "a\nb"}], 20)
    assert (status, answer.usage.prompt_tokens, answer.usage.completion_tokens) == (200, 22, 20)
    assert [model.id for model in api.client.models.list()] == [api.client.models.retrieve("tiny").id] == ["tiny"]


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_of_each_prompt_draws_with_a_seed_of_its_own(api, stock, stream):
    options = {"model": "tiny", "prompt": ["ab", list(b"cde")], "n": 2, "seed": 5, "temperature": 0.9, "top_p": 0.95}
    if stream:
        chunks = list(api.client.completions.create(**options, stream=True, stream_options={"include_usage": True}))
    else:
        chunks = [api.client.completions.create(**options)]
    texts = [""] * 4
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        texts[choice.index] += choice.text
    sampling = {"do_sample": True, "temperature": 0.9, "top_p": 0.95, "top_k": 0}
    assert texts == [
        stock_text(stock, prompt, 16, seed=seed, **sampling) for prompt in ("ab", "cde") for seed in (5, 6)
    ]
    assert (chunks[-1].usage.prompt_tokens, chunks[-1].usage.completion_tokens) == (5, 64)


def test_a_stop_string_ends_the_text_and_the_work(api, stock, steps):
    tokens = stock_tokens(stock, "ab", 16)
    whole = TOKENIZER.decode(tokens)
    stop = next(whole[at : at + 2] for at in range(3, 14) if whole[at : at + 2].isascii())
    steps.permits.release(20)
    answer = api.client.completions.create(prompt="ab", stop=stop, max_tokens=690, **GREEDY)
    steps.free()
    api.wait_until_idle()
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (whole[: whole.index(stop)], "stop")
    assert stop in TOKENIZER.decode(tokens[: answer.usage.completion_tokens])
    assert len(steps.rows) <= 21


def test_text_that_only_starts_like_a_stop_string_is_sent_in_the_end(api, stock):
    whole = stock_text(stock, chat("a"), 9)
    options = GREEDY | {"max_completion_tokens": 9, "stop": [whole[-3:] + "never"], "stream": True}
    assert streamed(api.client.chat.completions.create(messages=chat("a"), **options)) == whole


def check_logprobs(api, stock):
    tokens = stock_tokens(stock, "user: a\nassistant:", 5)
    ids = torch.tensor([[*b"user: a\nassistant:", *tokens[:-1]]], device=DEVICE)
    top = stock(ids).logits[0, -5:].log_softmax(-1).topk(3).values.tolist()
    chunks = api.client.chat.completions.create(
        messages=chat("a"), max_tokens=5, logprobs=True, top_logprobs=3, stream=True, **GREEDY
    )
    content = [one for chunk in list(chunks)[1:] for one in chunk.choices[0].logprobs.content]
    assert b"".join(bytes(one.bytes) for one in content).decode(errors="replace") == TOKENIZER.decode(tokens)
    for one, expected in zip(content, top, strict=True):
        assert [other.logprob for other in one.top_logprobs] == pytest.approx(expected, abs=1e-4)
        assert (one.token, one.logprob) == (one.top_logprobs[0].token, one.top_logprobs[0].logprob)
    answer = api.client.completions.create(prompt="user: a\nassistant:", max_tokens=5, logprobs=2, **GREEDY)
    logprobs = answer.choices[0].logprobs
    assert logprobs.tokens == [one.token for one in content] and len(logprobs.text_offset) == 5
    assert logprobs.token_logprobs == pytest.approx([row[0] for row in top], abs=1e-4)
    assert [len(listed) for listed in logprobs.top_logprobs] == [2] * 5


def check_penalties(api, stock):
    bias = {65: 9.0, 66: 8.5, 0: -100.0}
    tokens = []
    for _ in range(16):
        scores = stock(torch.tensor([[65, 66, *tokens]], device=DEVICE)).logits[0, -1].tolist()
        for token in {65, 66, *tokens}:
            scores[token] *= 1.3 if scores[token] < 0 else 1 / 1.3
        for token in range(len(scores)):
            scores[token] += bias.get(token, 0) - 1.5 * tokens.count(token) - 0.7 * (token in tokens)
        tokens.append(scores.index(max(scores)))
    options = {"logit_bias": bias, "frequency_penalty": 1.5, "presence_penalty": 0.7}
    answer = api.client.completions.create(prompt="AB", extra_body={"repetition_penalty": 1.3}, **options, **GREEDY)
    assert answer.choices[0].text == TOKENIZER.decode(tokens, skip_special_tokens=True)
    assert {65, 66} < set(tokens)


@pytest.mark.parametrize("check", [check_logprobs, check_penalties])
def test_options_follow_their_definitions(api, stock, check):
    check(api, stock)


@pytest.mark.slow
def test_a_model_without_a_fast_path_streams_the_same_and_says_so(stock):
    model = tuned(small())
    seen, go_on = [], threading.Event()

    def hold_the_third_step(*_):
        seen.append(None)
        assert len(seen) != 3 or go_on.wait(PATIENCE)

    model.model.norm.register_forward_hook(hold_the_third_step)
    with serving(model) as api:
        options = GREEDY | {"prompt": "a", "logit_bias": {"65": 100}, "max_tokens": 690, "stream": True}
        with api.client.completions.create(**options) as chunks:
            assert next(chunks).choices[0].text.startswith("A")
        wait_until(lambda: api.metric(LEFT) == 1)
        go_on.set()
        api.wait_until_idle()
        assert len(seen) <= 3
        seen += [None] * 3
        check_logprobs(api, stock)
        check_penalties(api, stock)
        assert (api.metric('sequences_total{path="stock"}'), api.metric('sequences_total{path="fast"}')) == (4, 0)
    assert "hook" in reasons(model)


@pytest.mark.slow
def test_the_checkpoints_eos_and_sampling_defaults_apply(stock):
    model = tuned(small())
    sampling = {"do_sample": True, "temperature": 0.5, "top_k": 3}
    tokens = stock_tokens(stock, "ab", 8, seed=1, **sampling)
    model.generation_config.update(**sampling, eos_token_id=tokens[-1])
    with serving(model) as api:
        (choice,) = api.client.completions.create(model="tiny", prompt="ab", seed=1).choices
    assert (choice.text, choice.finish_reason) == (TOKENIZER.decode(tokens[: tokens.index(tokens[-1]) + 1]), "stop")


def test_a_later_request_reuses_the_prefix_of_an_earlier_one(api, steps):
    steps.free()
    for last in "xy":
        api.client.completions.create(prompt="p" * 160 + last, max_tokens=1, **GREEDY)
    assert steps.rows == [[161], [1]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages_at_the_next_step(api, steps, stream):
    left = api.metric(LEFT)
    with api.send({"prompt": "abc", "max_tokens": 690, "n": 2, "stream": stream}):
        steps.permits.release(2)
        wait_until(lambda: len(steps.rows) == 2 and api.metric("kv_pages_in_use"))
    wait_until(lambda: api.metric(LEFT) == left + 1)
    steps.free()
    api.wait_until_idle()
    assert len(steps.rows) <= 3


@pytest.mark.slow
def test_1000_requests_with_random_disconnects_leave_no_page_in_use(api, stock):
    prompts = ["shared " * index + "end" for index in range(8)]
    expected = {prompt: stock_text(stock, prompt, 12) for prompt in prompts}
    left = api.metric(LEFT)

    def ask(index):
        rng = random.Random(index)
        prompt = rng.choice(prompts)
        match rng.choice(["stays", "leaves at once", "leaves midway"]):
            case "stays":
                answer = api.client.completions.create(prompt=prompt, max_tokens=12, **GREEDY)
                assert answer.choices[0].text == expected[prompt]
            case "leaves at once":
                api.send({"prompt": prompt, "max_tokens": 600, "stream": rng.random() < 0.5}).close()
            case "leaves midway":
                with api.client.completions.create(model="tiny", prompt=prompt, max_tokens=600, stream=True) as chunks:
                    for _ in range(rng.randint(1, 8)):
                        next(chunks, None)

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(ask, range(1000)))
    api.wait_until_idle()
    worker = api.server.worker
    assert api.metric(LEFT) - left > 300
    assert not (worker.stream.pages_in_use or worker.stream.batcher.sampler.states or api.server.routes.jobs)


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_nobody(api, stock):
    options = {"prompt": "ab", "max_tokens": 60, "n": 32, "logprobs": 5, "stream": True, "temperature": 0}
    before = api.metric("completion_tokens_total")
    with api.send(options, receive_buffer=4096) as slow:
        wait_until(lambda: api.metric("completion_tokens_total") == before + 32 * 60)
        assert api.client.completions.create(prompt="c", **GREEDY).choices[0].text == stock_text(stock, "c", 16)
        assert api.metric("kv_pages_in_use") == 0 and api.metric("open_sequences") >= 32
        with slow.makefile("rb") as lines:
            events = iter(lambda: next(line for line in lines if line.startswith(b"data: ")), b"data: [DONE]\n")
            choices = [json.loads(event[6:])["choices"][0] for event in events]
    assert "".join(choice["text"] for choice in choices if choice["index"] == 31) == stock_text(stock, "ab", 60)


@pytest.mark.parametrize("header", [None, "Bearer wrong", f"Basic {KEY}", "Bearer é", "Bearer "])
def test_only_health_needs_no_key(api, header):
    headers = {"Authorization": header} if header else {}
    for path, body in {
        "/v1/models": None,
        "/metrics": None,
        "/v1/completions": "{",
        "/v1/chat/completions": "",
    }.items():
        status, text = api.call(path, body, headers)
        assert (status, json.loads(text)["error"]["code"]) == (401, "invalid_api_key")
    assert api.call("/health", headers=headers)[0] == 200


def test_the_client_raises_its_own_errors(api):
    with pytest.raises(openai.AuthenticationError):
        api.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="choose from tiny"):
        api.client.completions.create(model="gpt-4", prompt="a")
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings is not served"):
        api.client.embeddings.create(model="tiny", input="a")
    with pytest.raises(openai.APIStatusError, match="max_body_bytes") as raised:
        api.client.completions.create(model="tiny", prompt="a" * 100_000)
    assert raised.value.status_code == 413


def test_the_client_is_the_first_to_drop_an_idle_connection(api):
    assert api.server.http.config.timeout_keep_alive > 2 * openai.DEFAULT_CONNECTION_LIMITS.keepalive_expiry


def test_a_body_of_unstated_length_has_the_same_limit(api):
    assert api.call("/v1/completions", iter([b" " * 60_000] * 2))[0] == 413


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"a": NaN}', b"\xff", b"[" * 50_000], ids=range(6))
def test_bad_json_is_a_400(api, body):
    status, text = api.call("/v1/chat/completions", body)
    assert status == 400 and "JSON" in json.loads(text)["error"]["message"]


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"messages": chat([IMAGE])}, "messages", "started without --images"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role", "'assistant'"),
        ({"messages": chat("a" * 700)}, "messages", "shorten it"),
        ({"response_format": {"type": "json_object"}}, "response_format", "leave it out"),
        ({"tool_choice": "required"}, "tool_choice", "leave it out"),
        ({"max_tokens": 699}, "max_tokens", "lower max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "only one"),
        ({"temperature": 2.5}, "temperature", "less than or equal to 2"),
        ({"stop": [""]}, "stop.0", "at least 1"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, "logit_bias", "outside the vocabulary"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
    ],
)
def test_what_is_not_served_is_a_400_that_names_it(api, options, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as raised:
        api.client.chat.completions.create(**{"model": "tiny", "messages": chat("a")} | options)
    assert (raised.value.param, raised.value.type) == (param, "invalid_request_error")


def test_a_full_queue_is_a_429_until_there_is_room(api, steps):
    with pytest.raises(openai.BadRequestError, match="split it"):
        api.client.completions.create(prompt=["a"] * 3, n=100, **GREEDY)
    with api.send({"prompt": ["a", "b"], "n": 128}):
        wait_until(lambda: api.metric("open_sequences") == 256)
        with pytest.raises(openai.RateLimitError, match="max_requests"):
            api.client.completions.create(prompt="a", **GREEDY)
    wait_until(lambda: api.metric("open_sequences") == 0)
    steps.free()
    assert api.client.completions.create(prompt="a", max_tokens=1, **GREEDY).usage.completion_tokens == 1


@pytest.mark.slow
def test_a_request_with_nan_logits_fails_alone(stock):
    model = tuned(small())
    model.get_input_embeddings().weight.data[ord("!")] = torch.nan
    with serving(model) as api:
        with pytest.raises(openai.InternalServerError, match="inf or nan"):
            api.client.completions.create(model="tiny", prompt="!")
        with pytest.raises(openai.APIError, match="inf or nan"):
            list(api.client.completions.create(model="tiny", prompt="!", stream=True))
        answer = api.client.completions.create(prompt="a", max_tokens=3, **GREEDY)
    assert (answer.choices[0].text, calls(model)) == (stock_text(stock, "a", 3), (3, 0))


@pytest.mark.slow
def test_a_broken_engine_answers_503_and_ends_the_server(monkeypatch):
    with serving(tuned(small())) as api:
        monkeypatch.setattr(Executor, "run", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match=r"503.*ZeroDivisionError"):
            api.client.completions.create(prompt="a", **GREEDY)
        wait_until(lambda: api.errors)
    assert isinstance(api.errors[0], hotlap.HotlapError)


@pytest.mark.slow
def test_adapters_are_model_names(tmp_path, stock):
    expected = {"tiny": stock_text(stock, "ab", 16)}
    for seed, name in enumerate(["first", "second"]):
        base = small()
        torch.manual_seed(seed)
        adapted = get_peft_model(base, LoraConfig(r=4, lora_alpha=16, init_lora_weights=False)).eval()
        adapted.save_pretrained(tmp_path / name)
        expected[name] = stock_text(adapted, "ab", 16)
    adapters = parse_adapters([f"first={tmp_path / 'first'}", str(tmp_path / "second")], "tiny")
    model = tuned(with_adapters(small(), adapters))
    with serving(model, tuple(adapters)) as api, ThreadPoolExecutor() as pool:
        assert api.server.worker.stream.plan.mixed is not None  # CUDA graphs could no longer be captured.
        names = [one.id for one in api.client.models.list()]
        answers = pool.map(lambda name: api.client.completions.create(model=name, prompt="ab", temperature=0), names)
        assert {answer.model: answer.choices[0].text for answer in answers} == expected
    assert len(set(expected.values())) == 3 and calls(model) == (3, 0)


@pytest.mark.slow
def test_an_adapter_that_requests_cannot_choose_is_refused_at_the_start():
    model = tuned(get_peft_model(small(), LoraConfig(r=4, use_dora=True), "dora").eval())
    with pytest.raises(hotlap.HotlapError, match="not plain LoRA"), serving(model, ("dora",)):
        pass


def saved_adapters(folder, **configs):
    small().save_pretrained(folder / "base")
    for name, options in configs.items():
        adapted = get_peft_model(small(), LoraConfig(r=4, **options))
        adapted.active_peft_config.base_model_name_or_path = str(folder / "base")
        adapted.save_pretrained(folder / name)
    return {name: folder / name for name in configs}


def test_an_adapters_folder_as_the_model_takes_no_more_adapters(tmp_path):
    adapters = saved_adapters(tmp_path, own={}, other={})
    spec = ModelSpec(str(adapters.pop("own")), "cpu")
    model = load_model(spec, load_config(spec))
    assert with_adapters(model, {}) is model
    with pytest.raises(hotlap.HotlapError, match="is an adapter already"):
        with_adapters(model, adapters)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapter_that_changes_the_base_model_is_refused(tmp_path):
    adapters = saved_adapters(
        tmp_path, with_embeddings={"target_modules": ["embed_tokens"]}, pissa={"init_lora_weights": "pissa"}
    )
    with pytest.raises(hotlap.HotlapError, match='pissa" changes the base model'):
        with_adapters(small(), adapters)


def test_adapters_that_copy_different_modules_are_refused(tmp_path):
    adapters = saved_adapters(tmp_path, plain={}, with_head={"modules_to_save": ["lm_head"]})
    with_adapters(small(), {"with_head": adapters["with_head"]})
    with pytest.raises(hotlap.HotlapError, match="modules_to_save differ"):
        with_adapters(small(), adapters)

"""Calls with images give stock's results on the fast path, or say why they ran the stock code."""

import contextlib
import copy
import dataclasses
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, DynamicCache

import hotlap
from hotlap.engine.kv_cache import KVCache
from hotlap.engine.scheduler import Scheduler
from hotlap.hf import compat, images
from hotlap.models.registry import WITH_IMAGES
from tests.llm.drafting import cheap_checks  # noqa: F401
from tests.models import BASE, DEVICE, Collector, calls, candidates, logits_of, reasons, sharpen, tiny, winners
from tests.test_docs import PAGES, blocks
from tests.vision_models import IMAGE, QWEN3_VIT, QWEN_TOKENS, VISION_SHAPES, processed, tiny_vlm

CLOSE = {"rtol": 2e-4, "atol": 2e-4}
ONE = [3, "image", 2]
MIXED = [2, "image", 1, "image", 3], [5], ["image", 9]
WITH_VIDEO = [kind for kind in VISION_SHAPES if kind.startswith(("qwen", "gemma4"))]
CLOSE_RELATIVES = ("gemma4_unified", "qwen2_vl", "qwen3_5_moe", "smolvlm")
ROOT = Path(__file__).parents[2]

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def _runs_ahead(monkeypatch):
    monkeypatch.setattr("hotlap.engine.engine.RUNS_AHEAD_ON", ("cuda", "cpu"))


def pair(kind, backend="eager", dtype=torch.float32, **options):
    model = hotlap.tune(tiny_vlm(kind, dtype), strategy=backend, **options)
    assert winners(model)[1] == backend
    return model, tiny_vlm(kind, dtype)


def assert_same(model, stock, new_tokens=4, **call):
    torch.testing.assert_close(logits_of(model, new_tokens, **call), logits_of(stock, new_tokens, **call), **CLOSE)


def alone(stock, request):
    """Its new tokens, and their log-probabilities."""
    torch.manual_seed(request.get("seed", 0))
    call = {name: value for name, value in request.items() if name != "seed"}
    out = stock.generate(**call, return_dict_in_generate=True, output_logits=True)
    tokens = out.sequences[0, request["input_ids"].shape[1] :]
    return tokens.tolist(), torch.cat(out.logits).log_softmax(1).gather(1, tokens[:, None])[:, 0].tolist()


def test_every_type_with_images_is_tested_and_fused():
    assert set(VISION_SHAPES) == set(images.IMAGE_MODELS) == set(WITH_IMAGES)


def with_an_images_positions_mirrored(ids, prepared):
    positions, is_image = prepared["position_ids"].clone(), ids == IMAGE
    positions[..., is_image] = positions[..., is_image].flip(-1)
    return prepared | {"position_ids": positions}


def with_an_image_read_one_way(ids, prepared):
    return prepared | {name: 0 * prepared[name] for name in prepared.keys() & images.TOKEN_TYPES}


@pytest.mark.parametrize("kind", [slow(kind) if kind in CLOSE_RELATIVES else kind for kind in VISION_SHAPES])
def test_images_videos_and_text_give_stocks_logits(monkeypatch, kind):
    model, stock = pair(kind)
    batches = [[ONE], MIXED, [[7], [4]]]
    if kind in WITH_VIDEO:
        batches.append([[2, "video", 2, "image", 1], [1, "video", 4]])
    if kind not in images.THREE_AXES:
        batches.append([[3, "image"]])
    for rows in batches:
        assert_same(model, stock, 6, **processed(model, *rows))
    assert calls(model) == (len(batches), 0), reasons(model)
    assert model.generate.plan.guard.holds()

    # The comparison does see a bug, and in the later tokens too.
    right, batch = compat.prefill, processed(model, ONE)
    for bug in [with_an_images_positions_mirrored] + [with_an_image_read_one_way] * kind.startswith("gemma"):
        monkeypatch.setattr(compat, "prefill", lambda m, ids, c, given, bug=bug: right(m, ids, c, bug(ids, given)))
        assert (logits_of(model, 2, **batch) - logits_of(stock, 2, **batch))[:, 1].abs().max() > 10 * CLOSE["atol"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", VISION_SHAPES if DEVICE == "cuda" else sorted(VISION_SHAPES.keys() - CLOSE_RELATIVES))
def test_fused_decodes_after_images_and_a_wrong_position_fails_its_verification(monkeypatch, kind):
    monkeypatch.setattr("hotlap.llm.image_check.STEPS", 2)
    model, stock = pair(kind, "fused", batch_sizes=[2])
    assert_same(model, stock, 3, **processed(model, *MIXED[:2]))
    assert_same(model, stock, 2, **processed(model, [5]))
    assert calls(model) == (2, 0), reasons(model)

    right = images.Handover.__call__

    def one_late(handover, row, sequence, cache):
        logits = right(handover, row, sequence, cache)
        sequence.rope_offset += 1
        return logits

    monkeypatch.setattr(images.Handover, "__call__", one_late)
    model.generate.plan.checks.problems.clear()
    assert_same(model, stock, 2, **processed(model, ONE))
    assert calls(model) == (2, 1) and "decoding after images failed its verification (" in reasons(model)
    assert "allowed" in reasons(model)


@pytest.mark.slow
def test_inductor_decodes_after_images():
    model, stock = pair("qwen3_vl", "inductor")
    assert_same(model, stock, **processed(model, *MIXED))
    assert calls(model) == (1, 0), reasons(model)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl_moe", "gemma3"])
def test_half_precision_passes_its_verification(kind):
    model, stock = pair(kind, dtype=torch.bfloat16)
    batch = processed(model, *MIXED)
    assert torch.equal(logits_of(model, **batch)[:, 0], logits_of(stock, **batch)[:, 0])
    assert calls(model) == (1, 0), reasons(model)


def without_offsets(monkeypatch):
    monkeypatch.setattr(images, "next_positions", lambda prepared: None)


def one_position_late(monkeypatch):
    right = images.next_positions
    monkeypatch.setattr(images, "next_positions", lambda prepared: [one + 1 for one in right(prepared)])


def with_the_first_rows_offset(monkeypatch):
    right = images.next_positions
    monkeypatch.setattr(images, "next_positions", lambda prepared: right(prepared)[:1] * len(right(prepared)))


def with_the_rows_swapped(monkeypatch):
    right = images.copy_in
    monkeypatch.setattr(images, "copy_in", lambda past, cache, rows, pads: right(past, cache, rows[::-1], pads))


def without_the_states(monkeypatch):
    right = images.copy_in

    def copy_in(past, cache, rows, pads):
        right(past, cache, rows, pads)
        for _, state in cache.states:
            state.zero_()

    monkeypatch.setattr(images, "copy_in", copy_in)


@pytest.mark.parametrize(
    ("kind", "dtype", "bug"),
    [
        ("qwen3_vl", torch.bfloat16, one_position_late),
        ("qwen2_5_vl", torch.float32, without_offsets),
        ("qwen3_vl_moe", torch.bfloat16, without_offsets),
        ("qwen3_vl", torch.float32, with_the_first_rows_offset),
        ("gemma3", torch.float32, with_the_rows_swapped),
        ("qwen3_5", torch.float32, without_the_states),
    ],
)
def test_a_planted_bug_sends_images_to_the_stock_code(monkeypatch, kind, dtype, bug):
    model, stock = pair(kind, dtype=dtype)
    bug(monkeypatch)
    batch = processed(model, [1, "image", 8], [1, "image", "image", 1 + 2 * kind.startswith("gemma")])
    assert torch.equal(logits_of(model, **batch), logits_of(stock, **batch))
    model.generate(**processed(model, [5]), max_new_tokens=1)
    assert calls(model) == (1, 1) and "decoding after images failed its verification (" in reasons(model)
    assert "allowed" in reasons(model)


def test_an_image_that_gives_nan_does_not_count_as_verified(monkeypatch):
    model, stock = pair("qwen3_vl")
    without_offsets(monkeypatch)
    batch = processed(model, ONE)
    model.generate(**batch | {"pixel_values": batch["pixel_values"] * torch.nan}, max_new_tokens=2)
    assert_same(model, stock, **batch)
    assert calls(model) == (0, 2) and "NaN" in reasons(model) and "failed its verification" in reasons(model)


@pytest.mark.parametrize("kind", ["qwen3_vl", slow("gemma3")])
def test_the_options_of_generate(kind):
    model, stock = pair(kind)
    batch, single = processed(model, ONE, ["image", 4]), processed(model, ONE)

    def run(model):
        torch.manual_seed(1)
        streamer = Collector()
        sampled = model.generate(**batch, do_sample=True, num_return_sequences=2, max_new_tokens=6)
        stopped = model.generate(**batch, max_new_tokens=8, eos_token_id=list(range(30)), pad_token_id=0)
        model.generate(**single, max_new_tokens=4, repetition_penalty=1.5, streamer=streamer)
        with torch.inference_mode():
            static = model.generate(**single, max_new_tokens=4, cache_implementation="static", disable_compile=True)
        return sampled.tolist(), stopped.tolist(), streamer.seen, static.tolist()

    assert run(model) == run(stock)
    assert calls(model) == (4, 0), reasons(model)


@pytest.mark.usefixtures("cheap_checks")
@pytest.mark.parametrize("backend", ["eager", slow("fused")])
def test_an_assistant_drafts_after_images(backend):
    model, stock = pair("qwen3_vl", backend, batch_sizes=[1])
    single = processed(model, ONE)
    got = logits_of(model, 6, **single, assistant_model=tiny(num_hidden_layers=1))
    torch.testing.assert_close(got, logits_of(stock, 6, **single), **CLOSE)
    assert calls(model) == (1, 0) and hotlap.report(model).to_dict()["assistant_model"]["drafted"], reasons(model)


@pytest.mark.usefixtures("cheap_checks")
def test_prompt_lookup_drafts_after_images():
    model, stock = pair("qwen3_vl")
    parts = model.generate.plan.parts
    parts.policy = dataclasses.replace(parts.policy, max_tokens=11)
    batch, single = (processed(model, *rows) | {"max_new_tokens": 60} for rows in (MIXED, [ONE]))
    assert torch.equal(model.generate(**batch, prompt_lookup_num_tokens=3), stock.generate(**batch))
    assert hotlap.generate(model, [single], prompt_lookup_num_tokens=3)[0].tokens == alone(stock, single)[0]
    assert calls(model) == (2, 0) and hotlap.report(model).to_dict()["prompt_lookup"]["accepted"], reasons(model)


@pytest.mark.parametrize("kind", ["qwen3_5", "gemma3"])
def test_prompts_that_take_several_steps(kind):
    model, stock = pair(kind)
    parts = model.generate.plan.parts
    parts.policy = dataclasses.replace(parts.policy, max_tokens=11)
    assert_same(model, stock, **processed(model, [30, "image", 25], [2], ["image", 20]))
    assert calls(model) == (1, 0), reasons(model)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl", "llava"])
def test_a_second_turn_continues_the_callers_cache(kind):
    model, stock = pair(kind)

    def turns(model):
        cache = {compat.cache_argument(model): DynamicCache(config=model.config)}
        first = processed(model, ONE, ["image", "image", 1])
        ids = model.generate(**first, **cache, max_new_tokens=3)
        model.config.text_config.rms_norm_eps *= 2  # The checks of a changed model make calls of their own.
        ids = torch.cat([ids, ids[:, -2:]], 1)
        mask = torch.nn.functional.pad(first["attention_mask"], (0, 5), value=1)
        logits = logits_of(model, input_ids=ids, attention_mask=mask, **cache)
        return logits, compat.storing_layers(*cache.values())[-1].keys[1]

    torch.testing.assert_close(turns(model), turns(stock), **CLOSE)
    assert calls(model) == (2, 0), reasons(model)


def failing_when_idle(schedule):
    def checked(scheduler):
        spans = schedule(scheduler)
        assert spans or scheduler.running, "The engine would wait for ever."
        return spans

    return checked


def test_the_first_images_may_come_in_a_later_turn_of_a_padded_batch(monkeypatch):
    model, stock = pair("gemma3")
    monkeypatch.setattr(Scheduler, "schedule", failing_when_idle(Scheduler.schedule))
    both = processed(model, [30, "image", 2], [8, "image", 2])

    def turns(model):
        cache = {compat.cache_argument(model): DynamicCache(config=model.config)}
        logits_of(model, 1, **{name: both[name][:, :30] for name in ("input_ids", "attention_mask")}, **cache)
        return logits_of(model, **both, **cache)

    torch.testing.assert_close(turns(model), turns(stock), **CLOSE)
    assert calls(model) == (2, 0), reasons(model)


@pytest.mark.parametrize("by_a_trainer", [False, True])
def test_autocast_stays_out_of_the_verification(by_a_trainer):
    model, stock = pair("qwen3_5", batch_sizes=[1])
    single, autocast = processed(model, ONE), torch.autocast(DEVICE, torch.bfloat16)
    if by_a_trainer:
        model.forward = autocast(model.forward)
    with contextlib.nullcontext() if by_a_trainer else autocast:
        got = logits_of(model, **single)
    torch.testing.assert_close(got[:, 0], logits_of(stock, 1, **single)[:, 0], rtol=0.2, atol=0.2)
    assert calls(model) == (1, 0), reasons(model)


def test_the_offsets_that_qwen_leaves_on_the_model_are_no_change_but_its_other_attributes_are():
    model, _ = pair("qwen3_vl")
    for _ in range(2):
        model.generate(**processed(model, ONE), max_new_tokens=1)
    guard = model.generate.plan.guard
    assert guard.holds()
    model.model.forward = model.model.forward
    assert not guard.holds()


@pytest.mark.slow
def test_an_adapter_and_a_quantised_twin():
    def adapted():
        config = LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj", "qkv"], task_type="CAUSAL_LM")
        return get_peft_model(tiny_vlm("qwen3_vl"), config).eval()

    model = hotlap.tune(adapted(), backends=["eager"])
    assert_same(model, adapted(), **processed(model, ONE))
    quantized, stock = pair("qwen3_vl", quantize="int8")
    got, want = (logits_of(one, 2, **processed(stock, ONE)) for one in (quantized, stock))
    assert torch.equal(got[:, 0], want[:, 0]) and 1e-4 < (got - want).norm() / want.norm() < 0.1
    assert calls(model) == calls(quantized) == (1, 0), reasons(model) + reasons(quantized)


def test_a_request_chooses_an_adapter_that_covers_the_encoder():
    config = LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(tiny_vlm("qwen3_vl"), config)
    model.add_adapter("other", copy.deepcopy(config))
    stock, batch = copy.deepcopy(model.eval()), processed(model, ONE)
    stock.set_adapter("other")
    (got,) = hotlap.generate(hotlap.tune(model, strategy="eager"), [batch | {"adapter": "other"}], max_new_tokens=4)
    assert got.tokens == stock.generate(**batch, max_new_tokens=4)[0, -4:].tolist()
    assert calls(model) == (0, 1) and "chooses adapters by row" in reasons(model)


def test_what_is_left_to_stock_is_named():
    model, stock = pair("qwen2_5_vl")
    assert_same(model, stock, **processed(model, [3, "image"]))
    assert_same(model, stock, **processed(model, ONE), use_cache=False)
    assert_same(model.train(), stock, **processed(model, ONE))
    assert calls(model) == (0, 3)
    assert all(part in reasons(model) for part in ("ends within an image", "use_cache=False", "call model.eval()"))


def test_a_type_that_was_not_checked_keeps_the_stock_code():
    text, vision, others = VISION_SHAPES["llava"]
    config = AutoConfig.for_model(
        "vipllava", text_config=BASE | text, vision_config=vision, vision_feature_layers=[-1], **others
    )
    torch.manual_seed(0)
    model = sharpen(AutoModelForImageTextToText.from_config(config)).eval().to(DEVICE)
    request = processed(model, ONE) | {"max_new_tokens": 3}
    want, _ = alone(model, request)
    hotlap.tune(model, backends=["eager"])
    assert alone(model, request)[0] == want == hotlap.generate(model, [request])[0].tokens
    assert calls(model) == (0, 2) and reasons(model) == "images are not served for the model type vipllava"


def test_images_that_do_not_fit_their_tokens_raise_as_in_stock_and_spoil_nothing():
    model, stock = pair("llava")
    good = processed(model, ONE)
    bad = good | {"input_ids": good["input_ids"].masked_fill(good["input_ids"] == IMAGE, 5)}
    for _ in range(2):  # before the verification, and after it
        with pytest.raises(ValueError, match="do not match"):
            model.generate(**bad, max_new_tokens=2)
        with pytest.raises(hotlap.HotlapError, match=r"request 1: the model refused its images .*do not match"):
            hotlap.generate(model, [[5, 6], bad])
        assert_same(model, stock, **good)
    assert calls(model)[1] == 0


def some_requests(model):
    """The first three have the same ids, over more than a page, and two of them the same image."""
    requests = [processed(model, [2, "image", 30], pixel_seed=seed) for seed in (0, 1, 0)]
    requests += [processed(model, row, seed=1) for row in ([20], ["image", 3, "image", 1], [4])]
    requests[2] |= {"do_sample": True, "seed": 3}
    return [request | {"max_new_tokens": 30} for request in requests]


@pytest.mark.parametrize("kind", ["qwen3_vl", slow("gemma3"), slow("qwen3_5")])
def test_requests_get_what_they_get_alone(monkeypatch, kind):
    model, stock = pair(kind)
    requests = some_requests(model)
    want = [alone(stock, request) for request in requests]
    assert want[0][1] != pytest.approx(want[1][1], abs=0.01)
    per_token = requests[4].keys() & {"input_ids", "attention_mask", *images.TOKEN_TYPES}
    requests[4] |= {name: torch.nn.functional.pad(requests[4][name], (3, 1)) for name in per_token}

    def check():
        for result, (tokens, logprobs) in zip(hotlap.generate(model, requests, logprobs=True), want, strict=True):
            assert result.tokens == tokens and result.logprobs == pytest.approx(logprobs, abs=1e-3)

    check()
    parts, preempt, preempted = model.generate.plan.parts, Scheduler._preempt, []
    parts.policy = dataclasses.replace(parts.policy, max_tokens=24)
    parts.executor.cache.release()
    monkeypatch.setattr(KVCache, "most_bytes", lambda cache: 10 * sum(cache.page_bytes))
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, one: (preempted.append(one), preempt(self, one)))
    check()
    assert any(one.own_prefill for one in preempted)
    assert calls(model) == (2, 0), reasons(model)


def test_bad_requests_with_images():
    model, _ = pair("gemma3")
    good = processed(model, ONE)
    chat = [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]
    for request, message in [
        (good | {"pixel_values": "a.png"}, "pixel_values is not a tensor"),
        (good | {"token_type_ids": [0, 1]}, "token_type_ids has another shape"),
        (processed(model, ONE, ONE), "expected a flat list"),
        (chat, "pass the model's processor"),
        ([{"role": "user", "content": [{"type": "text", "text": "a", "image": None}]}], "need a tokenizer"),
    ]:
        with pytest.raises(hotlap.HotlapError, match=f"request 0: .*{message}"):
            hotlap.generate(model, [request])
    with pytest.raises(hotlap.HotlapError, match="LlamaForCausalLM takes no images"):
        hotlap.generate(hotlap.tune(tiny(), backends=["eager"]), [{"input_ids": [5], "pixel_values": torch.ones(1)}])
    with pytest.raises(hotlap.HotlapError, match="token id 101 is outside the model's vocabulary"):
        model.generate(torch.tensor([[5, 101]], device=DEVICE))


@pytest.mark.slow
@pytest.mark.hub
def test_the_page_on_images_runs_with_a_real_processor(monkeypatch, tmp_path):
    def shortened(name):
        config = AutoConfig.from_pretrained(name)
        config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 1
        config.vision_config.update({"hidden_size": 12, "intermediate_size": 12})
        return sharpen(AutoModelForImageTextToText.from_config(config, dtype=torch.float32)).eval()

    def small(name, load=AutoProcessor.from_pretrained):
        return load(name, size={"longest_edge": 512})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(AutoModelForImageTextToText, "from_pretrained", shortened)
    monkeypatch.setattr(AutoProcessor, "from_pretrained", small)
    monkeypatch.setattr(hotlap, "tune", functools.partial(hotlap.tune, backends=["eager"]))
    pytest.importorskip("PIL.Image").effect_mandelbrot((64, 64), (-2, -1, 1, 1), 20).save("photo.jpg")
    names = {}
    exec("".join(blocks(PAGES["images.md"], "python")).replace('"cuda"', repr(DEVICE)), names)

    model, inputs = names["model"], names["inputs"]
    assert calls(model) == (2, 0), reasons(model)
    want = hotlap.untune(model).generate(**inputs, max_new_tokens=20)
    assert torch.equal(names["ids"], want)
    assert names["results"][0].tokens == want[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.slow
@pytest.mark.hub
def test_smolvlm_describes_a_picture_with_stocks_tokens():
    command, environment = [sys.executable, ROOT / "examples" / "smolvlm.py"], os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    assert "1 through hotlap, 0 through" in done.stdout and "red circle" in done.stdout
    assert done.stdout.endswith("The same tokens: True\n")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["fused", "cuda_graph"])
def test_a_real_shape_in_half_precision(monkeypatch, backend):
    monkeypatch.setattr("hotlap.llm.kernel_search.SMALLEST_LAYER", 2**62)
    config = AutoConfig.from_pretrained(ROOT / "benchmarks" / "qwen3-vl-2b")
    config.text_config.num_hidden_layers = 2
    config.update(QWEN_TOKENS)
    config.vision_config.update(QWEN3_VIT | {"out_hidden_size": config.text_config.hidden_size})
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = sharpen(AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16), attention=1.3).eval()
    batch = processed(model, [200, "image", 60], *MIXED)
    stock = copy.deepcopy(model)
    hotlap.tune(model, strategy=backend)
    out = model.generate(**batch, max_new_tokens=40, return_dict_in_generate=True, output_logits=True)
    assert calls(model) == (1, 0) and candidates(model)[backend]["cuda_graph"], reasons(model)

    def forced(row, ids):
        return [int(out.sequences[row, len(ids)])]

    got, want = torch.stack(out.logits, 1), logits_of(stock, 40, **batch, prefix_allowed_tokens_fn=forced)
    assert ((got - want).norm(dim=2) / want.norm(dim=2)).max() < 0.05

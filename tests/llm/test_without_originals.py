"""`keep_original=False`."""

import copy
import functools
import pickle
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import hotlap
from hotlap.layers import linear
from hotlap.llm.quantize import Quantized
from hotlap.tuning.verify import relative_error
from tests.models import DEVICE, calls, candidates, logits_of, prompts, reasons, tiny, winners
from tests.vision_models import tiny_vlm

IDS = prompts(7)["input_ids"]
SIZES = {"hidden_size": 64, "intermediate_size": 96}  # whole groups
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def small(shape="llama", **changes):
    return tiny(shape, **SIZES | changes)


def shrunk(model, name="int8", backend="eager"):
    return hotlap.tune(model, quantize=name, keep_original=False, strategy=backend, batch_sizes=[1])


def forward(model):
    with torch.no_grad():
        return model(IDS).logits


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def assert_generates_as(model, twin):
    out = model.generate(input_ids=IDS, max_new_tokens=2, return_dict_in_generate=True, output_logits=True)
    with torch.no_grad():
        assert_close(torch.stack(out.logits, 1), twin(out.sequences[:, :-1]).logits[:, -2:])


def matrices(model):
    """Weak references to the memory of all weights that are to go."""
    tied = model.get_input_embeddings().weight
    return [
        StorageWeakRef(weight.untyped_storage())
        for name, weight in model.named_parameters()
        if weight is not tied and name.endswith(("_proj.weight", "_proj", "c_attn.weight", "lm_head.weight"))
    ]


def adapted(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).eval()


@pytest.mark.parametrize(
    ("shape", "backend", "name"),
    [
        ("llama3", "fused", "int8"),
        ("gpt_oss", "eager", "int4"),
        ("gpt2", "eager", "fp8"),
        slow("llama3", "fused", "int4"),
    ],
)
def test_the_originals_are_freed_and_every_path_reads_the_quantised_weights(shape, backend, name):
    model, twin = small(shape), Quantized(small(shape), name).twin
    held, original = matrices(model), forward(model)
    shrunk(model, name, backend)
    assert len(held) >= 6 and all(storage.expired() for storage in held)

    assert_close(forward(model), forward(twin))
    assert_generates_as(model, twin)
    beams = {"num_beams": 2, "max_new_tokens": 3}
    assert torch.equal(model.generate(IDS, **beams), twin.generate(IDS, **beams))
    assert (winners(model)[1], calls(model)) == (backend, (1, 1)), reasons(model)

    found = hotlap.report(model).to_dict()
    assert (found["quantization"]["format"], found["quantization"]["keep_original"]) == (name, False)
    assert 0.2 < found["quantization"]["logit_change"] / relative_error([forward(model)], [original]) < 5
    assert any("dequantises" in note for note in found["notes"]) == (backend == "eager")


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "name"), [("gpt_oss", "fp8"), ("qwen3_5_moe", "int4")])
def test_fused_reads_prompts_and_batches_in_half_precision(shape, name):
    model = small(shape, dtype=torch.float16)
    held = matrices(model)
    hotlap.tune(model, quantize=name, keep_original=False, strategy="fused")
    model.generate(**prompts(5, 9), max_new_tokens=2)
    assert (winners(model), calls(model)) == (["fused", "fused"], (1, 0))
    assert all(storage.expired() for storage in held)


@pytest.mark.slow
def test_inductor_compiles_the_quantised_model():
    assert_generates_as(shrunk(small(), backend="inductor"), Quantized(small(), "int8").twin)


@pytest.mark.slow
def test_an_earlier_result_does_not_hold_the_originals():
    model = hotlap.tune(small(), quantize="fp8", strategy="fused", batch_sizes=[1])
    held, kept = matrices(model), (model.generate, hotlap.report(model))
    shrunk(model)
    assert kept and all(storage.expired() for storage in held)


@pytest.mark.slow
def test_a_wrong_kernel_does_not_pass_as_quantisation(monkeypatch):
    def off(x, *args, launch=linear.fused_linear, **options):
        return launch(x + 0.002, *args, **options)

    monkeypatch.setattr(linear, "fused_linear", off)
    model = hotlap.tune(small(), quantize="fp8", keep_original=False, backends=["fused"], batch_sizes=[1])
    found = candidates(model)["fused"]
    assert found["status"] == "wrong"
    assert found["error"] < hotlap.report(model).to_dict()["quantization"]["logit_change"]


@pytest.mark.parametrize(
    ("where", "trouble"), [slow("in_place.Rounding", torch.OutOfMemoryError), ("tune.Trials", KeyboardInterrupt)]
)
def test_a_failed_tuning_loses_nothing(monkeypatch, where, trouble):
    model = hotlap.tune(adapted(small("llama3")), strategy="eager", batch_sizes=[1])
    before, weights = logits_of(model, input_ids=IDS), list(model.parameters())
    with monkeypatch.context() as patch, pytest.raises(trouble):
        patch.setattr(f"hotlap.llm.{where}", Mock(side_effect=trouble))
        shrunk(model)
    assert list(map(id, model.parameters())) == list(map(id, weights)) and model.config.tie_word_embeddings
    assert torch.equal(logits_of(model, input_ids=IDS), before) and calls(model) == (2, 0), reasons(model)
    assert_close(logits_of(model.merge_and_unload(), input_ids=IDS), before)


def test_untune_and_a_second_tuning_keep_the_quantised_weights():
    model = shrunk(small())
    want, found = forward(model), hotlap.report(model).to_dict()["quantization"]
    assert torch.equal(forward(hotlap.untune(model)), want) and "generate" not in vars(model)
    for options in ({}, {"quantize": "int8"}, {"quantize": "int8", "keep_original": False}):
        hotlap.tune(model, backends=["eager"], batch_sizes=[1], **options)
        assert torch.equal(forward(model), want) and hotlap.report(model).to_dict()["quantization"] == found
    with pytest.raises(hotlap.HotlapError, match="holds only its int8 weights: load it again"):
        shrunk(model, "fp8")
    assert_generates_as(model, Quantized(small(), "int8").twin)
    assert calls(model) == (1, 0)


@pytest.mark.parametrize(
    ("shape", "name"), [("llama3", "int4"), ("gpt2", "int8"), ("gpt_oss", "fp8"), slow("mixtral", "int4")]
)
def test_save_pretrained_writes_an_ordinary_checkpoint_of_the_rounded_weights(tmp_path, shape, name):
    model = shrunk(small(shape), name)
    model.tie_weights()
    model.save_pretrained(tmp_path)
    loaded, info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    assert_close(forward(loaded.to(DEVICE)), forward(model))
    model.generate(IDS, max_new_tokens=2)
    assert calls(model) == (1, 0), reasons(model)


def test_save_pretrained_can_look_up_the_shapes_of_experts(tmp_path):
    model = shrunk(tiny_vlm("qwen3_vl_moe"))
    model.save_pretrained(tmp_path)
    assert_close(forward(AutoModelForImageTextToText.from_pretrained(tmp_path).to(DEVICE)), forward(model))


@pytest.mark.parametrize(("shape", "backend"), [slow("llama3", "fused"), ("gpt2", "eager"), slow("gpt_oss", "eager")])
def test_load_state_dict_quantises_the_new_weights(shape, backend):
    model, other = shrunk(small(shape), backend=backend), small(shape, seed=1)
    model.load_state_dict(other.state_dict())
    assert_generates_as(model, Quantized(other, "int8").twin)
    assert calls(model) == (1, 0), reasons(model)
    assert set(model.load_state_dict({}, strict=False).missing_keys) == set(other.state_dict())
    with pytest.raises(RuntimeError, match=r"size mismatch for lm_head\.weight"):
        model.load_state_dict({"lm_head.weight": torch.ones(2, 2)}, strict=False)
    assert_close(forward(model), forward(Quantized(other, "int8").twin))


@pytest.mark.parametrize("shape", ["llama-biased", slow("gpt_oss")])
def test_loading_the_same_weights_or_only_biases_rounds_nothing_again(shape):
    model = shrunk(small(shape))
    want, state = forward(model), copy.deepcopy(model.state_dict())
    biases = {key: one for key, one in state.items() if key.endswith("bias")}
    model.load_state_dict({key: one + 1 for key, one in biases.items()}, strict=False)
    assert relative_error([forward(model)], [want]) > 0.1
    for given in (biases, state):
        model.load_state_dict(given, strict=False)
        assert torch.equal(forward(model), want)


def test_a_tied_models_file_fills_the_output_layer_too(tmp_path):
    model, other = shrunk(small("llama3")), small("llama3", seed=1)
    other.save_pretrained(tmp_path)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert_generates_as(model, Quantized(other, "int8").twin)


@pytest.mark.parametrize("name", ["fp8", slow("int4")])
def test_a_change_of_dtype_leaves_the_codes_and_scales_alone(name):
    model = shrunk(small("mixtral"), name)
    want = forward(model)
    before = {key: weight.clone() for key, weight in model.named_parameters() if key.endswith(("codes", "scale"))}
    model.half().generate(IDS, max_new_tokens=2)
    assert calls(model) == (1, 0), reasons(model)
    assert all(model.get_parameter(key).dtype == weight.dtype for key, weight in before.items())
    assert relative_error([forward(model)], [want]) < 0.02
    assert {one.dtype for one in model.state_dict().values()} == {torch.float16}


@pytest.mark.slow
def test_a_copy_is_a_quantised_model_too():
    model = shrunk(small("mixtral"))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(forward(other), forward(model))
        assert other.state_dict().keys() == small("mixtral").state_dict().keys()


@pytest.mark.slow
def test_an_adapter_trains_and_is_saved_but_cannot_be_merged(tmp_path):
    model = shrunk(adapted(small()), backend="fused")
    assert_generates_as(model, Quantized(adapted(small()).get_base_model(), "int8").twin)

    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], 0.05)
    losses = []
    for _ in range(3):
        losses.append(model.train()(IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0]
    model.eval().save_pretrained(tmp_path)
    twin = Quantized(PeftModel.from_pretrained(small(), tmp_path).get_base_model(), "int8").twin
    assert_generates_as(model, twin)

    with pytest.raises(hotlap.HotlapError, match="cannot be merged"):
        model.merge_and_unload()
    model.load_adapter(tmp_path, "second")
    model.set_adapter("second")
    assert_generates_as(model.eval(), twin)
    with model.disable_adapter():
        assert_generates_as(model, Quantized(small(), "int8").twin)
    assert calls(model) == (4, 0), reasons(model)


@pytest.mark.parametrize(("targets", "is_said"), [("all-linear", True), slow(["q_proj"], False)])
def test_experts_that_an_adapter_keeps_from_being_quantised_are_named(targets, is_said):
    model = shrunk(get_peft_model(small("qwen3_moe"), LoraConfig(target_modules=targets)).eval())
    assert ("experts are not quantised" in " ".join(hotlap.report(model).to_dict()["notes"])) == is_said


@pytest.mark.parametrize("saved", [None, ["patch_embedding"]])
def test_a_refused_merge_leaves_the_layers_that_are_not_quantised_alone_too(saved):
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=saved)
    model = shrunk(get_peft_model(tiny_vlm("llava"), config).eval())
    keys = model.state_dict().keys()
    for merge in (model.merge_and_unload, model.merge_adapter):
        with pytest.raises(hotlap.HotlapError, match="cannot be merged"):
            merge()
    assert model.state_dict().keys() == keys and not any(getattr(one, "merged", False) for one in model.modules())
    assert copy.deepcopy(model).unload().state_dict().keys() == tiny_vlm("llava").state_dict().keys()


@pytest.mark.slow
def test_peft_refuses_to_adapt_a_quantised_layer():
    with pytest.raises(ValueError, match=r"QuantizedLinear.* not supported"):
        adapted(shrunk(small()))


@pytest.mark.parametrize(("backend", "is_quantised"), [("eager", False), slow("eager", True), slow("fused", False)])
def test_a_saved_result_frees_the_originals_too(tmp_path, backend, is_quantised):
    model = shrunk(small("llama3"), "fp8", backend)
    hotlap.save(model, tmp_path / "tuned")
    other = small("llama3")
    held = matrices(other)
    hotlap.load(shrunk(other, "fp8") if is_quantised else other, tmp_path / "tuned")
    assert all(storage.expired() for storage in held)
    assert torch.equal(logits_of(other, input_ids=IDS), logits_of(model, input_ids=IDS))
    assert winners(other) == [backend] * 2
    assert hotlap.report(other).to_dict()["notes"] == hotlap.report(model).to_dict()["notes"]


@pytest.mark.slow
def test_a_saved_result_is_refused_for_other_weights(tmp_path):
    hotlap.save(shrunk(small()), tmp_path / "tuned")
    wider = small(intermediate_size=128)
    want = forward(wider)
    with pytest.raises(hotlap.HotlapError, match="made for another model"):
        hotlap.load(wider, tmp_path / "tuned")
    assert torch.equal(forward(wider), want)
    with pytest.raises(hotlap.HotlapError, match="holds only its fp8 weights"):
        hotlap.load(shrunk(wider := small(), "fp8"), tmp_path / "tuned")


@pytest.mark.slow
def test_a_saved_result_is_verified_again_for_another_config(tmp_path):
    hotlap.save(shrunk(small()), tmp_path / "tuned")
    other = hotlap.load(small(rms_norm_eps=0.1), tmp_path / "tuned")
    assert "config differs" in str(hotlap.report(other))
    assert_generates_as(other, Quantized(small(rms_norm_eps=0.1), "int8").twin)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (small, {"keep_original": False}, "needs `quantize`"),
        (small, {"keep_original": "no", "quantize": "int8"}, "expected True or False"),
        (lambda: small(quantization_config={"bits": 4}), {"keep_original": False, "quantize": "int8"}, "already"),
        (lambda: torch.nn.Linear(2, 2), {"keep_original": False, "samples": [torch.ones(1, 2)]}, "causal language"),
    ],
)
def test_bad_arguments(make, options, message):
    with pytest.raises(hotlap.HotlapError, match=message):
        hotlap.tune(make(), **options)

import contextlib
import gc
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import hotlap
from hotlap.hf import compat
from hotlap.layers import linear
from hotlap.layers.quantized import QuantizedLinear
from hotlap.llm.quantize import Quantized
from hotlap.tuning.timing import Timing
from hotlap.tuning.verify import relative_error
from tests.models import calls, candidates, logits_of, prompts, reasons, tiny, winners


def expected(model, name, ids):
    """The second token's logits, where the prompt goes through `model` and the first token through rounded weights."""
    with torch.no_grad():
        first = model(ids)
        for path, layer in model.named_modules():
            if type(layer) is nn.Linear and "lora_" not in path:
                layer.weight = nn.Parameter(QuantizedLinear(layer.weight, None, name).weight)
        cache = {compat.cache_argument(model): compat.cache_in(first)}
        return model(first.logits[:, -1:].argmax(-1), **cache).logits[:, 0]


@pytest.mark.parametrize(
    ("shape", "name", "backend", "least", "most"),
    [
        ("phi3", "int8", "fused", 0.002, 0.05),
        ("llama-biased", "fp8", "fused", 0.02, 0.25),
        ("llama3", "int8", "eager", 0.002, 0.05),
        pytest.param("llama", "int8", "inductor", 0.002, 0.05, marks=pytest.mark.slow),
        pytest.param("llama", "fp8", "inductor", 0.02, 0.25, marks=pytest.mark.slow),
    ],
)
def test_steps_read_quantised_weights_and_the_report_says_what_that_changes(shape, name, backend, least, most):
    model, ids = tiny(shape), prompts(7)["input_ids"]
    stock = logits_of(model, 2, input_ids=ids)
    got = logits_of(hotlap.tune(model, quantize=name, strategy=backend), 2, input_ids=ids)
    torch.testing.assert_close(got[:, 1], expected(tiny(shape), name, ids), rtol=1e-4, atol=1e-4)
    found = hotlap.report(model).to_dict()["quantization"]
    assert least < found["logit_change"] < most and least < relative_error([got[:, 1]], [stock[:, 1]]) < most
    assert found["weight_bytes"] < sum(weight.nbytes for weight in model.parameters()) / 3
    assert f"Quantised to {name}" in str(hotlap.report(model))
    assert (winners(model)[1], calls(model)) == (backend, (1, 0))
    assert torch.equal(logits_of(hotlap.untune(model), 2, input_ids=ids), stock)


@pytest.mark.parametrize("target", ["attn.c_proj", "c_attn"])
def test_dora_on_a_transposed_layer_keeps_its_norms(target):
    config = LoraConfig(target_modules=[target], use_dora=True, fan_in_fan_out=True, task_type="CAUSAL_LM")
    model, ids = get_peft_model(tiny("gpt2"), config).eval().get_base_model(), prompts(6)["input_ids"]
    assert relative_error([Quantized(model, "int8").twin(ids).logits], [model(ids).logits]) < 0.02


def test_gpt2s_transposed_layers_are_quantised_too():
    model = hotlap.tune(tiny("gpt2"), quantize="int8", backends=["eager"])
    found = hotlap.report(model).to_dict()["quantization"]
    assert found["logit_change"] < 0.1 and found["weight_bytes"] < model.transformer.h[0].mlp.c_fc.weight.nbytes * 2


@pytest.mark.slow  # The README's tests run without torchao.
@pytest.mark.parametrize(("name", "config"), [("int8", "Int8WeightOnlyConfig"), ("fp8", "Float8WeightOnlyConfig")])
def test_the_formats_are_torchaos(name, config):
    quantization = pytest.importorskip("torchao.quantization")
    layer = nn.Sequential(nn.Linear(64, 32))
    ours = QuantizedLinear(layer[0].weight, None, name)
    quantization.quantize_(layer, getattr(quantization, config)(set_inductor_config=False))
    assert relative_error([ours.weight], [layer[0].weight.dequantize()]) < 1e-3


def test_a_row_of_zeros_stays_zero():
    for name in ("int8", "fp8"):
        assert not QuantizedLinear(torch.zeros(2, 4), None, name).weight.any()


def test_a_wrong_kernel_does_not_pass_as_quantisation(monkeypatch):
    def off(x, projections, *args, launch=linear.fused_linear, **options):
        scaled = [one if one.scale is None else one._replace(scale=one.scale * 1.002) for one in projections]
        return launch(x, scaled, *args, **options)

    monkeypatch.setattr(linear, "fused_linear", off)
    model = hotlap.tune(tiny(), quantize="fp8", backends=["fused"], batch_sizes=[1])
    found = candidates(model)["fused"]
    assert (
        found["status"] == "wrong" and found["error"] < hotlap.report(model).to_dict()["quantization"]["logit_change"]
    )


@pytest.mark.parametrize("backend", ["eager", "fused"])
def test_new_weights_and_adapters_are_quantised_again(backend):
    def adapt(model):
        torch.manual_seed(0)
        get_peft_model(model, LoraConfig(init_lora_weights=False)).eval()

    changes = [
        lambda model: model.load_state_dict(tiny(seed=1, num_hidden_layers=1).state_dict()),
        lambda model: model.model.layers[0].mlp.up_proj.weight.data[3].mul_(9),
        adapt,
    ]
    model, ids = tiny(num_hidden_layers=1), prompts(5)["input_ids"]
    hotlap.tune(model, quantize="int8", strategy=backend, batch_sizes=[1])
    for count, change in enumerate(changes, 1):
        change(model)
        stock = tiny(num_hidden_layers=1)
        for earlier in changes[:count]:
            earlier(stock)
        want = expected(stock, "int8", ids)
        torch.testing.assert_close(logits_of(model, 2, input_ids=ids)[:, 1], want, rtol=1e-4, atol=1e-4)
    assert calls(model) == (3, 0)


@pytest.mark.parametrize("trouble", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_rebuild_that_is_cut_short_is_tried_again(monkeypatch, trouble):
    model, ids = hotlap.tune(tiny(), quantize="int8", strategy="fused", batch_sizes=[1]), prompts(5)["input_ids"]
    model.load_state_dict(tiny(seed=1).state_dict())
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr("hotlap.llm.kernel_search.read_model", Mock(side_effect=trouble))
        model.generate(ids, max_new_tokens=2)
        assert "too little memory" in reasons(model)
    want = expected(tiny(seed=1), "int8", ids)
    torch.testing.assert_close(logits_of(model, 2, input_ids=ids)[:, 1], want, rtol=1e-4, atol=1e-4)


def test_after_a_change_of_dtype_no_old_weights_are_kept():
    model = hotlap.tune(tiny(), quantize="int8", strategy="fused", batch_sizes=[1])
    held = [model.lm_head.weight, model.generate.plan.runners.decode.decoder.head.projections[0].weight]
    held = [StorageWeakRef(weight.untyped_storage()) for weight in held]
    model.half().generate(**prompts(3), max_new_tokens=2)
    gc.collect()
    assert [storage.expired() for storage in held] == [True, True] and calls(model) == (1, 0), reasons(model)


@pytest.mark.parametrize("gains", [False, True])
def test_it_warns_where_quantising_gains_nothing(monkeypatch, caplog, gains):
    times = {"quantized": Timing((0.5 if gains else 2.0,)), "original": Timing((1.0,))}
    monkeypatch.setattr("hotlap.llm.trials.time_calls", lambda *_: times)
    model = hotlap.tune(tiny(), quantize="int8", backends=["eager"])
    assert ["no faster" in text for text in (caplog.text, str(hotlap.report(model)))] == [not gains] * 2


def test_a_saved_result_keeps_its_format(tmp_path):
    model = hotlap.tune(tiny(), quantize="fp8", strategy="fused", batch_sizes=[1])
    hotlap.save(model, tmp_path / "tuned")
    loaded = hotlap.load(tiny(), tmp_path / "tuned")
    assert torch.equal(logits_of(loaded, **prompts(4)), logits_of(model, **prompts(4)))
    assert hotlap.report(loaded).to_dict()["quantization"] == hotlap.report(model).to_dict()["quantization"]


def test_a_file_of_version_1_loads():
    """It is of `tiny()`, tuned with strategy="fused" and quantize="int8"."""
    model = hotlap.load(tiny(), Path(__file__).parent / "fixtures" / "version-1.hotlap")
    ids = prompts(7)["input_ids"]
    torch.testing.assert_close(
        logits_of(model, 2, input_ids=ids)[:, 1], expected(tiny(), "int8", ids), rtol=1e-4, atol=1e-4
    )
    assert (winners(model), calls(model)) == (["fused", "fused"], (1, 0))


def _hooked():
    model = tiny()
    model.lm_head.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (tiny, {"quantize": "int2"}, "choose from int8, fp8, int4"),
        (tiny, {"quantize": ["int8"]}, "choose from int8, fp8"),
        (tiny, {"quantize": "int8", "cache": "dynamic"}, "needs cache"),
        (_hooked, {"quantize": "int8"}, "cannot be quantised, because lm_head has the forward hook"),
        (lambda: nn.Linear(2, 2), {"quantize": "int8", "samples": [torch.ones(1, 2)]}, "torchao"),
    ],
)
def test_bad_arguments(make, options, message):
    with pytest.raises(hotlap.HotlapError, match=message):
        hotlap.tune(make(), **options)

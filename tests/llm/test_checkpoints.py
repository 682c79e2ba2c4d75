"""Quantised checkpoints run on `fused` from their own tensors, and give what their library's unpacked weights give."""

import contextlib
import functools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig, GPTQConfig, Mxfp4Config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import hotlap
from hotlap.hf.checkpoints import runnable, views
from hotlap.kernels import unpack
from hotlap.kernels.packed import Packed
from hotlap.llm.roofline import Weights
from hotlap.tuning.verify import relative_error
from tests.llm import checkpoints
from tests.models import DEVICE, calls, candidates, logits_of, prompts, reasons, tiny, winners
from tests.vision_models import processed, tiny_vlm

W4A16 = {"num_bits": 4, "strategy": "group", "group_size": 64}
FP8 = {"num_bits": 8, "type": "float"}
PER_TOKEN = FP8 | {"strategy": "token", "dynamic": True}


@pytest.fixture(autouse=True)
def _as_on_ampere(monkeypatch):
    """With FP8 units, a model's own `forward` would need kernels from the Hub."""
    monkeypatch.setattr("hotlap.hf.checkpoints.loading._FP8_UNITS", (99, 0))


def notes(model):
    return " ".join(hotlap.report(model).to_dict()["notes"])


def check_fused(model, dense, held, lengths=(6,)):
    """`held` is the format that the report names."""
    before = {name: weight.data_ptr() for name, weight in model.named_parameters()}
    hotlap.tune(model, strategy="fused", batch_sizes=[len(lengths)])
    assert_alike(model, dense, lengths)
    assert (winners(model), calls(model)) == (["fused", "fused"], (1, 0)), reasons(model)
    assert f"own {held} weights" in notes(model)
    assert {name: weight.data_ptr() for name, weight in model.named_parameters()} == before
    read = [weight for one in model.generate.plan.runners.decode.launch.products for weight in one.weights]
    assert {(one.words if isinstance(one, Packed) else one).data_ptr() for one in read} <= set(before.values())


def assert_alike(model, dense, lengths=(6,)):
    got, want = (logits_of(one, **prompts(*lengths)) for one in (model, dense))
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(
    ("shape", "options", "lengths"),
    [
        ("llama-biased", {}, (6,)),
        pytest.param("phi3", {"bnb_4bit_use_double_quant": True}, (6, 3), marks=pytest.mark.slow),
        pytest.param(
            "gpt2",
            {"bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": torch.float32},
            (6,),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bitsandbytes(tmp_path, shape, options, lengths):
    check_fused(*checkpoints.bitsandbytes(tmp_path, shape, **options), "nf4", lengths)


def with_lora(model):
    wrapper = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"]))
    torch.manual_seed(1)
    for name, weight in wrapper.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, 0.05)
    return wrapper


@pytest.mark.slow
def test_qlora_follows_a_step_of_training_and_a_disabled_adapter(tmp_path):
    model, dense = checkpoints.bitsandbytes(tmp_path, bnb_4bit_use_double_quant=True)
    model, dense = with_lora(prepare_model_for_kbit_training(model)), with_lora(dense)
    hotlap.tune(model, strategy="fused", batch_sizes=[1])
    ids = prompts(9)["input_ids"]
    for one in (model, dense):
        one.train()(ids, labels=ids).loss.backward()
        torch.optim.SGD(one.eval().parameters(), lr=0.1).step()
    assert_alike(model, dense)
    with model.disable_adapter(), dense.disable_adapter():
        assert_alike(model, dense)
    assert calls(model) == (2, 0), reasons(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Merge lora module")
def test_a_merged_adapter_is_followed(tmp_path):
    model = with_lora(checkpoints.bitsandbytes(tmp_path)[0])
    hotlap.tune(model, strategy="eager", batch_sizes=[1])
    model.merge_adapter()
    got = logits_of(model, **prompts(6))
    assert calls(model) == (1, 0), reasons(model)
    torch.testing.assert_close(got, logits_of(hotlap.untune(model), **prompts(6)), rtol=1e-2, atol=1e-2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:(Unm|M)erge lora module")
def test_a_merged_adapter_that_is_disabled_is_left_to_peft(tmp_path):
    def steps(model):
        model.merge_adapter()
        with model.disable_adapter():
            return logits_of(model, **prompts(6)), model(**prompts(6)).logits

    model, stock = (with_lora(checkpoints.bitsandbytes(tmp_path)[0]) for _ in range(2))
    torch.testing.assert_close(steps(hotlap.tune(model, strategy="eager", batch_sizes=[1])), steps(stock))
    assert calls(model) == (0, 1) and "disabled, but still merged" in reasons(model)


@pytest.mark.parametrize(
    ("weights", "inputs", "held"),
    [
        (W4A16, None, "int4"),
        pytest.param(W4A16 | {"symmetric": False}, None, "uint4", marks=pytest.mark.slow),
        pytest.param({"num_bits": 4, "strategy": "channel"}, None, "int4", marks=pytest.mark.slow),
        pytest.param(FP8 | {"strategy": "channel"}, PER_TOKEN, "fp8", marks=pytest.mark.slow),
        pytest.param(FP8 | {"strategy": "tensor"}, None, "fp8", marks=pytest.mark.slow),
        pytest.param(FP8 | {"strategy": "block", "block_structure": [32, 64]}, None, "fp8", marks=pytest.mark.slow),
    ],
)
def test_compressed_tensors(tmp_path, weights, inputs, held):
    check_fused(*checkpoints.compressed_tensors(tmp_path, weights, inputs), held)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "sizes"), [("qwen3", {}), ("qwen3_moe", {"moe_intermediate_size": 128, "mlp_only_layers": []})]
)
def test_fp8_in_blocks(tmp_path, shape, sizes):
    check_fused(*checkpoints.fp8_blocks(tmp_path, shape, **sizes), "fp8")


@pytest.mark.parametrize("lengths", [(6,), pytest.param((20, 3), marks=pytest.mark.slow)])
def test_mxfp4(tmp_path, lengths):
    check_fused(*checkpoints.mxfp4(tmp_path), "mxfp4", lengths)


@pytest.mark.slow
def test_gptq(tmp_path):
    check_fused(*checkpoints.gptq(tmp_path), "int4")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"desc_act": True}, "GPTQ with desc_act=True"),
        ({"bits": 8}, "GPTQ with bits=8"),
        ({"checkpoint_format": "gptq_v2"}, "q_proj has zero points"),
        ({"change": lambda stored: stored["model.layers.0.mlp.up_proj.g_idx"].zero_()}, "up_proj has zero points, or"),
    ],
)
def test_another_variant_of_gptq_is_left_to_transformers(tmp_path, caplog, options, reason):
    with contextlib.suppress(ImportError):  # It needs gptqmodel.
        checkpoints.gptq(tmp_path, **options)
    assert reason in caplog.text


@pytest.mark.slow
def test_awq(tmp_path):
    check_fused(*checkpoints.awq(tmp_path), "uint4")


def without_up_proj(stored):
    stored["model.layers.0.mlp.up_proj.weight"] = torch.zeros(96, 64)
    del stored["model.layers.0.mlp.up_proj.qweight"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"version": "gemv"}, "AWQ with version=gemv"),
        ({"zero_point": False}, "AWQ with zero_point=False"),
        ({"modules_to_not_convert": ["up_proj"]}, "whether there is model.layers.0.mlp.up_proj.qweight"),
        ({"change": without_up_proj}, "whether there is model.layers.0.mlp.up_proj.qweight"),
    ],
)
def test_another_variant_of_awq_is_left_to_transformers(tmp_path, caplog, options, reason):
    with contextlib.suppress(ImportError):  # It needs gptqmodel.
        checkpoints.awq(tmp_path, **options)
    assert reason in caplog.text


@pytest.mark.parametrize("make", [checkpoints.awq, checkpoints.gptq])
def test_a_model_gives_and_takes_the_tensors_of_its_file(tmp_path, make):
    model, dense = make(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), stored, rtol=0, atol=0, check_dtype=False, check_device=False)
    for weight in model.parameters():
        weight.data.zero_()
    model.load_state_dict(stored)
    assert_alike(model, dense)
    assigned = {name: stored[name].to(one) for name, one in model.named_parameters()}
    model.load_state_dict(assigned, assign=True)
    assert_alike(model, dense)


@pytest.mark.slow
def test_half_precision_rows_with_their_own_adapters_and_a_saved_file(tmp_path):
    def make():
        return [with_lora(one).eval() for one in checkpoints.bitsandbytes(tmp_path, dtype=torch.float16)]

    hotlap.save(hotlap.tune(make()[0], strategy="fused", batch_sizes=[2]), tmp_path / "model.hotlap")
    model, dense = make()
    hotlap.load(model, tmp_path / "model.hotlap")
    got, want = (logits_of(one, 1, **prompts(4, 4), adapter_names=["__base__", "default"]) for one in (model, dense))
    assert relative_error([got], [want]) < 0.01
    assert calls(model) == (1, 0) and "run in eager" not in notes(model), reasons(model)


def w4a16(folder):
    _, dense = checkpoints.compressed_tensors(folder, W4A16)
    return checkpoints.kept(folder), dense


def w8a8(folder):
    _, dense = checkpoints.compressed_tensors(folder, FP8 | {"strategy": "channel"}, PER_TOKEN)
    return checkpoints.kept(folder), dense


def nested_nf4(folder):
    """From a file that holds it packed."""
    model, dense = checkpoints.bitsandbytes(folder, bnb_4bit_use_double_quant=True)
    model.save_pretrained(folder / "packed")
    return checkpoints.load_bitsandbytes(folder / "packed"), dense


def fp8_experts(folder):
    return checkpoints.fp8_blocks(folder, "qwen3_moe", moe_intermediate_size=128, mlp_only_layers=[])


@pytest.mark.parametrize(
    "make", [w4a16, checkpoints.gptq, checkpoints.awq, checkpoints.fp8_blocks, fp8_experts, checkpoints.mxfp4]
)
def test_from_pretrained_gives_a_model_that_runs_and_saves_with_its_weights_packed(tmp_path, make):
    model, dense = make(tmp_path)
    assert_alike(model, dense)
    held = sum(weight.nbytes for weight in model.state_dict().values())
    assert held < 0.5 * dense.get_memory_footprint()
    model.save_pretrained(tmp_path / "again")
    methods = [
        AutoConfig.from_pretrained(one).quantization_config["quant_method"] for one in (tmp_path, tmp_path / "again")
    ]
    assert methods[0] == methods[1]
    assert_alike(checkpoints.kept(tmp_path / "again"), dense)


@pytest.mark.parametrize("make", [w8a8, checkpoints.awq, fp8_experts])
def test_a_change_of_dtype_leaves_a_checkpoints_codes_and_scales_alone(tmp_path, make):
    def packed():
        return {name: one.clone() for name, one in model.named_parameters() if "proj" in name and "bias" not in name}

    model, dense = make(tmp_path)
    before = packed()
    model.to(torch.bfloat16)
    torch.testing.assert_close(packed(), before, rtol=0, atol=0)
    assert relative_error(*([logits_of(one, 1, **prompts(6))] for one in (model, dense))) < 0.1


@pytest.mark.parametrize("make", [w8a8, checkpoints.fp8_blocks])
def test_an_adapter_is_not_rounded_to_fp8(tmp_path, make):
    model, dense = make(tmp_path)
    with_lora(dense).save_pretrained(tmp_path / "adapter")
    model.load_adapter(str(tmp_path / "adapter"))
    assert_alike(model, dense)


@pytest.mark.parametrize(
    ("make", "backend"),
    [
        (checkpoints.gptq, "eager"),
        (checkpoints.awq, "eager"),
        (checkpoints.fp8_blocks, "eager"),
        (w8a8, "eager"),
        pytest.param(w4a16, "fused", marks=pytest.mark.slow),
    ],
)
def test_lora_on_top(tmp_path, make, backend):
    model, dense = map(with_lora, make(tmp_path))
    assert_alike(hotlap.tune(model, strategy=backend, batch_sizes=[1]), dense)
    assert calls(model) == (1, 0), reasons(model)
    with pytest.raises((RuntimeError, ValueError)):
        model.merge_adapter()


def test_from_pretrained_passes_options_and_other_models_on(tmp_path):
    checkpoints.mxfp4(tmp_path)
    assert checkpoints.kept(tmp_path, rms_norm_eps=0.5).model.norm.variance_epsilon == 0.5
    assert not checkpoints.kept(tmp_path, quantization_config=Mxfp4Config(dequantize=True)).is_quantized
    tiny().save_pretrained(tmp_path / "dense")
    assert_alike(checkpoints.kept(tmp_path / "dense"), tiny())


def test_from_pretrained_names_a_variant_that_it_cannot_keep(tmp_path, caplog):
    checkpoints.fp8_blocks(tmp_path)
    config = AutoConfig.from_pretrained(tmp_path)
    config.quantization_config["scale_fmt"] = "ue8m0"
    checkpoints.kept(tmp_path, config=config)
    assert "self_attn.q_proj has scales in torch.float8_e8m0fnu" in caplog.text


def swapped_halves(packed):
    raw = packed.words.view(torch.uint8)
    return replace(packed, words=(raw >> 4 | raw << 4).view(torch.int32))


def shifted_scales(packed):
    return replace(packed, scales=packed.scales.roll(1, -1))


def shifted_zeros(packed):
    return replace(packed, zeros=packed.zeros.roll(1, 0))


def without_offset(packed):
    return replace(packed, nested=packed.nested._replace(offset=torch.zeros_like(packed.nested.offset)))


@pytest.mark.parametrize(
    ("make", "bugs"),
    [
        (nested_nf4, [swapped_halves, shifted_scales, without_offset]),
        (w4a16, [swapped_halves, shifted_scales]),
        (checkpoints.gptq, [swapped_halves, shifted_scales]),
        (checkpoints.awq, [swapped_halves, shifted_zeros]),
        (fp8_experts, [shifted_scales]),
        (checkpoints.mxfp4, [swapped_halves, shifted_scales]),
    ],
)
def test_the_librarys_weights_show_a_wrong_reading(tmp_path, monkeypatch, make, bugs):
    model, dense = make(tmp_path)
    assert_alike(runnable(model), dense)
    for bug in bugs:
        with monkeypatch.context() as planted, pytest.raises(AssertionError, match="not close"):
            planted.setattr(views, "Packed", lambda *fields, bug=bug: bug(Packed(*fields)))
            assert_alike(runnable(model), dense)


def test_weights_that_bitsandbytes_reads_otherwise_fall_back(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "Packed", lambda *fields: without_offset(Packed(*fields)))
    assert "to other weights than hotlap does" in notes(hotlap.tune(nested_nf4(tmp_path)[0]))


@pytest.mark.parametrize("make", [w4a16, pytest.param(checkpoints.mxfp4, marks=pytest.mark.slow)])
def test_a_wrong_kernel_is_caught(tmp_path, monkeypatch, make):
    monkeypatch.setattr(unpack, "pointers", lambda weight, right=unpack.pointers: right(shifted_scales(weight)))
    model = hotlap.tune(make(tmp_path)[0], backends=["fused"], batch_sizes=[1])
    assert candidates(model)["fused"]["status"] == "wrong"


def test_without_fused_a_library_keeps_running_its_own_code(tmp_path):
    model, dense = nested_nf4(tmp_path)
    assert_alike(hotlap.tune(model, backends=["inductor"], batch_sizes=[1]), dense)
    assert calls(model) == (0, 1) and "only fused" in reasons(model)
    assert list(candidates(model)) == ["eager"]


def test_what_compressed_tensors_has_unpacked_falls_back_by_name(tmp_path):
    model, dense = checkpoints.compressed_tensors(tmp_path, W4A16)
    hotlap.tune(model, strategy="eager", batch_sizes=[1])
    model(**prompts(3))
    assert_alike(model, dense)
    assert calls(model) == (0, 1) and "was unpacked by compressed-tensors" in reasons(model)
    assert "load the model with hotlap.from_pretrained" in notes(hotlap.tune(model))


@pytest.mark.parametrize("only_scales", [False, True])
def test_weights_that_are_quantised_anew_are_followed(tmp_path, only_scales):
    model, _ = checkpoints.bitsandbytes(tmp_path)
    hotlap.tune(model, strategy="eager", batch_sizes=[1])
    logits_of(model, **prompts(3))
    weight = model.model.layers[0].mlp.down_proj.weight
    quantize = pytest.importorskip("bitsandbytes.functional").quantize_4bit
    if only_scales:
        weight.quant_state.absmax = weight.quant_state.absmax * 2
    else:
        weight.data, weight.quant_state = quantize(torch.randn(128, 128, device=DEVICE) / 11, quant_type="nf4")
    got = logits_of(model, **prompts(6))
    assert calls(model) == (2, 0), reasons(model)
    torch.testing.assert_close(got, logits_of(hotlap.untune(model), **prompts(6)), rtol=2e-4, atol=2e-4)


def test_fp8_as_transformers_loads_it_beside_fp8_units(tmp_path, monkeypatch):
    _, dense = fp8_experts(tmp_path)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = hotlap.tune(checkpoints.load(tmp_path), strategy="eager", batch_sizes=[1])
    assert_alike(model, dense)
    assert calls(model) == (1, 0) and "own fp8 weights" in notes(model), reasons(model)


def test_a_checkpoint_drafts_without_being_unpacked(tmp_path):
    assistant, dense = checkpoints.compressed_tensors(tmp_path, W4A16)
    want = dense.generate(**prompts(5), max_new_tokens=6)
    hotlap.tune(dense, strategy="eager", batch_sizes=[1])
    assert torch.equal(dense.generate(**prompts(5), max_new_tokens=6, assistant_model=assistant), want)
    assert calls(dense) == (1, 0) and hasattr(assistant.model.layers[0].mlp.up_proj, "weight_packed"), reasons(dense)


def test_an_image_encoder_whose_sizes_do_not_suit_stays_with_bitsandbytes(tmp_path):
    pytest.importorskip("bitsandbytes")
    vision = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny("gemma3", hidden_size=64, intermediate_size=64).config
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision | {"image_size": 32, "patch_size": 2}
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    model = checkpoints.load(tmp_path, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    hotlap.tune(model, strategy="eager", batch_sizes=[1]).generate(**prompts(3), max_new_tokens=2)
    assert calls(model) == (1, 0) and "own nf4 weights" in notes(model), reasons(model)


@pytest.mark.parametrize("kind", ["llava", pytest.param("qwen3_vl", marks=pytest.mark.slow)])
def test_images_leave_a_checkpoint_packed(tmp_path, kind):
    make = functools.partial(tiny_vlm, kind, intermediate_size=64)
    ignore = ["lm_head", "re:.*(vision_tower|visual|projector).*"]
    model, dense = checkpoints.compressed_tensors(tmp_path, FP8 | {"strategy": "channel"}, make=make, ignore=ignore)
    hotlap.tune(model, strategy="eager", batch_sizes=[1])
    call = processed(dense, [3, "image", 2])
    torch.testing.assert_close(logits_of(model, **call), logits_of(dense, **call), rtol=2e-4, atol=2e-4)
    want = dense.generate(**call, max_new_tokens=3)[0, -3:].tolist()
    assert hotlap.generate(model, [call], max_new_tokens=3)[0].tokens == want
    assert_alike(model, dense)
    assert calls(model) == (3, 0), reasons(model)


def test_from_pretrained_keeps_a_quantised_encoder_of_images_packed(tmp_path):
    make = functools.partial(tiny_vlm, "llava", intermediate_size=64)
    ignore = ["lm_head", "re:.*(vision_tower.*mlp|projector).*"]
    _, dense = checkpoints.compressed_tensors(tmp_path, FP8 | {"strategy": "channel"}, make=make, ignore=ignore)
    model = hotlap.tune(checkpoints.kept(tmp_path), strategy="eager", batch_sizes=[1])
    call = processed(dense, [3, "image", 2])
    hotlap.generate(model, [call], max_new_tokens=2)
    torch.testing.assert_close(logits_of(model, **call), logits_of(dense, **call), rtol=2e-4, atol=2e-4)
    assert calls(model) == (2, 0), reasons(model)


def test_the_twin_leaves_no_hooks_on_the_model(tmp_path):
    """An encoder of images chooses its features among the hidden states, which a second hook would record twice."""
    model, _ = checkpoints.gptq(tmp_path)
    model.config.output_hidden_states = True
    hotlap.tune(model, strategy="eager", batch_sizes=[1])
    assert len(model(**prompts(4)).hidden_states) == 1 + model.config.num_hidden_layers


def test_another_library_falls_back_by_name():
    model = tiny()
    model.hf_quantizer = SimpleNamespace(quantization_config=SimpleNamespace(quant_method="aqlm"))
    assert "quantised with aqlm, which is not known" in notes(hotlap.tune(model))
    model.hf_quantizer.quantization_config = GPTQConfig(bits=4)
    model.model.layers[0].mlp.up_proj.register_buffer("qweight", torch.zeros(1, dtype=torch.int32))
    assert "up_proj is gptqmodel's Linear: load the model with hotlap.from_pretrained" in notes(hotlap.tune(model))


def test_the_roofline_counts_packed_bytes_and_all_the_arithmetic(tmp_path):
    model, dense = checkpoints.bitsandbytes(tmp_path)
    layers = [layer for layer in model.modules() if type(layer).__name__ == "Linear4bit"]
    saved = sum(layer.in_features * layer.out_features * (4 - 1 / 2 - 4 / 64) - 16 * 4 for layer in layers)
    assert Weights.of(model).dense_bytes == Weights.of(dense).dense_bytes - saved
    assert Weights.of(model).flops(3, 1) == Weights.of(dense).flops(3, 1)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (
            lambda folder: checkpoints.bitsandbytes(folder, load_in_4bit=False, load_in_8bit=True),
            "model.layers.0.self_attn.q_proj is a Linear8bitLt",
        ),
        (lambda folder: checkpoints.compressed_tensors(folder, W4A16 | {"num_bits": 8}), "has int8 weights"),
        (lambda folder: checkpoints.compressed_tensors(folder, W4A16 | {"group_size": 16}), "in groups of 16"),
    ],
)
def test_another_variant_falls_back_by_name(tmp_path, make, reason):
    model = hotlap.tune(make(tmp_path)[0])
    model.generate(**prompts(3), max_new_tokens=1)
    assert calls(model) == (0, 1) and reason in reasons(model)


def test_projections_in_different_formats_do_not_run_together(tmp_path):
    model, dense = checkpoints.compressed_tensors(tmp_path, W4A16, ignore=["lm_head", "re:.*k_proj"])
    hotlap.tune(model, backends=["fused"], batch_sizes=[1])
    assert_alike(model, dense)
    assert "not all quantised in the same way" in candidates(model)["fused"]["reason"]


def test_a_checkpoint_is_not_quantised_again(tmp_path):
    with pytest.raises(hotlap.HotlapError, match="quantised already"):
        hotlap.tune(checkpoints.bitsandbytes(tmp_path)[0], quantize="int8")

"""Tiny checkpoints that each library has packed, beside dense models with the weights that it unpacks from them."""

import copy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import hotlap
from tests.models import DEVICE, tiny

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
FIXTURES = Path(__file__).parent / "fixtures"
FIXTURE_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}


def load(folder, auto_class=AutoModelForCausalLM, **options):
    return auto_class.from_pretrained(folder, device_map=DEVICE, **{"dtype": torch.float32} | options)


def kept(folder, **options):
    return hotlap.from_pretrained(folder, device_map=DEVICE, dtype=torch.float32, **options)


def load_bitsandbytes(folder, **options):
    model = load(folder, **options)
    for layer in model.modules():
        if type(layer).__name__ == "Linear4bit":
            layer.support_avx512bf16_for_cpu = False  # Otherwise it repacks the weights on some CPUs.
    return model


def bitsandbytes(folder, shape="llama", dtype=torch.float32, **options):
    functional = pytest.importorskip("bitsandbytes.functional")
    dense = tiny(shape, dtype, **SIZES)
    dense.save_pretrained(folder)
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype} | options
    model = load_bitsandbytes(folder, dtype=dtype, quantization_config=BitsAndBytesConfig(**options))
    for path, layer in model.named_modules():
        if type(layer).__name__ == "Linear4bit":
            weight = functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            dense.get_submodule(path).weight.data = weight.T.contiguous() if shape == "gpt2" else weight
    return model, dense


def compressed_tensors(folder, weights, inputs=None, make=lambda: tiny(**SIZES), ignore=("lm_head",)):
    """`weights` and `inputs` are the fields of the library's QuantizationArgs."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    source = make()
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    apply_quantization_config(source, QuantizationConfig(config_groups={"all": group}, ignore=list(ignore)))
    step = 1 / (400 if weights.get("type") == "float" else 2 ** (weights["num_bits"] - 1)) / 3
    for layer in source.modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.data.uniform_(step, 2 * step)
            if not weights.get("symmetric", True):
                layer.weight_zero_point.data.random_(-8, 8)
            elif hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.data.zero_()
    compressor = library.ModelCompressor.from_pretrained_model(source)
    compressor.compress_model(source)
    source.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(source)
    dense = make()
    dense.load_state_dict({name: source.state_dict()[name] for name in dense.state_dict()})
    return load(folder, type(dense)), dense


def fp8_blocks(folder, shape="qwen3", **sizes):
    """Its file has a tensor for each expert, as those on the Hub do."""
    config = FineGrainedFP8Config(weight_block_size=(128, 128), modules_to_not_convert=["lm_head"])
    packer = Fp8Quantize(SimpleNamespace(quantization_config=config))

    def pack(name, weight):  # Blocks get different sizes, so that a scale in the wrong place shows.
        sizes = torch.rand(len(weight) // 128, weight.shape[1] // 128) + 0.5
        return packer.convert({name: weight * sizes.repeat_interleave(128, 0).repeat_interleave(128, 1)})

    sizes = SIZES | {"hidden_size": 256, "head_dim": 64} | sizes
    _save(folder, tiny(shape, **sizes), config, "_proj.weight", pack)
    return kept(folder), load(folder, quantization_config=FineGrainedFP8Config(dequantize=True))


def mxfp4(folder):
    """transformers packs only through kernels from the Hub, so the codes are random: any bytes are valid ones."""

    def pack(name, weight):
        groups = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": torch.randint(120, 124, groups, dtype=torch.uint8)}

    config = Mxfp4Config(modules_to_not_convert=["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"])
    source = tiny("gpt_oss", hidden_size=64, intermediate_size=96, num_hidden_layers=1, layer_types=["full_attention"])
    _save(folder, source, config, "_proj", pack)
    return kept(folder), load(folder, quantization_config=Mxfp4Config(dequantize=True)).float()


def gptq(folder, **options):
    return _from_fixture(folder, "gptq", **{"sym": True} | options)


def awq(folder, **options):
    return _from_fixture(folder, "awq", **{"version": "GEMM", "zero_point": True} | options)


def _from_fixture(folder, method, change=lambda stored: None, **options):
    """`change` edits its tensors, and `options` its config."""
    stored = load_file(FIXTURES / f"{method}.safetensors")
    unpacked = {name.removeprefix("unpacked."): stored.pop(name) for name in list(stored) if "unpacked." in name}
    dense = tiny("qwen2", **FIXTURE_SIZES)
    dense.load_state_dict({name: (stored | unpacked)[name] for name in dense.state_dict()})
    config = copy.deepcopy(dense.config)
    config.quantization_config = {"quant_method": method, "bits": 4, "group_size": 32} | options
    config.save_pretrained(folder)
    change(stored)
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return kept(folder), dense


def _save(folder, dense, config, ending, pack):
    dense.save_pretrained(folder)
    stored = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        stored |= pack(name, tensor) if name.endswith(ending) else {name: tensor.clone()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    dense.config.quantization_config = config.to_dict()
    dense.config.save_pretrained(folder)

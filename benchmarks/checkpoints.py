"""The speed of quantised checkpoints, with random weights, at batch 1. It needs accelerate.

python benchmarks/checkpoints.py nf4|mxfp4 [FOLDER] [ISL,OSL]

nf4 is Llama-3.1-8B as bitsandbytes packs it, with double quantisation and a rank-16 LoRA from PEFT on the attention.
mxfp4 is gpt-oss-20b, as `hotlap.from_pretrained` holds it. FOLDER has the config.json of another shape.
"""

import functools
import gc
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, BitsAndBytesConfig

import hotlap
from hotlap.bench.loading import choose_device
from hotlap.bench.random_weights import random_model
from hotlap.hf.checkpoints import loading
from hotlap.llm.reference_run import random_prompt
from hotlap.llm.roofline import fastest_step
from hotlap.tuning.timing import clock
from hotlap.tuning.verify import relative_error

DEVICE = choose_device(None)
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32  # Triton's interpreter lacks bfloat16.
TYPICAL_MXFP4_CODE = 2.9  # their root mean square
STOCK_TOKENS = 32


def nf4(dense: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    packing = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=DTYPE
    )
    options = {"config": dense.config, "state_dict": dense.state_dict(), "dtype": DTYPE, "device_map": DEVICE}
    model = type(dense).from_pretrained(None, quantization_config=packing, **options)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    return get_peft_model(model, LoraConfig(r=16, target_modules=targets, init_lora_weights=False)).eval()


def mxfp4(dense: Any) -> Any:
    """The codes are random, and their scales give the weights the size that they had."""
    stored = dense.state_dict()
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        weight = stored.pop(name)
        num_experts, inputs, outputs = weight.shape
        groups = num_experts, outputs, inputs // 32
        exponent = round(math.log2(weight[0].float().std() / TYPICAL_MXFP4_CODE))
        stored[f"{name}_blocks"] = weight.new_empty(*groups, 16, dtype=torch.uint8).random_()
        stored[f"{name}_scales"] = weight.new_full(groups, 127 + exponent, dtype=torch.uint8)
    dense.config.quantization_config = {"quant_method": "mxfp4"}
    options = {"config": dense.config, "state_dict": stored, "dtype": DTYPE, "device_map": DEVICE}
    return loading.from_pretrained(type(dense), None, **options)


ROWS = {"nf4": (nf4, "llama-3.1-8b"), "mxfp4": (mxfp4, "gpt-oss-20b")}


def generate(model: Any, isl: int, osl: int, seed: int = 0, **options: Any) -> Any:
    options |= {"max_new_tokens": osl, "eos_token_id": model.config.vocab_size, "pad_token_id": 0}
    return model.generate(**random_prompt(model, isl, [0], seed), **options)


def first_logits(model: Any, isl: int) -> torch.Tensor:
    return generate(model, isl, 1, return_dict_in_generate=True, output_logits=True).logits[0]


def gigabytes_held() -> float:
    gc.collect()
    return torch.cuda.memory_allocated() / 1e9


def main(row: str, folder: str = "", lengths: str = "128,1024") -> None:
    isl, osl = map(int, lengths.split(","))
    pack, shape = ROWS[row]
    model = pack(random_model(AutoConfig.from_pretrained(folder or Path(__file__).parent / shape), DTYPE, DEVICE))
    print(f"{row}, {folder or shape}, {lengths}: {gigabytes_held():.2f} GB when loaded", flush=True)

    hotlap.tune(model, strategy="fused", batch_sizes=[1])
    generate(model, isl, 2)
    times = [clock(functools.partial(generate, model, isl, osl, seed), DEVICE) for seed in (1, 2, 3)]
    first_token = min(clock(functools.partial(generate, model, isl, 1, seed), DEVICE) for seed in (4, 5))
    tuned = first_logits(model, isl)
    report = hotlap.report(model).to_dict()
    assert report["calls"]["fallback"] == 0, report["fallback_reasons"]
    bare = model.get_base_model() if row == "nf4" else model
    limit = 1 / fastest_step(bare, bare.generate.plan.parts.spec, 1, isl + osl // 2)
    speed = osl / statistics.mean(times)
    print(
        f"fused: {speed:.1f} tokens/s, {speed / limit:.1%} of {limit:.0f}; first token {first_token * 1e3:.1f} ms, "
        f"{gigabytes_held():.2f} GB held, tuned in {report['tuning_seconds']:.0f} s",
        flush=True,
    )

    if row == "nf4":  # The other has no stock kernels to compare with.
        error = relative_error([tuned], [first_logits(hotlap.untune(model), isl)])
        tokens = min(osl, STOCK_TOKENS)
        stock = tokens / min(clock(functools.partial(generate, model, isl, tokens), DEVICE) for _ in range(2))
        print(f"bitsandbytes: {stock:.1f} tokens/s over {tokens} tokens; the first logits differ by {error:.2%}")


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 4 or sys.argv[1] not in ROWS:
        sys.exit(__doc__)
    main(*sys.argv[1:])

"""A real model's perplexity with its own weights, with `quantize="int4"`, and with bitsandbytes' NF4.

python benchmarks/int4_perplexity.py [WINDOW] [MODEL]

The text is cut into windows of so many tokens.
"""

import sys
from pathlib import Path

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from hotlap.layers.quantized import QuantizedLinear, head_format

TEXT = Path(__file__).parent / "generation" / "alice.txt"


def int4(weight: torch.Tensor, is_head: bool) -> torch.Tensor:
    return QuantizedLinear(weight, None, head_format("int4") if is_head else "int4").weight


def nf4(weight: torch.Tensor, is_head: bool) -> torch.Tensor:
    """As transformers loads it: blocks of 64, and the output layer as it is."""
    return weight if is_head else dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))


def perplexity(model: nn.Module, ids: torch.Tensor, length: int) -> float:
    windows = [window[None] for window in ids.split(length) if len(window) > 1]
    total = sum(model(window, labels=window).loss * (window.numel() - 1) for window in windows)
    return (total / sum(window.numel() - 1 for window in windows)).exp().item()


def main(window: str = "1024", name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    ids = AutoTokenizer.from_pretrained(name)(TEXT.read_text(), return_tensors="pt", verbose=False).input_ids[0]
    originals = {layer: layer.weight for layer in model.modules() if type(layer) is nn.Linear}
    print(f"{name}, {len(ids)} tokens in windows of {window}")
    for label, rounded in {"int4": int4, "nf4": nf4, "original": lambda weight, _: weight}.items():
        for layer, weight in originals.items():
            layer.weight = nn.Parameter(rounded(weight, layer is model.get_output_embeddings()))
        print(f"{label:9} {perplexity(model, ids.to(device), int(window)):.2f}", flush=True)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main(*sys.argv[1:])

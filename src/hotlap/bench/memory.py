"""Counts the memory that a model will need, before it is loaded."""

import copy
from typing import Any

import psutil
import torch

from hotlap.bench.spec import Form
from hotlap.errors import HotlapError
from hotlap.hf.compat import layer_configs
from hotlap.llm.quantize import formats_for, matrices_of, quantized_bytes


def check_memory(
    auto_class: Any, config: Any, dtype: torch.dtype, device: torch.device, cached_tokens: int, form: Form
) -> bool:
    """Return whether the device would also hold the original weights, where `form` does without them."""
    if getattr(config, "quantization_config", None):
        return True
    with torch.device("meta"):
        model = auto_class.from_config(copy.deepcopy(config), dtype=dtype)
    weights, cache, free = weight_bytes(model, form, device), cache_bytes(config, dtype, cached_tokens), _free(device)
    if weights + cache > free:
        also = "--no_keep_original, " if form.quantize and form.keep_original else ""
        raise HotlapError(
            f"too little memory on {device}: the weights need {weights / 1e9:.1f} GB and the KV cache "
            f"{cache / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free. Use {also}a smaller model, --dtype or --batch_size"
        )
    return weight_bytes(model, Form(form.quantize), device) <= free


def weight_bytes(model: Any, form: Form, device: torch.device) -> int:
    """The most that are on the device at once."""
    originals = sum(weight.nbytes for weight in model.parameters())
    formats = formats_for(model, form.quantize) if form.quantize else {}
    copies = sum(quantized_bytes(layer, name) for layer, name in formats.items())
    if form.keep_original or not formats:
        return originals + copies
    replaced = {weight for layer in formats for weight in matrices_of(layer).values()}
    replaced -= set(model.get_input_embeddings().parameters())  # which a head may share
    # A layer's original is there while it is quantised, and its dequantised copy while the stock code runs it.
    passing = max(sum(weight.nbytes for weight in matrices_of(layer).values()) for layer in formats)
    held = originals - sum(weight.nbytes for weight in replaced) + copies + passing
    return max(held, originals) if device.type == "cpu" else held  # A checkpoint is first read into the CPU's memory.


def cache_bytes(config: Any, dtype: torch.dtype, tokens: int) -> int:
    total = 0
    for layer in layer_configs(config):
        if heads := getattr(layer, "num_attention_heads", None):
            size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            kv_heads = getattr(layer, "num_key_value_heads", None) or heads
            total += 2 * kv_heads * size * dtype.itemsize * tokens
    return total


def _free(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available

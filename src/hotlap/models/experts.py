"""Reads transformers' Experts modules as views of their own tensors."""

from typing import Any

import torch
from torch import nn

from hotlap.errors import Unsupported
from hotlap.kernels.activation import Activation
from hotlap.kernels.experts import Experts, Stack
from hotlap.layers.quantized_experts import StandInExperts
from hotlap.models import reader

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# Weights are [experts, outputs, inputs], with the gate's half first, and there are no biases.
PLAIN = (
    "Gemma4TextExperts", "MixtralExperts", "OlmoeExperts", "Qwen2MoeExperts", "Qwen3MoeExperts", "Qwen3NextExperts",
    "Qwen3_5MoeExperts", "Qwen3VLMoeTextExperts",
)  # fmt: skip
# Weights are [experts, inputs, outputs], with gate and up alternating, and there are biases and a clamp.
INTERLEAVED = ("GptOssExperts",)


def is_experts(module: Any) -> bool:
    """Whether the module is of a class of transformers' that `read_experts` knows."""
    kind = type(module)
    return kind.__name__ in PLAIN + INTERLEAVED and kind.__module__.startswith("transformers.models.")


def read_experts(module: Any) -> Experts:
    if isinstance(module, StandInExperts):
        return module.experts
    if not is_experts(module):
        raise Unsupported(f"the experts were replaced by a {type(module).__name__}")
    interleaved = type(module).__name__ in INTERLEAVED
    if interleaved:
        activation = Activation("clamped_silu", reader.number(module.limit), reader.number(module.alpha))
    else:
        activation = reader.activation(module.act_fn)
    _check_tensors(module, has_bias=interleaved)
    if interleaved:
        gate_up = Stack(module.gate_up_proj.detach().mT, module.gate_up_proj_bias)
        down = Stack(module.down_proj.detach().mT, module.down_proj_bias)
    else:
        gate_up = Stack(module.gate_up_proj)
        down = Stack(module.down_proj)
    _check_shapes(gate_up, down, module.num_experts)
    return Experts(gate_up, down, activation, interleaved)


def _check_tensors(module: Any, has_bias: bool) -> None:
    ranks = {"gate_up_proj": 3, "down_proj": 3}
    if has_bias:
        ranks |= {"gate_up_proj_bias": 2, "down_proj_bias": 2}
    tensors = dict(module.named_parameters(recurse=False))
    if tensors.keys() != ranks.keys():
        raise Unsupported(f"the experts hold {', '.join(tensors) or 'nothing'} in place of {', '.join(ranks)}")
    dtype = module.gate_up_proj.dtype
    if dtype not in DTYPES:
        raise Unsupported(f"the experts' weights are in {dtype}")
    for name, tensor in tensors.items():
        is_plain = type(tensor) is nn.Parameter and tensor.is_contiguous()
        if not is_plain or tensor.dtype != dtype or tensor.dim() != ranks[name]:
            raise Unsupported(f"the experts' {name} is not a plain, contiguous {dtype} tensor")


def _check_shapes(gate_up: Stack, down: Stack, num_experts: int) -> None:
    _, size, inner_size = down.weight.shape
    for stack, outputs, inputs in ((gate_up, 2 * inner_size, size), (down, size, inner_size)):
        bias_fits = stack.bias is None or stack.bias.shape == (num_experts, outputs)
        if stack.weight.shape != (num_experts, outputs, inputs) or not bias_fits:
            raise Unsupported(f"the experts' tensors are not those of {num_experts} whole experts")

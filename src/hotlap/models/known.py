"""Checks that a model is made of transformers' own modules, as its family's file expects them."""

import importlib
from typing import Any

import torch
from torch import nn
from transformers import activations
from transformers.pytorch_utils import Conv1D

from hotlap.errors import Unsupported
from hotlap.guard.reach import Reach
from hotlap.layers.packed import PackedLinear
from hotlap.layers.quantized import QuantizedLinear
from hotlap.layers.quantized_experts import PackedExperts, QuantizedExperts
from hotlap.models.lora import adapts_a_parameter, base_of

ACTIVATIONS: dict[type, str] = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
}
_COMMON = {nn.Linear, Conv1D, nn.Conv1d, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.ModuleList, *ACTIVATIONS}


def text_model(model: Any) -> Any:
    """The stack of layers. In a model that also takes images, it is all that text goes through."""
    base = model.base_model
    return getattr(base, "language_model", getattr(base, "text_model", base))


def check_modules(model: Any) -> None:
    body = text_model(model)
    homes = [_home_of(config) for config in (model.config, body.config)]

    def check_class(path: str, module: nn.Module) -> None:
        kind = type(module)
        if kind not in _COMMON and not any(getattr(home, kind.__name__, None) is kind for home in homes):
            raise Unsupported(f"it does not know {path}, a {kind.__name__}")

    check_class("the model", model)
    check_class("the base model", model.base_model)
    modules = [("the text model", body), ("lm_head", model.get_output_embeddings())]
    places = []  # of the attention and the recurrent layers, in a cache
    for path, module in modules:
        module = base_of(module)
        if type(module) in (QuantizedLinear, QuantizedExperts, PackedLinear, PackedExperts):
            continue
        if adapts_a_parameter(module):
            raise Unsupported(f"an adapter changes the weights of {path} at each call: merge_and_unload(), then tune")
        check_class(path, module)
        if not getattr(module, "is_causal", True):
            raise Unsupported("the model's attention is not causal")
        if hasattr(module, "is_causal") or hasattr(module, "conv1d"):
            places.append(module.layer_idx)
        may_be_wide = type(module).__name__ == "GptOssRMSNorm"  # transformers loads it so into a float16 model.
        dtypes = (model.dtype, torch.float32) if may_be_wide else (model.dtype,)
        for weight in module.parameters(recurse=False):
            if type(weight) is not nn.Parameter or weight.dtype not in dtypes or not weight.is_contiguous():
                raise Unsupported(f"the weights of {path} are not plain, contiguous {model.dtype} tensors")
        modules += module.named_children()
    if places != list(range(len(places))):
        raise Unsupported("the layers were reordered: set each attention's layer_idx to its new place")
    if not all(getattr(config, "is_causal", True) for config in (model.config, body.config)):
        raise Unsupported("the model's attention is not causal")
    if foreign := Reach(model).foreign:
        raise Unsupported(f"it does not know the code at {next(iter(foreign))}")


def _home_of(config: Any) -> Any:
    name = config.model_type.removesuffix("_text")
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")

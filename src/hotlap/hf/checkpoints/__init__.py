"""Models that another library has quantised. hotlap runs a twin of one, over the same tensors, and leaves it as it is.

Each file here reads one library's layers. Whatever it does not know rules the model out, by name.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotlap.errors import Unsupported
from hotlap.hf.checkpoints import bitsandbytes, compressed_tensors, fp8, grouped, mxfp4
from hotlap.hf.checkpoints.views import NotAsStored
from hotlap.layers.packed import PackedLinear, PackedWeight
from hotlap.torch_compat import with_children
from hotlap.tuning.reference import detached

# By transformers' `quant_method`. A reader gives what stands in for a layer, or None if that is not its library's.
READERS: dict[str, Callable[[Any, torch.dtype], nn.Module | None]] = {
    "awq": grouped.read,
    "bitsandbytes": bitsandbytes.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "gptq": grouped.read,
    "mxfp4": mxfp4.read,
}
_CURE = "load it dequantised, or a checkpoint in a format that hotlap knows"


def method_of(model: Any) -> str | None:
    quantizer = vars(model).get("hf_quantizer")
    if quantizer is None:
        return None
    method = quantizer.quantization_config.quant_method
    return str(getattr(method, "value", method))


def runnable(model: Any) -> Any:
    """The model itself or, of a quantised checkpoint, a twin whose layers dequantise its weights in plain PyTorch.

    The twin is of the model as it is now, so take another after a change.
    """
    if (method := method_of(model)) is None:
        return model
    if method not in READERS:
        raise Unsupported(f"the model is quantised with {method}, which is not known: {_CURE}")
    dtype = model.dtype
    # bitsandbytes' layers run by themselves, and a tower's sizes need not suit the kernels.
    left = _towers(model) if method == "bitsandbytes" else set()
    twin = copy.copy(model)
    twin._modules = _children(model, "", lambda layer: layer if layer in left else READERS[method](layer, dtype))
    twin._forward_pre_hooks = OrderedDict(
        (key, hook) for key, hook in model._forward_pre_hooks.items() if not is_librarys_hook(hook)
    )
    del twin.hf_quantizer
    vars(twin).pop("forward", None)  # A trainer's wrapper would call the model itself.
    # transformers adds hooks when hidden states are first asked for, and notes that only on the module that was called.
    return detached(twin)


def is_kept_packed(model: nn.Module) -> bool:
    """By `loading.py`, so that its stock code dequantises in plain PyTorch too."""
    return any(type(layer).__module__.startswith(f"{__name__}.") for layer in model.modules())


def runs_in_its_library(model: Any) -> bool:
    """Then its stock code is likely to beat any runner but `fused`, since those dequantise in plain PyTorch."""
    return not is_kept_packed(model) and bool(_formats(model))


def check_unpacking(model: Any) -> None:
    """Candidates are held to the twin, so that has to read the weights as their library does."""
    if method_of(model) != "bitsandbytes":  # The others keep the layout of their files.
        return
    layers = runnable(model).named_modules()
    one_of_each_shape = {layer.packed.shape: (path, layer) for path, layer in layers if isinstance(layer, PackedLinear)}
    for path, layer in one_of_each_shape.values():
        if not bitsandbytes.unpacks_alike(model.get_submodule(path), layer):
            raise Unsupported(f"bitsandbytes unpacks {path} to other weights than hotlap does: try another version")


def is_librarys_hook(hook: Any) -> bool:
    return compressed_tensors.is_decompressing_hook(hook)


def has_librarys_forward(model: Any, layer: nn.Module) -> bool:
    return method_of(model) == "compressed-tensors" and compressed_tensors.has_own_forward(layer)


def notes_on(model: Any) -> list[str]:
    """For the report."""
    if not (held := " and ".join(_formats(model))):
        return []
    return [
        f"Candidates read the checkpoint's own {held} weights. `eager` dequantises them in plain PyTorch at each "
        "step, so a speed-up over it is no comparison with the library's kernels."
    ]


def _formats(model: Any) -> list[str]:
    return sorted({layer.format for layer in runnable(model).modules() if isinstance(layer, PackedWeight)})


def _towers(model: Any) -> set[nn.Module]:
    """The parts beside the text model, such as an encoder of images."""
    if model.config.get_text_config() is model.config or model.get_decoder() is model.base_model:
        return set()
    text = {model.get_decoder(), model.get_output_embeddings()}
    return {part for part in model.base_model.children() if text.isdisjoint(part.modules())}


def _children(module: nn.Module, prefix: str, read: Callable[[Any], nn.Module | None]) -> dict[str, nn.Module | None]:
    def twin_of(layer: nn.Module, path: str) -> nn.Module:
        try:
            if (stand_in := read(layer)) is not None:
                return stand_in
            _check_plain(layer)
        except Unsupported as reason:
            cure = "load the model with hotlap.from_pretrained" if isinstance(reason, NotAsStored) else _CURE
            raise Unsupported(f"{path} {reason}: {cure}") from None
        return with_children(layer, _children(layer, f"{path}.", read))

    return {name: None if child is None else twin_of(child, prefix + name) for name, child in module._modules.items()}


def _check_plain(layer: nn.Module) -> None:
    for weight in layer._parameters.values():
        if weight is not None and (type(weight) is not nn.Parameter or weight.itemsize == 1):
            raise Unsupported(f"is a {type(layer).__name__}, whose quantised weights are not known")

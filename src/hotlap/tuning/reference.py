"""Runs a module in a higher precision without holding a second copy of its weights."""

import copy
import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from hotlap.torch_compat import tree_map_only


def reference_dtype(dtype: torch.dtype, device: torch.device, convolves: bool = False) -> torch.dtype | None:
    """The precision in which to compute a reference, or None where the stock model is its own reference."""
    if dtype in (torch.float16, torch.bfloat16):
        return torch.float32
    matmul = torch.backends.cuda.matmul if device.type == "cuda" else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    precisions = {matmul.fp32_precision}
    if convolves and device.type == "cuda":  # cuDNN uses TF32 unless it is told not to.
        precisions.add(torch.backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    return torch.float64 if dtype == torch.float32 and precisions & {"tf32", "bf16"} else None


@contextmanager
def evaluating(modules: Iterable[nn.Module], notes: list[str]) -> Iterator[None]:
    training = [layer for module in modules for layer in module.modules() if layer.training]
    if training:
        notes.append("The model is in training mode. Only calls after model.eval() take the fast path.")
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


def detached(module: nn.Module) -> nn.Module:
    """A copy over the same tensors, which can be upcast while other threads use the original."""
    twins = {layer: copy.copy(layer) for layer in module.modules()}
    for twin in twins.values():
        vars(twin).update({name: copy.copy(value) for name, value in vars(twin).items() if isinstance(value, dict)})
        twin._modules.update({name: twins[child] for name, child in twin._modules.items() if child is not None})
    return twins[module]


def widened(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.detach().to(dtype) if tensor.is_floating_point() else tensor


@contextmanager
def upcast(module: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Within the block each layer computes in `dtype`, from a copy of its weights that lasts for one call of it."""
    originals: dict[nn.Module, list[tuple[dict[str, Any], dict[str, Any]]]] = {}
    widen = functools.partial(widened, dtype=dtype)

    def enter(layer: nn.Module, args: Any, kwargs: Any) -> Any:
        owners = layer.modules() if whole[layer] else [layer]
        stores: list[dict[str, Any]] = [store for owner in owners for store in (owner._parameters, owner._buffers)]
        originals[layer] = [(store, dict(store)) for store in stores]
        for store in stores:
            store.update({name: widen(tensor) for name, tensor in store.items() if tensor is not None})
        return tree_map_only(torch.Tensor, widen, (args, kwargs))

    def leave(layer: nn.Module, *_: Any) -> None:
        for store, saved in originals.pop(layer, []):
            store.update(saved)

    whole = dict(_layers(module))
    with ExitStack() as stack:
        for layer in whole:
            if isinstance(layer, nn.Embedding):  # A lookup is exact, so its large table needs no copy.
                stack.enter_context(layer.register_forward_hook(lambda _, __, output: widen(output)))
                continue
            stack.callback(leave, layer)
            stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(leave))
        yield


def _layers(module: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """The units to upcast, and whether with their children: a block may read a child's weights without calling it."""
    if isinstance(module, nn.ModuleList):
        yield from ((block, True) for block in module)
        return
    if module._parameters:
        yield module, False
    for child in module.children():
        yield from _layers(child)

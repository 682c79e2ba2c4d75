"""PyTorch's private names, apart from those of its compiler, which `backends/` is about."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.guards import dict_version  # type: ignore[attr-defined]
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["TorchDispatchMode", "dict_version", "tree_map_only"]

GLOBAL_HOOKS = (nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks)

is_autocasting = torch._C._is_any_autocast_enabled
num_edits: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
# What torch.backends calls, ten times as slowly.
matmul_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
convolution_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "conv")


class KeepsCodes(nn.Module):
    """A layer whose parameters, but for biases, follow `to` onto another device and not into another dtype."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        kept = [one for name, one in self.named_parameters(recurse=False) if not name.endswith("bias")]

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            if any(tensor is one for one in kept):  # Integers are never cast.
                return fn(tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))).view(tensor.dtype)
            return fn(tensor)

        return super()._apply(convert, recurse)


def with_children(module: nn.Module, children: dict[str, nn.Module | None]) -> nn.Module:
    """The module itself if these are its own children, or else a shallow copy that has them."""
    if all(child is module._modules[name] for name, child in children.items()):
        return module
    twin = copy.copy(module)
    twin._modules = children
    return twin


def is_intercepted() -> bool:
    """Whether a tracer, a transform or a mode expects to see each operation. A default device does not count."""
    if torch._C._get_tracing_state() or torch._C._are_functorch_transforms_active():
        return True
    if torch._C._len_torch_dispatch_stack() or torch.autograd.forward_ad._current_level >= 0:
        return True
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return any(not isinstance(mode, DeviceContext) for mode in modes)


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_hooks, module._forward_pre_hooks


def raw_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def argument_names(operation: Any) -> list[str]:
    return [argument.name for argument in operation._schema.arguments]


def allocations_during(call: Callable[[], object]) -> list[int] | None:
    """The bytes that the CPU's allocator lends and gets back, in order. None if a profiler is running already."""
    autograd: Any = torch.autograd
    if autograd._profiler_enabled():
        return None
    # The newer profiler writes to standard error, and starts a GPU's tracing library.
    extras = torch._C._profiler._ExperimentalConfig()
    config = autograd.ProfilerConfig(autograd.ProfilerState.CPU, False, True, False, False, False, extras)
    autograd._enable_profiler_legacy(config)
    try:
        call()
    finally:
        threads = autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    return [event.cpu_memory_usage() for event in sorted(events, key=lambda event: event.start_us())]

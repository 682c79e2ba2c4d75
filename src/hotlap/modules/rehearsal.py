"""Turns what would be a failed assertion on a GPU, which ends the CUDA context, into a Python error."""

from typing import Any

import torch

from hotlap.torch_compat import TorchDispatchMode, argument_names, tree_map_only

_INDEX_ARGUMENTS = {"index", "indices", "target", "offsets", "repeats"}
_CHECKS_VALUES = ("masked_scatter", "binary_cross_entropy", "_assert_async", "bincount", "one_hot", "embedding")


class Rehearsal(TorchDispatchMode):
    """An operation that indexes, or that checks its values, first runs on the CPU."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.namespace not in ("aten", "prims", "prim", "profiler"):
            raise IndexError(f"{operation} may not check its arguments")
        checks_values = operation.__name__.startswith(_CHECKS_VALUES)
        if checks_values or _INDEX_ARGUMENTS.intersection(argument_names(operation)):
            needs_numbers = checks_values and "embedding" not in operation.__name__

            def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
                if tensor.is_floating_point() and not needs_numbers:  # A table is large, and its values do not matter.
                    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                return tensor.to("cpu", copy=True)

            host_args, host_kwargs = tree_map_only(torch.Tensor, on_cpu, (args, kwargs))
            try:
                operation(*host_args, **host_kwargs)
            except RuntimeError as error:
                raise IndexError(str(error)) from error
        return operation(*args, **kwargs)

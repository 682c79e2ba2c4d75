"""Shows a `State`'s buffers to a transformers model as a cache, and copies entries from and to a caller's cache."""

from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from hotlap.llm.state import State


class _Layer(CacheLayerMixin):
    """Writes at `start`, and shows slots 0 to `end`. A sliding window is left to the model's mask."""

    is_sliding = False

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, start: int | torch.Tensor, end: int) -> None:
        self.keys, self.values, self.start, self.end = keys, values, start, end
        self.is_initialized = True
        # With the position on the device, slots past it are shown too, so the model must not leave its mask out.
        self.is_compileable = isinstance(start, torch.Tensor)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        for buffer, new in ((self.keys, keys), (self.values, values)):
            if isinstance(self.start, torch.Tensor):
                buffer.index_copy_(2, self.start, new)
            else:
                buffer[:, :, self.start : self.end] = new
        return self.keys[:, :, : self.end], self.values[:, :, : self.end]

    def get_seq_length(self) -> int | torch.Tensor:
        return self.start[0] if isinstance(self.start, torch.Tensor) else self.start

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.end, 0

    def get_max_length(self) -> int:
        return self.end

    def lazy_initialization(self, *_: Any, **__: Any) -> None:
        """The buffers exist from the start."""


def cache_view(state: State, start: int | torch.Tensor, end: int) -> Cache:
    return Cache(layers=[_Layer(keys, values, start, end) for keys, values in zip(state.keys, state.values)])  # noqa: B905


def copy_in(cache: Cache, state: State) -> None:
    end = cache.get_seq_length()
    for layer, keys, values in zip(cache.layers, state.keys, state.values, strict=True):
        start = end - layer.keys.shape[2]  # A sliding layer has dropped its oldest entries.
        keys[:, :, start:end], values[:, :, start:end] = layer.keys, layer.values


def copy_out(state: State, cache: Cache, start: int, end: int) -> None:
    for index, (keys, values) in enumerate(zip(state.keys, state.values, strict=True)):
        cache.update(keys[:, :, start:end].clone(), values[:, :, start:end].clone(), index)

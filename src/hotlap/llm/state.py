"""The tensors that a decode step reads and writes. They stay in place, so a CUDA graph can be replayed over them."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hotlap.backends.capture import Captured
from hotlap.errors import Unsupported

GRANULE = 256  # slots
# A compiled step reads a whole number of granules. If that could be the entire buffer, it would compile twice.
SPARE_SLOTS = 8


def round_up(slots: int) -> int:
    return -(-slots // GRANULE) * GRANULE


def is_plain(cache: Any) -> bool:
    """Whether `cache` holds keys and values per token and nothing else."""
    kinds = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and not cache.offloading and all(type(one) in kinds for one in cache.layers)


@dataclass(frozen=True)
class Layout:
    """What a model keeps per token."""

    layers: tuple[tuple[int, int, int, int], ...]  # key heads, key size, value heads, value size
    windows: tuple[int | None, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, cache: Any) -> "Layout":
        """Read it from a cache that the stock model has filled."""
        if not is_plain(cache) or not cache.layers or any(layer.keys is None for layer in cache.layers):
            raise Unsupported("the model keeps other state between tokens than one key and value per layer")
        layers = tuple((*layer.keys.shape[1::2], *layer.values.shape[1::2]) for layer in cache.layers)
        windows = tuple(getattr(layer, "sliding_window", None) for layer in cache.layers)
        return cls(layers, windows, cache.layers[0].keys.dtype, cache.layers[0].keys.device)

    def bytes_held(self, tokens: int) -> int:
        return tokens * self.dtype.itemsize * sum(a * b + c * d for a, b, c, d in self.layers)

    def bytes_read(self, tokens: int) -> int:
        """By one row's attention at this context length."""
        pairs = zip(self.layers, self.windows, strict=True)
        return self.dtype.itemsize * sum((a * b + c * d) * min(tokens, w or tokens) for (a, b, c, d), w in pairs)


class State:
    """One batch. Rows are padded on the left, so all of them write to the same slot.

    A step stores the current tokens' keys and values at `slot` and changes nothing else, so it can be repeated.
    """

    def __init__(self, layout: Layout, batch: int, slots: int) -> None:
        self.layout, self.batch, self.slots = layout, batch, round_up(slots)
        self.tokens = torch.zeros(batch, 1, dtype=torch.long, device=layout.device)
        self.pads = torch.zeros(batch, dtype=torch.long, device=layout.device)
        self.slot = torch.zeros(1, dtype=torch.long, device=layout.device)
        self.count = torch.zeros(1, dtype=torch.long, device=layout.device)  # of real tokens in a padded span
        self.keys = [self._buffer(heads, size) for heads, size, _, _ in layout.layers]
        self.values = [self._buffer(heads, size) for _, _, heads, size in layout.layers]
        self.counters = torch.zeros(batch * layout.layers[0][0], dtype=torch.int32, device=layout.device)  # per head
        self.frequencies: torch.Tensor | None = None  # the rotary ones that the prompt was encoded with
        self.length = 0  # `slot`, known to the host without asking the device
        self.padded = False
        self.replays: dict[Hashable, Captured] = {}
        self.scratch: dict[Hashable, torch.Tensor] = {}  # what the replays read beside the above
        for tensor in (self.tokens, self.pads):
            self._mark_batch(tensor)

    @property
    def nbytes(self) -> int:
        return self.batch * self.layout.bytes_held(self.slots)

    def seek(self, length: int) -> None:
        self.length = length
        self.slot.fill_(length)

    def stage(self, tokens: torch.Tensor, width: int) -> torch.Tensor:
        """Copy `tokens` [batch, n] to the start of a buffer [batch, width] that stays in place."""
        if ("tokens", width) not in self.scratch:
            self.scratch["tokens", width] = self.tokens.new_zeros(self.batch, width)
        self.scratch["tokens", width][:, : tokens.shape[1]] = tokens
        self.count.fill_(tokens.shape[1])
        return self.scratch["tokens", width]

    def note_frequencies(self, rotary: Any) -> None:
        if (frequencies := getattr(rotary, "inv_freq", None)) is not None:
            if self.frequencies is None:
                self.frequencies = torch.empty_like(frequencies, dtype=torch.float32)
            self.frequencies.copy_(frequencies)

    def grow(self, slots: int) -> None:
        """Move to larger buffers, one layer at a time, so that the cache is never held twice."""
        self.replays.clear()
        self.slots = round_up(slots)
        for buffers in (self.keys, self.values):
            for index, old in enumerate(buffers):
                buffers[index] = self._buffer(old.shape[1], old.shape[3])
                buffers[index][:, :, : old.shape[2]] = old

    def _buffer(self, heads: int, size: int) -> torch.Tensor:
        shape = (self.batch, heads, self.slots + SPARE_SLOTS, size)
        buffer = torch.zeros(shape, dtype=self.layout.dtype, device=self.layout.device)
        torch._dynamo.mark_dynamic(buffer, 2)
        self._mark_batch(buffer)
        return buffer

    def _mark_batch(self, tensor: torch.Tensor) -> None:
        if self.batch > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)

"""The pages that hold keys and values, or recurrent states. The pool grows on demand, and is given back."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch

from hotlap.engine.batch import to_device

PAGE_SIZE = 16  # tokens
# No sequence ever gets page 0. Its first slot stays zero, for padding to read, and padding writes to its second.
NULL_PAGE, ZERO_SLOT, TRASH_SLOT = 0, 0, 1
STATE_DTYPE = torch.float32
KEPT_BYTES = 2**31  # A larger pool is freed after its call.
ACTIVATION_BYTES = 3 * 2**30  # are left free, or a quarter of what is free if that is less


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Paged(NamedTuple):
    """What one layer keeps per token."""

    kv_heads: int
    head_dim: int
    value_heads: int
    value_dim: int
    window: int | None = None

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_dim + self.value_heads * self.value_dim


class Recurrent(NamedTuple):
    """What one layer keeps per sequence, however long that is."""

    place: int  # among all of the model's layers
    inputs: tuple[int, ...]  # the shape of the last inputs of its convolution, which have the cache's dtype
    state: tuple[int, ...]  # in float32

    def nbytes(self, dtype: torch.dtype) -> int:
        return math.prod(self.inputs) * dtype.itemsize + math.prod(self.state) * STATE_DTYPE.itemsize


@dataclass(frozen=True)
class CacheSpec:
    layers: tuple[Paged, ...]
    dtype: torch.dtype
    device: torch.device
    recurrent: tuple[Recurrent, ...] = ()

    @property
    def places(self) -> list[int]:
        """Of `layers`, among all of the model's."""
        others = {layer.place for layer in self.recurrent}
        return [place for place in range(len(self.layers) + len(others)) if place not in others]

    @property
    def state_bytes(self) -> int:
        return sum(layer.nbytes(self.dtype) for layer in self.recurrent)

    @property
    def windows(self) -> list[int | None]:
        """One for each group: layers with the same window share their block tables."""
        return list(dict.fromkeys(layer.window for layer in self.layers))

    def bytes_held(self, tokens: int) -> int:
        return tokens * self.dtype.itemsize * sum(layer.width for layer in self.layers)

    def bytes_read(self, tokens: int) -> int:
        """By one row at this context length."""
        entries = sum(layer.width * min(tokens, layer.window or tokens) for layer in self.layers)
        return entries * self.dtype.itemsize + self.state_bytes


class KVCache:
    """A layer's keys, and its values, are one tensor [pages * heads * PAGE_SIZE, size]. A slot is a token's place.

    Recurrent layers are one more group, the last, in which a page is a whole state. A sequence has two: a step reads
    the first and writes the second, so that it can be repeated.
    """

    def __init__(self, spec: CacheSpec) -> None:
        self.spec = spec
        self.windows = spec.windows
        self.group_of = [self.windows.index(layer.window) for layer in spec.layers]
        self.page_bytes = [
            PAGE_SIZE * spec.dtype.itemsize * sum(layer.width for layer in spec.layers if layer.window == window)
            for window in self.windows
        ]
        self.page_bytes += [spec.state_bytes] * bool(spec.recurrent)
        self.num_groups = len(self.page_bytes)
        self._addresses = torch.zeros(len(spec.layers) + len(spec.recurrent), 2, dtype=torch.int64, device=spec.device)
        self.addresses = self._addresses[: len(spec.layers)].unbind()  # of each layer's keys and values, for kernels
        self.state_addresses = self._addresses[len(spec.layers) :].unbind()
        self.epoch = 0  # It counts the releases, after which no page is valid.
        self.release()

    @property
    def nbytes(self) -> int:
        return sum(pages * size for pages, size in zip(self.num_pages, self.page_bytes, strict=True))

    def release(self) -> None:
        self.epoch += 1
        self.num_pages = [1] * self.num_groups
        self.keys = [self._pool(1, layer.kv_heads, layer.head_dim).zero_() for layer in self.spec.layers]
        self.values = [self._pool(1, layer.value_heads, layer.value_dim).zero_() for layer in self.spec.layers]
        zeros = functools.partial(torch.zeros, device=self.spec.device)
        self.states = [
            [zeros(1, *layer.inputs, dtype=self.spec.dtype), zeros(1, *layer.state, dtype=STATE_DTYPE)]
            for layer in self.spec.recurrent
        ]
        self._note_addresses()

    def most_bytes(self) -> int:
        """How large the pool may become, given the memory that is free now."""
        free = _free_bytes(self.spec.device)
        return self.nbytes + free - min(ACTIVATION_BYTES, free // 4)

    def grow(self, group: int, num_pages: int) -> None:
        """Move to larger tensors, one at a time, so that the cache is never held twice."""
        old_pages = self.num_pages[group]
        try:
            for index, layer in enumerate(self.spec.layers):
                if self.group_of[index] == group:
                    for pools, heads in ((self.keys, layer.kv_heads), (self.values, layer.value_heads)):
                        used = old_pages * heads * PAGE_SIZE
                        grown = self._pool(num_pages, heads, pools[index].shape[1])
                        grown[:used] = pools[index][:used]
                        pools[index] = grown
            for pair in self.states if group == len(self.windows) else ():
                for index in range(len(pair)):
                    grown = pair[index].new_empty(num_pages, *pair[index].shape[1:])
                    grown[:old_pages] = pair[index][:old_pages]
                    pair[index] = grown
            self.num_pages[group] = num_pages
        finally:
            self._note_addresses()

    def copy_pages(self, group: int, pairs: list[tuple[int, int]]) -> None:
        """Each pair is a source and a target. All sources are read before any target is written."""
        sources, targets = to_device(list(zip(*pairs, strict=True)), torch.long, self.spec.device)
        for index, layer in enumerate(self.spec.layers):
            if self.group_of[index] == group:
                for pool, heads in ((self.keys[index], layer.kv_heads), (self.values[index], layer.value_heads)):
                    pages = pool.view(-1, heads * PAGE_SIZE * pool.shape[1])
                    pages.index_copy_(0, targets, pages.index_select(0, sources))

    def _pool(self, num_pages: int, heads: int, size: int) -> torch.Tensor:
        pool = torch.empty(num_pages * heads * PAGE_SIZE, size, dtype=self.spec.dtype, device=self.spec.device)
        torch._dynamo.mark_dynamic(pool, 0)
        return pool

    def _note_addresses(self) -> None:
        pools = [*zip(self.keys, self.values, strict=True), *self.states]
        pairs = [(first.data_ptr(), second.data_ptr()) for first, second in pools]
        self._addresses.copy_(to_device(pairs, torch.int64, self.spec.device))


def pool_rows(slots: torch.Tensor, heads: int) -> torch.Tensor:
    """For `slots` [sequences, n], the rows [sequences, heads, n] of a layer's keys or values."""
    first = (slots // PAGE_SIZE * heads * PAGE_SIZE + slots % PAGE_SIZE)[:, None]
    return first + torch.arange(heads, device=slots.device)[:, None] * PAGE_SIZE


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available // 2
    free, total = torch.cuda.mem_get_info(device)
    held = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (held[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes"))
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return max(0, min(free + reserved, allowed) - allocated)

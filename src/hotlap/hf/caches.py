"""transformers' caches: what they say about a model, and copies between a caller's cache and the pages."""

import functools
import inspect
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hotlap.engine.batch import to_device
from hotlap.engine.kv_cache import (
    NULL_PAGE,
    PAGE_SIZE,
    TRASH_SLOT,
    ZERO_SLOT,
    CacheSpec,
    KVCache,
    Paged,
    Recurrent,
    pool_rows,
)
from hotlap.engine.sequence import Sequence
from hotlap.errors import Unsupported
from hotlap.hf.checkpoints import runnable
from hotlap.hf.compat import is_recurrent, set_states, states_of, storing_layers
from hotlap.hf.forward import Forward

# Their own code can go on from a state with any number of tokens, which chunks and preemption need.
HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")


def is_plain(cache: Any) -> bool:
    """Whether `cache` holds keys and values per token, or a recurrent layer's last state, and nothing else."""
    kinds = (DynamicLayer, DynamicSlidingWindowLayer)
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    return all(type(one) in kinds for one in storing_layers(cache))


def cache_spec_of(model: Any) -> CacheSpec:
    """Read it from a cache that the stock model fills."""
    cache = DynamicCache(config=model.config)
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    with torch.no_grad():
        Forward(runnable(model)).span(ids, 0, ids[:, 0], False, cache)
    stored = storing_layers(cache)
    is_known = len(_recurrent_layers(cache)) == 0 or model.config.get_text_config().model_type in HYBRIDS
    if not (is_plain(cache) and is_known and stored) or any(layer.keys is None for layer in stored):
        raise Unsupported("the model keeps other state between tokens than one key and value per layer")
    layers = tuple(
        Paged(*layer.keys.shape[1::2], *layer.values.shape[1::2], getattr(layer, "sliding_window", None))  # type: ignore[call-arg]
        for layer in stored
    )
    settings = inspect.signature(type(model.config.get_text_config()).__init__).parameters
    if any(layer.window for layer in layers) and not {"sliding_window", "attention_chunk_size"} & set(settings):
        raise Unsupported("the config has a sliding window, which this architecture applies only through its cache")
    recurrent = tuple(
        Recurrent(place, *(tuple(one.shape[1:]) for one in states_of(layer)))
        for place, layer in _recurrent_layers(cache).items()
    )
    return CacheSpec(layers, stored[0].keys.dtype, stored[0].keys.device, recurrent)


def copy_in(past: Any, cache: KVCache, rows: list[Sequence], pads: tuple[int, ...]) -> None:
    end = int(past.get_seq_length())
    slots = _slots(cache, rows, pads, 0, end, TRASH_SLOT)
    places_in = functools.cache(lambda group, heads: pool_rows(slots[group], heads))
    for index, layer in enumerate(storing_layers(past)):
        dropped = end - layer.keys.shape[2]  # by a sliding layer. They get zeros, because a mask does not hide a NaN.
        for pool, entries in ((cache.keys[index], layer.keys), (cache.values[index], layer.values)):
            places = places_in(cache.group_of[index], entries.shape[1])
            pool[places] = torch.nn.functional.pad(entries.to(pool), (0, 0, dropped, 0))
    if cache.states:
        pages = _state_pages(cache, rows, pads, end)
        for pools, layer in zip(cache.states, _recurrent_layers(past).values(), strict=True):
            for pool, held in zip(pools, states_of(layer), strict=True):
                pool[pages] = held.to(pool)


def copy_out(cache: KVCache, rows: list[Sequence], pads: tuple[int, ...], start: int, end: int, out: Any) -> None:
    """Append the rectangle's columns from `start` to `end`. Padding gets zeros."""
    slots = _slots(cache, rows, pads, start, end, ZERO_SLOT)
    for index, (layer, place) in enumerate(zip(cache.spec.layers, cache.spec.places, strict=True)):
        held = slots[cache.group_of[index]]
        keys = cache.keys[index][pool_rows(held, layer.kv_heads)]
        out.update(keys, cache.values[index][pool_rows(held, layer.value_heads)], place)
    if cache.states:
        pages = _state_pages(cache, rows, pads, end)
        for (inputs, states), recurrent in zip(cache.states, cache.spec.recurrent, strict=True):
            set_states(out.layers[recurrent.place], inputs[pages], states[pages], end)


def _recurrent_layers(cache: Any) -> dict[int, Any]:
    return {place: layer for place, layer in enumerate(cache.layers) if is_recurrent(layer)}


def _state_pages(cache: KVCache, rows: list[Sequence], pads: tuple[int, ...], end: int) -> torch.Tensor:
    """Each row's, after the rectangle's first `end` columns. A step that ran ahead has only read that state."""
    pages = []
    for row, pad in zip(rows, pads, strict=True):
        steps_ahead = row.num_computed - max(0, end - pad)
        assert steps_ahead in (0, 1)
        pages.append(row.block_tables[-1][1 - steps_ahead] if row.num_computed else NULL_PAGE)
    return to_device(pages, torch.long, cache.spec.device)


def _slots(
    cache: KVCache, rows: list[Sequence], pads: tuple[int, ...], start: int, end: int, for_padding: int
) -> list[torch.Tensor]:
    """[rows, columns] for each group of layers."""
    device = cache.spec.device
    positions = torch.arange(start, end, device=device) - to_device(pads, torch.long, device)[:, None]
    width = max(1, *(len(row.block_tables[0]) for row in rows))
    found = []
    for tables in zip(*(row.block_tables[: len(cache.windows)] for row in rows), strict=True):
        padded = to_device([[*table, *[0] * (width - len(table))] for table in tables], torch.long, device)
        slots = padded.gather(1, positions.clamp(min=0) // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
        found.append(slots.masked_fill(positions < 0, for_padding))
    return found

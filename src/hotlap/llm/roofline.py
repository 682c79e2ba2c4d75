"""The speed that memory bandwidth allows: a decode step reads every weight and the live KV cache once."""

from typing import Any

from torch import nn

from hotlap.engine.kv_cache import CacheSpec
from hotlap.tuning.bandwidth import read_bandwidth


def weight_bytes(model: Any) -> int:
    """Embedding tables are only looked into, so they count only where another layer shares them."""
    read = {
        weight: weight.nbytes
        for module in model.modules()
        if not isinstance(module, nn.Embedding)
        for weight in module.parameters(recurse=False)
    }
    return sum(read.values())


def fastest_step(model: Any, spec: CacheSpec, batch: int, context: int, weights: int | None = None) -> float:
    """In seconds. `weights` are the bytes that a step reads, where they are not the model's own."""
    return ((weights or weight_bytes(model)) + batch * spec.bytes_read(context)) / read_bandwidth(model.device)

"""The speed that memory bandwidth allows: a decode step reads the weights that it uses and the live KV cache once."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from hotlap.engine.kv_cache import CacheSpec
from hotlap.errors import Unsupported
from hotlap.hf import compat
from hotlap.hf.checkpoints import runnable
from hotlap.hf.experts import experts_of, routed_share
from hotlap.kernels.packed import WEIGHTS_PER_WORD
from hotlap.layers.packed import PackedWeight
from hotlap.layers.quantized import FORMATS
from hotlap.tuning.bandwidth import read_bandwidth


@dataclass(frozen=True)
class Weights:
    """The parameters that a text's tokens are multiplied with."""

    head: int
    dense: int  # the others that every token passes through
    experts: int
    routed: float  # the share of the experts that one token passes through
    dense_bytes: int  # with the head's
    expert_bytes: int

    @classmethod
    def of(cls, model: Any, twin: Any = None) -> "Weights":
        """A quantised `twin` has other bytes, and the same arithmetic."""
        head = _num_weights(_as_stored(model).get_output_embeddings())
        dense, experts = (sum(part.values()) for part in _dense_and_experts(model))
        stored = _dense_and_experts(model if twin is None else twin)
        dense_bytes, expert_bytes = (sum(weight.nbytes for weight in part) for part in stored)
        return cls(head, dense - head, experts, routed_share(model), dense_bytes, expert_bytes)

    def bytes_read(self, tokens: int) -> float:
        """On average, by one step whose tokens choose their experts independently."""
        used = 1 - (1 - self.routed) ** tokens
        return self.dense_bytes + used * self.expert_bytes

    def flops(self, tokens: int, logits: int) -> float:
        return 2 * (tokens * (self.dense + self.routed * self.experts) + logits * self.head)


def weight_bytes(model: Any) -> int:
    """Of all that text may pass through."""
    return sum(weight.nbytes for part in _dense_and_experts(model) for weight in part)


def as_read(model: Any, spec: CacheSpec) -> CacheSpec:
    """`spec` with an entry for each layer that keeps no keys of its own, and reads another layer's."""
    shared = tuple(spec.layers[source] for source in compat.shared_kv_sources(model.config))
    return replace(spec, layers=spec.layers + shared)


def fastest_step(model: Any, spec: CacheSpec, batch: int, context: int, twin: Any = None) -> float:
    """In seconds."""
    read = Weights.of(model, twin).bytes_read(batch) + batch * as_read(model, spec).bytes_read(context)
    return read / read_bandwidth(model.device)


def _dense_and_experts(model: Any) -> tuple[dict[torch.Tensor, int], dict[torch.Tensor, int]]:
    """Each tensor, with the number of weights in it.

    Embedding tables are only looked into, so they count only where another layer shares them.
    """
    model = _as_stored(model)
    roots = compat.text_parts(model)
    layers = [layer for root in roots for layer in root.modules() if not isinstance(layer, nn.Embedding)]
    read = {tensor: count for layer in layers for tensor, count in _counts(layer).items()}
    routed = {weight for module in experts_of(model) for weight in module.parameters()}
    dense = {tensor: count for tensor, count in read.items() if tensor not in routed}
    return dense, {tensor: count for tensor, count in read.items() if tensor in routed}


def _as_stored(model: Any) -> Any:
    """A library may keep scales outside the parameters. Of a format that is not known, only those are counted."""
    try:
        return runnable(model)
    except Unsupported:
        return model


def _counts(layer: Any) -> dict[torch.Tensor, int]:
    tensors = dict(layer.named_parameters(recurse=False))
    if isinstance(layer, PackedWeight):
        return dict.fromkeys(tensors.values(), 0) | {layer.words: layer.packed.numel()}
    if vars(layer).get("format") in FORMATS:
        per_code = WEIGHTS_PER_WORD["int4"] if layer.format == "int4" else 1
        return dict.fromkeys(tensors.values(), 0) | {layer.codes: layer.codes.numel() * per_code}
    return {tensor: tensor.numel() for tensor in tensors.values()}


def _num_weights(head: Any) -> int:
    """Reading a quantised layer's `weight` would dequantise it."""
    return head.in_features * head.out_features if hasattr(head, "in_features") else head.weight.numel()  # type: ignore[no-any-return]

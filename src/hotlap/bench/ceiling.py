"""The speed that a device allows for many requests, if all of them start at once and memory is no object."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hotlap.bench.spec import Lengths
from hotlap.llm.roofline import weight_bytes


@dataclass(frozen=True)
class Weights:
    """Counts of the parameters that tokens are multiplied with."""

    head: int
    dense: int  # the others that every token passes through
    experts: int
    routed: float  # the share of the experts that one token passes through
    itemsize: float

    @classmethod
    def of(cls, model: Any, quantized_bytes: int | None = None) -> "Weights":
        total = weight_bytes(model) // model.dtype.itemsize
        head = model.get_output_embeddings().weight.numel()
        stacks = [weight for name, weight in model.named_parameters() if ".experts." in name and weight.dim() == 3]
        chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
        experts = sum(weight.numel() for weight in stacks) if chosen else 0
        routed = chosen / len(stacks[0]) if chosen and stacks else 1.0
        itemsize = quantized_bytes / total if quantized_bytes else model.dtype.itemsize
        return cls(head, total - head - experts, experts, routed, itemsize)

    def bytes_read(self, rows: int) -> float:
        """By one step, whose rows choose their experts independently."""
        used = 1 - (1 - self.routed) ** rows
        return (self.head + self.dense + used * self.experts) * self.itemsize

    def flops(self, tokens: int, logits: int) -> float:
        return 2 * (tokens * (self.dense + self.routed * self.experts) + logits * self.head)


def ceiling(
    requests: Sequence[Lengths],
    weights: Weights,
    cache_bytes: Callable[[int], int],
    bandwidth: float,
    matrix_rate: float,
) -> float:
    """New tokens per second. `cache_bytes` gives what one row's attention reads at a context length."""

    def pass_seconds(tokens: int, rows: int) -> float:
        return max(weights.bytes_read(tokens) / bandwidth, weights.flops(tokens, rows) / matrix_rate)

    # The prefill gives each request its first token.
    seconds = pass_seconds(sum(request.isl for request in requests), len(requests))

    ending = Counter(request.osl for request in requests)
    rows = len(requests)
    for generated in range(1, max(ending)):
        rows -= ending[generated]
        seconds += pass_seconds(rows, rows)

    read_up_to = list(itertools.accumulate(map(cache_bytes, range(max(map(sum, requests))))))
    seconds += sum(read_up_to[isl + osl - 1] - read_up_to[isl] for isl, osl in requests) / bandwidth
    return sum(request.osl for request in requests) / seconds

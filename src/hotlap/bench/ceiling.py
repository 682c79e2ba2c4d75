"""The speed that a device allows for many requests, if all of them start at once and memory is no object."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence

from hotlap.bench.spec import Lengths
from hotlap.llm.roofline import Weights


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

"""Makes transformers' sampling filters cheaper. Only which of several equal scores top-p keeps may differ."""

import math
from typing import Any

import torch
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

TIES = 64  # Top-k also keeps scores equal to the k-th, which are common in half precision.


class _AmongTheBest:
    """Top-k and the filters after it, on the best few scores only: top-p would sort the whole vocabulary."""

    def __init__(self, k: int, filters: list[Any]) -> None:
        self.k, self.filters = k, filters

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        best, where = scores.topk(min(self.k + TIES, scores.shape[1]))
        best = best.masked_fill(best < best[:, : self.k][:, -1:], -math.inf)
        for one in self.filters:
            best = one(ids, best)
        return torch.full_like(scores, -math.inf).scatter_(1, where, best)


def narrowed(processors: list[Any]) -> LogitsProcessorList:
    def is_filter(one: Any, *kinds: type) -> bool:
        return type(one) in kinds and one.filter_value == -math.inf

    for index, processor in enumerate(processors):
        rest = processors[index + 1 :]
        if is_filter(processor, TopKLogitsWarper) and rest:
            if all(is_filter(one, TopPLogitsWarper, MinPLogitsWarper) for one in rest):
                return LogitsProcessorList([*processors[:index], _AmongTheBest(processor.top_k, rest)])
            break
    return LogitsProcessorList(processors)

"""Chooses a token for each row of logits, as transformers' filters and `torch.multinomial` would."""

import math
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch

from hotlap.engine.batch import to_device
from hotlap.engine.kv_cache import CacheSpec
from hotlap.engine.mode import inference

FUSED_ON = ("cuda",) if find_spec("triton") and not torch.version.hip else ()


class Filters(NamedTuple):
    """They apply in this order."""

    repetition_penalty: float = 1.0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0


class Chooser:
    """One kernel serves all rows on a GPU, and plain PyTorch does the same elsewhere."""

    def __init__(self) -> None:
        self.uploaded: tuple[list[Filters], list[int] | None, torch.Tensor] | None = None

    def __call__(
        self,
        logits: torch.Tensor,
        filters: list[Filters],
        noise: torch.Tensor | None,
        seen: torch.Tensor | None = None,
        seen_rows: list[int] | None = None,
    ) -> torch.Tensor:
        """`noise` is exponential, and None if all rows are greedy. `seen[seen_rows]` marks the tokens to penalise."""
        if logits.device.type not in FUSED_ON:
            marks = None if seen is None else seen[to_device(seen_rows, torch.long, logits.device)]
            return _in_pytorch(logits, filters, noise, marks)
        from hotlap.kernels.sampling import sample

        if self.uploaded is None or self.uploaded[:2] != (filters, seen_rows):
            numbers = {one: _parameters(one, logits.shape[1]) for one in set(filters)}
            rows = [(*numbers[one], row) for one, row in zip(filters, seen_rows or [0] * len(filters), strict=True)]
            self.uploaded = filters, seen_rows, to_device(rows, torch.float32, logits.device)
        return sample(logits.contiguous(), self.uploaded[2], noise, seen)


def sampler_launches(vocabulary: int, spec: CacheSpec) -> list[Callable[[], None]]:
    """They compile its kernels: for greedy and for sampled rows, and for logits in float32 and in the model's dtype."""

    def choose(dtype: torch.dtype, temperature: float) -> None:
        with inference(spec.device):
            logits = torch.ones(1, vocabulary, dtype=dtype, device=spec.device)
            Chooser()(logits, [Filters(temperature=temperature)], logits.float() if temperature else None)

    dtypes = {torch.float32, spec.dtype} if spec.device.type in FUSED_ON else ()
    return [partial(choose, dtype, temperature) for temperature in (1.0, 0.0) for dtype in dtypes]


def _parameters(filters: Filters, vocabulary: int) -> tuple[float, ...]:
    return (
        filters.temperature and 1 / filters.temperature,
        filters.top_k if filters.top_k < vocabulary else 0,
        filters.top_p,
        math.log(filters.min_p) if filters.min_p else -math.inf,
        filters.repetition_penalty,
    )


def _in_pytorch(
    logits: torch.Tensor, filters: list[Filters], noise: torch.Tensor | None, seen: torch.Tensor | None
) -> torch.Tensor:
    tokens = logits.new_empty(len(logits), dtype=torch.int32)
    alike: dict[Filters, list[int]] = {}
    for row, one in enumerate(filters):
        alike.setdefault(one, []).append(row)
    for one, members in alike.items():
        rows = slice(None) if len(alike) == 1 else to_device(members, torch.long, logits.device)
        scores = logits[rows].float()
        if seen is not None:
            penalised = torch.where(scores < 0, scores * one.repetition_penalty, scores / one.repetition_penalty)
            scores = torch.where(seen[rows].bool(), penalised, scores)
        greedy = noise is None or not one.temperature
        tokens[rows] = (scores.argmax(-1) if greedy else _draw(scores / one.temperature, one, noise[rows])).int()  # type: ignore[index]
    return tokens


def _draw(scores: torch.Tensor, filters: Filters, noise: torch.Tensor) -> torch.Tensor:
    valid = scores.amax(-1).isfinite()
    ids = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    if 0 < filters.top_k < scores.shape[1]:
        dropped = scores < scores.topk(filters.top_k).values[:, -1:]
        ids = scores.topk(int((~dropped).sum(-1).max())).indices.sort().values  # Top-p then has few scores to sort.
        scores = scores.masked_fill(dropped, -math.inf).gather(1, ids)
    if filters.top_p < 1:
        ascending, order = scores.sort(stable=True)
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - filters.top_p
        dropped[:, -1] = False
        scores = scores.masked_fill(dropped.scatter(1, order, dropped), -math.inf)
    probabilities = scores.softmax(-1)
    if filters.min_p:
        probabilities *= probabilities >= filters.min_p * probabilities.amax(-1, keepdim=True)
    winners = (probabilities / noise.gather(1, ids)).argmax(-1, keepdim=True)
    return ids.gather(1, winners)[:, 0].masked_fill(~valid, -1)

"""The workloads of continuous batching: many requests, handed over all at once."""

import random
import statistics
from collections.abc import Sequence

from hotlap.bench.spec import Lengths, Workload, words_of
from hotlap.errors import HotlapError

PROMPTS = "prompts"  # the name of the workload that the user's own prompts make
STOCK_BATCH_SIZE = 64


def _ragged() -> list[Lengths]:
    draw = random.Random(0)
    return [Lengths(draw.randint(100, 1024), draw.randint(100, 1024)) for _ in range(256)]


LENGTHS = {"ragged": _ragged(), "many": [Lengths(94, 256)] * 1319}


def workload(name: str) -> Workload:
    requests = LENGTHS[name]
    isl = statistics.mean(request.isl for request in requests)
    osl = statistics.mean(request.osl for request in requests)
    return Workload(name, len(requests), round(isl), round(osl))


def parse_workloads(texts: Sequence[str]) -> list[Workload]:
    names: list[str] = []
    for text in texts:
        words = words_of(text.lower())
        if not all(word in LENGTHS for word in words):
            raise HotlapError(f'--workload "{text}": expected ragged or many, or both like "ragged many"')
        names += words
    return [workload(name) for name in dict.fromkeys(names)]


def request_lengths(load: Workload, prompts: Sequence[Sequence[int]] | None) -> list[Lengths]:
    if load.name == PROMPTS:
        return [Lengths(len(ids), load.osl) for ids in prompts or ()]
    return LENGTHS[load.name]


def padded_length(requests: Sequence[Lengths]) -> int:
    """The positions of a padded batch that holds both the longest prompt and the longest answer."""
    return max(request.isl for request in requests) + max(request.osl for request in requests)

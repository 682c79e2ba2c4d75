"""The lengths at which a model's own `forward` may start to behave differently."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from hotlap.engine.kv_cache import CacheSpec
from hotlap.hf import compat

SHORT_PROMPT = 16  # Every verification is at least this long.
LONGEST_ON_GPU = 8192
LONGEST_ON_CPU = 4096
_NAMES_A_LENGTH = re.compile("window|chunk_size|block_size|local_attn|index_topk|floor_scale")
_NAMES_NO_LENGTH = re.compile("layers|pattern|feed_forward")


class Turn(NamedTuple):
    after: int  # A longer text may be treated in another way.
    verified_at: int  # the length of a prompt that shows it


def turns_of(model: Any, spec: CacheSpec, others: Iterable[int], has_foreign_code: bool) -> list[Turn]:
    """`others` are the runners' own. Foreign code may turn anywhere, so it is tried at each doubling."""
    lengths = {*_configured(model.config), *spec.windows, *others, compat.long_rope_switch(model.config)}
    turns = {Turn(length, length + length // 8 + 1) for length in lengths if length and length >= SHORT_PROMPT}
    if has_foreign_code:
        first, last = SHORT_PROMPT.bit_length() - 1, longest_verified(model).bit_length()
        turns |= {Turn(2**power, 2 ** (power + 1)) for power in range(first, last)}
    return sorted(turn for turn in turns if turn.after < compat.positions_of(model.config))


def longest_verified(model: Any) -> int:
    return LONGEST_ON_CPU if model.device.type == "cpu" else LONGEST_ON_GPU


def _configured(config: Any) -> Iterator[int]:
    for name, value in vars(config.get_text_config()).items():
        if type(value) is int and _NAMES_A_LENGTH.search(name) and not _NAMES_NO_LENGTH.search(name):
            yield value

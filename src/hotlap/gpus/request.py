"""What a user asks for, and which of the machine's cards could satisfy it."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from hotlap.errors import HotlapError
from hotlap.gpus.nvml import Card
from hotlap.gpus.text import MIB, counted, parse_duration, parse_size, plain, size

VISIBLE = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"


@dataclass(frozen=True)
class Request:
    count: int = 1
    gpus: tuple[str, ...] | None = None
    min_memory: int = 0
    max_used: int = 100 * MIB
    timeout: float | None = None
    interval: float = 0.5
    max_hold: float = 3600.0
    otime: float = 0.0
    uuids: bool = False
    max_time: float | None = None
    memory: int = 0  # 0 for whole cards


def parse_request(
    prefix: str,
    *,
    n: int,
    gpus: str | Iterable[int | str] | None,
    min_memory: str | int | None,
    max_used: str | int,
    timeout: str | float | None,
    interval: str | float,
    max_hold: str | float,
    otime: str | float = 0,
    uuids: bool,
    max_time: str | None = None,
    memory: str | None = None,
) -> Request:
    """`prefix` is what stands before an option's name in an error: "--" on the command line."""
    if type(n) is not int or n < 1:
        raise HotlapError(f"{prefix}n {n!r}: expected a number of GPUs, 1 or more")
    request = Request(
        count=n,
        gpus=None if gpus is None else _parse_gpus(f"{prefix}gpus", gpus),
        min_memory=0 if min_memory is None else parse_size(f"{prefix}min_memory", min_memory),
        max_used=parse_size(f"{prefix}max_used", max_used),
        timeout=None if timeout is None else parse_duration(f"{prefix}timeout", timeout),
        interval=parse_duration(f"{prefix}interval", interval),
        max_hold=parse_duration(f"{prefix}max_hold", max_hold),
        otime=parse_duration(f"{prefix}otime", otime),
        uuids=uuids,
        max_time=None if max_time is None else parse_duration(f"{prefix}max_time", max_time),
        memory=0 if memory is None else parse_size(f"{prefix}memory", memory),
    )
    if not 0.01 <= request.interval <= 60:
        raise HotlapError(f"{prefix}interval {interval}: expected 0.01 to 60 seconds, since others wait on each look")
    if not request.max_hold:
        raise HotlapError(f'{prefix}max_hold {max_hold}: expected a duration above zero, like "30m"')
    if memory is not None and not request.memory:
        raise HotlapError(f'{prefix}memory {memory}: expected what the job needs on each card, like "20GB"')
    if request.memory and request.otime:
        raise HotlapError(f"{prefix}otime fills whole cards, which {prefix}memory shares: leave one of them out")
    if request.max_time == 0:
        raise HotlapError(f'{prefix}max_time {max_time}: expected a duration above zero, like "12h"')
    if not request.max_used:
        raise HotlapError(f'{prefix}max_used {max_used}: no GPU uses less than that; give a size like "100MiB"')
    return request


def visible(cards: list[Card]) -> list[Card]:
    """The cards that CUDA shows this process, in its order. Like CUDA, stop at the first name that fits none."""
    if VISIBLE not in os.environ:
        return cards
    found: list[Card] = []
    for name in os.environ[VISIBLE].split(","):
        card = _find(name.strip(), cards)
        if card is None or card in found:
            break
        found.append(card)
    return found


def eligible(request: Request, cards: list[Card], given: tuple[str, ...] | None) -> list[Card]:
    """The cards that could serve, busy or not. `given` is what the enclosing job has, if there is one."""
    if request.count > len(cards):
        raise HotlapError(f"asked for {counted(request.count)}, but this machine has {len(cards)}: ask for fewer")
    listed = cards if request.gpus is None else [_require(name, cards) for name in request.gpus]
    shown = visible(cards)
    least = max(request.min_memory, request.memory)
    usable = []
    excluded: dict[str, list[str]] = {}
    for card in cards:
        if card not in listed:
            reason = "not among those asked for"
        elif given is not None and card.uuid not in given:
            reason = "not reserved by the job that this runs in"
        elif card not in shown:
            reason = f'hidden by {VISIBLE}="{plain(os.environ[VISIBLE])}"'
        elif card.problem:
            reason = card.problem
        elif card.total < least:
            reason = f"only {size(card.total)} of memory, under the {size(least)} asked for"
        else:
            usable.append(card)
            continue
        excluded.setdefault(reason, []).append(str(card.index))
    if len(usable) < request.count:
        reasons = "; ".join(f"GPU {','.join(indices)}: {reason}" for reason, indices in excluded.items())
        raise HotlapError(
            f"asked for {counted(request.count)}, but only {len(usable)} can be used ({reasons}): "
            "ask for fewer, or widen the choice"
        )
    return usable


def _parse_gpus(option: str, gpus: str | Iterable[int | str]) -> tuple[str, ...]:
    text = ",".join(map(str, gpus)) if isinstance(gpus, Iterable) and not isinstance(gpus, str) else str(gpus)
    names = tuple(name.strip() for name in text.split(","))
    if not all(re.fullmatch(r"[0-9]{1,4}|GPU-[0-9a-f-]+", name) for name in names):
        raise HotlapError(f'{option} "{plain(text)}": expected indices or UUIDs from nvidia-smi, like "0,2,5"')
    return names


def _find(name: str, cards: list[Card]) -> Card | None:
    if re.fullmatch(r"[0-9]{1,4}", name):
        return cards[int(name)] if int(name) < len(cards) else None
    matches = [card for card in cards if name.startswith("GPU-") and card.uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None


def _require(name: str, cards: list[Card]) -> Card:
    card = _find(name, cards)
    if card is None:
        raise HotlapError(f"this machine has no GPU {name}: its indices run from 0 to {len(cards) - 1}")
    return card

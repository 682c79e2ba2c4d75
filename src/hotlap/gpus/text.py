"""Sizes, durations, devices and other people's text: read from options, written for people."""

import math
import re

from hotlap.errors import HotlapError

MIB = 2**20
GIB = 2**30

_BYTES = {"m": 10**6, "mb": 10**6, "mib": MIB, "g": 10**9, "gb": 10**9, "gib": GIB}
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_AMOUNT = re.compile(r"\s*([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]*)\s*")


def parse_size(option: str, value: str | int) -> int:
    """Bytes. Text needs its unit, because "40" is GB to one reader and MiB to the next."""
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str) and (match := _AMOUNT.fullmatch(value.lower())) and match[2] in _BYTES:
        return round(float(match[1]) * _BYTES[match[2]])
    raise HotlapError(f'{option} "{plain(str(value))}": expected a size with its unit, like "40GB" or "500MiB"')


def parse_duration(option: str, value: str | float) -> float:
    """Seconds."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return float(value)
    if isinstance(value, str) and (match := _AMOUNT.fullmatch(value.lower())) and match[2] in _SECONDS:
        return float(match[1]) * _SECONDS[match[2]]
    raise HotlapError(f'{option} "{plain(str(value))}": expected seconds, or a duration like "90s", "10m" or "2h"')


def parse_device(device: str | None) -> int | None:
    """The N of "cuda:N". None for the other devices, which name no card."""
    if device in (None, "cpu", "cuda"):
        return None
    if match := re.fullmatch(r"cuda:(0|[1-9][0-9]{0,2})", str(device)):
        return int(match[1])
    raise HotlapError(f'--device "{plain(str(device))}": expected "cpu", "cuda", or one card like "cuda:1"')


def size(amount: int) -> str:
    return f"{amount / GIB:.1f} GiB" if amount >= GIB else f"{amount // MIB} MiB"


def duration(seconds: float) -> str:
    minutes, rest = divmod(max(0, int(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes}m"
    return f"{minutes}m" if minutes else f"{rest}s"


def counted(count: int) -> str:
    return f"{count} GPU" if count == 1 else f"{count} GPUs"


def named(indices: list[int]) -> str:
    return ("GPU " if len(indices) == 1 else "GPUs ") + ",".join(map(str, sorted(indices)))


def plain(text: str, limit: int = 200) -> str:
    """One short line that cannot steer a terminal."""
    shown = "".join(letter if letter.isprintable() else "?" for letter in text[:limit])
    return shown if len(text) <= limit else shown[:-3] + "..."

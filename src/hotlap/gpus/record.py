"""What a request tells the others about itself, and its stored form."""

import json
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from functools import lru_cache

VERSION = 1


class Phase(StrEnum):
    WAITING = "waiting"
    PAUSED = "paused"  # has let go after max_hold
    READY = "ready"  # has its whole set, and is about to start
    RUNNING = "running"


@dataclass(frozen=True)
class Record:
    arrived: int  # nanoseconds on the machine's monotonic clock: the order of the queue
    since: float  # wall clock: when it joined, or when its job started
    pid: int
    born: int  # see Vitals
    command: str
    count: int
    eligible: tuple[str, ...]  # UUIDs
    max_used: int
    interval: float
    phase: Phase = Phase.WAITING
    cards: tuple[str, ...] = ()  # held, or reserved once it runs
    memory: int = 0  # declared for each card, which it then shares. The first release reads past this: a whole card.


def dump(record: Record) -> bytes:
    return json.dumps({"version": VERSION, **asdict(record)}).encode()


@lru_cache(maxsize=256)
def parse(content: bytes) -> Record | None:
    """None for junk and for other versions. The cards' locks still keep such a request's reservation."""
    try:
        data = {"memory": 0} | json.loads(content)
        values = {field.name: data[field.name] for field in fields(Record)}
        sound = (
            data["version"] == VERSION
            and all(type(values[key]) is int and values[key] >= 0 for key in ("arrived", "born", "max_used", "memory"))
            and all(type(values[key]) is int and 0 < values[key] < 2**31 for key in ("pid", "count"))
            and all(type(values[key]) in (int, float) and 0 <= values[key] < 2**63 for key in ("since", "interval"))
            and all(type(values[key]) is list for key in ("eligible", "cards"))
            and all(type(text) is str for text in (values["command"], *values["eligible"], *values["cards"]))
        )
        values.update(phase=Phase(values["phase"]), eligible=tuple(values["eligible"]), cards=tuple(values["cards"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return Record(**values) if sound else None

"""What the user asks of a search."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hotlap.errors import HotlapError

LOWEST_LATENCY, HIGHEST_THROUGHPUT, FIRST_TO_WIN = GOALS = ("latency", "throughput", "first")
EVERYTHING_ELSE = "*"


@dataclass(frozen=True)
class Strategy:
    """For one graph."""

    name: str = LOWEST_LATENCY  # a goal, or a backend
    latency_budget: float = math.inf
    deadline: float = math.inf  # on the monotonic clock
    preferred: str | None = None  # a backend that wins whatever its speed, if it passes

    @property
    def backend(self) -> str | None:
        return None if self.name in GOALS else self.name

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline


@dataclass(frozen=True)
class Strategies:
    """For a whole target: strategies by the name of a module or a graph."""

    names: Mapping[str, str] = field(default_factory=dict)
    latency_budget: float = math.inf
    deadline: float = math.inf

    @classmethod
    def of(cls, strategy: object, latency_budget: object = None, time_budget: object = None) -> "Strategies":
        names: Any = strategy if isinstance(strategy, Mapping) else {EVERYTHING_ELSE: strategy}
        if not all(isinstance(text, str) for pair in names.items() for text in pair):
            raise HotlapError(
                f"strategy={strategy!r}: expected {', '.join(GOALS)} or a backend's name, "
                'or these by module, like {"unet": "inductor", "*": "latency"}'
            )
        if latency_budget is not None and HIGHEST_THROUGHPUT not in names.values():
            raise HotlapError('latency_budget limits a search for throughput: add strategy="throughput"')
        deadline = time.monotonic() + _seconds("time_budget", time_budget)
        return cls(dict(names), _seconds("latency_budget", latency_budget), deadline)

    def choose(self, *keys: str) -> Strategy:
        """The strategy of the first key that has one."""
        name = next((self.names[key] for key in (*keys, EVERYTHING_ELSE) if key in self.names), LOWEST_LATENCY)
        return Strategy(name, self.latency_budget, self.deadline)

    @property
    def keys(self) -> list[str]:
        return [key for key in self.names if key != EVERYTHING_ELSE]

    @property
    def backends(self) -> list[str]:
        return [name for name in self.names.values() if name not in GOALS]


def _seconds(name: str, value: object) -> float:
    if value is None:
        return math.inf
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise HotlapError(f"{name}={value!r}: expected a number of seconds, like 0.05 or 60")
    return value

"""How many drafts pay. It goes by counts and estimated costs, never by a clock, so that a call can be repeated."""

import math
from dataclasses import dataclass

FIRST_RATE = 0.8
LEAST_WEIGHT = 0.125  # of the latest guess in a rate
LEAST_GAIN = 1.05  # A round also makes the device wait for the host.


class HitRate:
    """The share of recent guesses that were right."""

    def __init__(self) -> None:
        self.value = FIRST_RATE
        self.count = 2  # of guesses, with those that the first rate is worth

    def note(self, is_right: bool) -> None:
        self.count += 1
        self.value += (is_right - self.value) * max(1 / self.count, LEAST_WEIGHT)


@dataclass(frozen=True)
class Costs:
    """In any one unit."""

    steps: tuple[float, ...]  # of the target, by their number of tokens
    checking: float  # what a step costs more if it has drafts
    drafting: float = 0.0  # one draft

    def best_depth(self, rates: list[float], rooms: list[int], together: bool = False) -> int:
        """The most drafts that a row should get, for the most tokens at a given cost. 0 if plain steps are faster."""
        rows = len(rates)
        if together:
            rates = [math.prod(rates)] * rows
            rooms = [min(rooms)] * rows
        best = 0
        best_speed = LEAST_GAIN * rows / self.steps[rows]
        tokens = rows
        expected = float(rows)
        for depth in range(1, max(rooms) + 1):
            chances = [rate**depth for rate, room in zip(rates, rooms, strict=True) if room >= depth]
            tokens += len(chances)
            expected += sum(chances)
            if tokens >= len(self.steps):
                break
            speed = expected / (self.steps[tokens] + self.checking + depth * self.drafting)
            if speed > best_speed:
                best = depth
                best_speed = speed
        return best

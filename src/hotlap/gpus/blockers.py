"""Who is on a card, in words."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from hotlap.gpus import processes
from hotlap.gpus.nvml import Card
from hotlap.gpus.processes import Owner, user_name
from hotlap.gpus.queue import Entry
from hotlap.gpus.scene import Scene
from hotlap.gpus.text import duration, plain, size


@dataclass(frozen=True)
class Blocker:
    who: str  # stays the same while the same thing is in the way
    figures: str = ""  # memory and age, which keep changing

    def __str__(self) -> str:
        return f"{self.who} [{self.figures}]" if self.figures else self.who


def blockers(
    card: Card, scene: Scene, max_used: int, owner: Callable[[int], Owner | None] = processes.owner
) -> list[Blocker]:
    """Empty for a free card."""
    if card.problem:
        return [Blocker(f"skipped: {card.problem}")]
    if sharers := scene.sharers.get(card.uuid):
        room = size(scene.room[card.uuid])
        return [Blocker(f"shared by {', '.join(map(requester, sharers))}", f"room for {room}")]
    if job := scene.jobs.get(card.uuid):
        # From here, a job that has ended looks the same as one in another container.
        keeper = " or a leftover child of it" if job.leftover else ""
        return [Blocker(f"reserved by {requester(job)}{keeper}", f"{size(card.used)}, {_age(job.record.since)}")]
    if waiter := scene.holds.get(card.uuid):
        return [Blocker(f"held for {requester(waiter)}")]
    if card.processes:
        return [_process(pid, memory, owner(pid)) for pid, memory in sorted(card.processes.items())]
    if card.uuid in scene.locked:
        return [Blocker("reserved through hotlap, by a request that left no readable record")]
    return [] if card.idle(max_used) else [Blocker("memory in use by no visible process", size(card.used))]


def requester(entry: Entry) -> str:
    return f"{user_name(entry.uid)} (pid {entry.record.pid}: {plain(entry.record.command, 60)})"


def _process(pid: int, memory: int | None, owner: Owner | None) -> Blocker:
    amount = "memory unknown" if memory is None else size(memory)
    if owner is None:
        return Blocker(f"used by pid {pid}, which is not visible from here", amount)
    return Blocker(f"used by {owner.user} (pid {pid}: {plain(owner.command, 60)})", f"{amount}, {_age(owner.since)}")


def _age(since: float) -> str:
    return f"for {duration(time.time() - since)}"

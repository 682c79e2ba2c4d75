"""One look at the machine: the driver's view and the queue's, side by side."""

from dataclasses import dataclass

from hotlap.gpus.keeper import keepers
from hotlap.gpus.nvml import Card, Driver
from hotlap.gpus.queue import Entry, Queue
from hotlap.gpus.record import Phase


@dataclass(frozen=True)
class Scene:
    cards: list[Card]
    waiters: list[Entry]  # first come first
    jobs: dict[str, Entry]  # by the UUID of each card reserved
    holds: dict[str, Entry]  # by the UUID of each card held
    locked: frozenset[str] = frozenset()  # by a request that has no readable record


def look(driver: Driver, queue: Queue) -> Scene:
    return survey(driver, queue, queue.entries(), thorough=True)


def survey(driver: Driver, queue: Queue, entries: list[Entry], thorough: bool) -> Scene:
    """If `thorough`, it also searches the machine's processes for jobs whose entries were deleted."""
    cards = driver.cards()
    waiters = [entry for entry in entries if entry.record.phase is not Phase.RUNNING]
    # Where two jobs name one card (`--device cuda:N` does not wait), the first is its owner.
    jobs = {uuid: job for job in reversed(entries) if job.record.phase is Phase.RUNNING for uuid in job.record.cards}
    holds = {uuid: waiter for waiter in waiters if not waiter.suspended for uuid in waiter.record.cards}
    claimed = jobs | holds
    unclaimed = [card.uuid for card in cards if not (card.problem or card.clients or card.uuid in claimed)]
    locked = set(filter(queue.folder.is_locked, unclaimed))
    if thorough:
        names = {entry.name for entry in entries}
        locked.update(uuid for name, uuids in keepers(queue).items() if name not in names for uuid in uuids)
    return Scene(cards, waiters, jobs, holds, frozenset(locked))


def is_orphaned(queue: Queue) -> bool:
    """Whether the job whose cards this queue shares out has ended."""
    if queue.outer is None:
        return False
    outer, job = queue.outer
    return (outer.entry(job.name) is None and job.name not in keepers(outer)) or is_orphaned(outer)

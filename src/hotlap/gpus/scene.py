"""One look at the machine: the driver's view and the queue's, side by side."""

from dataclasses import dataclass, field

from hotlap.gpus import sharing
from hotlap.gpus.keeper import keepers
from hotlap.gpus.nvml import Card, Driver
from hotlap.gpus.queue import Entry, Queue
from hotlap.gpus.record import Phase, Record


@dataclass(frozen=True)
class Scene:
    cards: list[Card]
    waiters: list[Entry]  # first come first
    jobs: dict[str, Entry]  # by the UUID of each card reserved
    holds: dict[str, Entry]  # by the UUID of each card held
    locked: frozenset[str] = frozenset()  # by a request that has no readable record
    sharers: dict[str, list[Entry]] = field(default_factory=dict)  # all the jobs on each card that has a shared one
    room: dict[str, int] = field(default_factory=dict)  # what one more job may declare on each of those cards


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
    running = [entry for entry in entries if entry.record.phase is Phase.RUNNING]
    shared = {uuid for job in running if job.record.memory for uuid in job.record.cards}
    sharers = {uuid: [job for job in running if uuid in job.record.cards] for uuid in shared}
    room = {card.uuid: sharing.room(card, sharers[card.uuid]) for card in cards if card.uuid in shared}
    return Scene(cards, waiters, jobs, holds, frozenset(locked), sharers, room)


def admits(scene: Scene, card: Card, name: str, record: Record) -> bool:
    """The last word on a share of a card, once its request has said that it is ready and then looked.

    Of two requests that do so at the same time, at least one sees the other, and counts it as running.
    """
    running = scene.sharers.get(card.uuid, [])
    rivals = [
        waiter
        for waiter in scene.waiters
        if waiter.name != name and waiter.record.phase is Phase.READY
        if waiter.record.memory and card.uuid in waiter.record.cards
    ]
    if card.uuid in scene.locked or not (running or (card.idle(record.max_used) and card.uuid not in scene.jobs)):
        return False
    free = sharing.room(card, running + rivals) if running or rivals else card.total - card.used
    return record.memory <= free


def is_orphaned(queue: Queue) -> bool:
    """Whether the job whose cards this queue shares out has ended."""
    if queue.outer is None:
        return False
    outer, job = queue.outer
    return (outer.entry(job.name) is None and job.name not in keepers(outer)) or is_orphaned(outer)

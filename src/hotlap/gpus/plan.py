"""Who gets which card.

Every waiter works this out for itself from the same scene, takes only its own share, and gives up
what falls outside it. Cards therefore always move towards the head of the queue: no deadlock.
A request that can't start closes the shared cards that it could use to all later ones, so that they drain for it.
"""

from collections.abc import Callable

from hotlap.gpus.nvml import Card
from hotlap.gpus.queue import Entry
from hotlap.gpus.record import Phase, Record
from hotlap.gpus.scene import Scene

Distance = Callable[[int, int], int]


def allot(scene: Scene, distance: Distance) -> dict[str, list[Card]]:
    """The cards due to each waiter, by its entry's name. One that is due none is left out."""
    pool = [
        card
        for card in scene.cards
        if not (card.problem or card.uuid in scene.jobs or card.uuid in scene.locked)
        and (card.uuid in scene.holds or not card.clients)
    ]
    shared = [card for card in scene.cards if scene.room.get(card.uuid) and card.uuid not in scene.locked]
    # What a paused waiter let go is for requests that can start; another partial hold would idle it again.
    lent: set[str] = set()
    due = {}
    for waiter in sorted(scene.waiters, key=lambda waiter: waiter.record.phase is not Phase.READY):
        record = waiter.record
        if not pool and not shared:
            break
        if waiter.suspended:
            continue
        wanted = record.cards if record.phase is Phase.READY else record.eligible
        empty = [card for card in pool if card.uuid in wanted and (card.uuid in scene.holds or _suits(card, record))]
        roomy = [card for card in shared if card.uuid in wanted and 0 < record.memory <= scene.room[card.uuid]]
        share = sorted(roomy, key=lambda card: scene.room[card.uuid])[: record.count]  # the fullest, to spare others
        if len(share) + len(empty) >= record.count:
            share += _closest(empty, record.count - len(share), waiter, scene, distance)
        elif record.phase is Phase.PAUSED:
            lent.update(card.uuid for card in empty)
            continue
        else:
            share += [card for card in empty if card.uuid not in lent]
            shared = [card for card in shared if card.uuid not in wanted]
        if share:
            due[waiter.name] = sorted(share, key=lambda card: card.index)
            pool = [card for card in pool if card not in share]
            shared = [card for card in shared if card not in share]
    return due


def _suits(card: Card, record: Record) -> bool:
    return card.idle(record.max_used) and record.memory <= card.total - card.used


def _closest(cards: list[Card], count: int, waiter: Entry, scene: Scene, distance: Distance) -> list[Card]:
    """Grow a set from each card by its nearest neighbours and keep the best: all subsets would be too many."""
    if count in (0, len(cards)):
        return cards[:count]
    own = {card.index for card in cards if card.uuid in waiter.record.cards}
    others = {card.index for card in cards if card.uuid in scene.holds} - own

    def cost(indices: list[int]) -> tuple[int, int, int, list[int]]:
        spread = sum(distance(one, other) for one in indices for other in indices if one < other)
        return len(others.intersection(indices)), spread, -len(own.intersection(indices)), sorted(indices)

    def grow(indices: list[int]) -> list[int]:
        while len(indices) < count:
            indices = min(([*indices, card.index] for card in cards if card.index not in indices), key=cost)
        return indices

    best = min((grow([card.index]) for card in cards), key=cost)
    return [card for card in cards if card.index in best]

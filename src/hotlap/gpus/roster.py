"""A waiter's memory of the queue, so that a look costs the same however many others wait."""

from collections import deque
from collections.abc import Iterable

from hotlap.gpus.queue import Entry, Queue, in_order

_HEAD = 2  # waiters at the head of the queue, who are the next to change
_IN_TURN = 2  # of the others, at each look


class Roster:
    """What it remembers may be out of date. That can delay a waiter, who reads everything before taking a card."""

    def __init__(self, queue: Queue) -> None:
        self.fresh: set[str] = set()  # the names read in this look
        self._queue = queue
        self._known: dict[str, Entry] = {}
        self._turns: deque[str] = deque()

    def read_all(self) -> list[Entry]:
        self._known = {entry.name: entry for entry in self._queue.entries()}
        self.fresh = set(self._known)
        return list(self._known.values())

    def read_some(self) -> list[Entry]:
        """Begin a look with the newcomers, those that have cards, the head, and a few others in turn."""
        names = self._queue.names()
        if not self._turns:
            self._turns.extend(self._known)
        in_turn = [self._turns.popleft() for _ in range(min(_IN_TURN, len(self._turns)))]
        having = [name for name, entry in self._known.items() if entry.record.cards]
        head = [name for name, entry in self._known.items() if not entry.record.cards][:_HEAD]
        self.fresh = set()
        return self.read({*names.symmetric_difference(self._known), *having, *head, *in_turn})

    def read(self, names: Iterable[str]) -> list[Entry]:
        """All entries, first come first, with these up to date."""
        arrivals = False
        for name in names:
            self.fresh.add(name)
            if entry := self._queue.entry(name):
                arrivals |= name not in self._known
                self._known[name] = entry
            else:
                self._known.pop(name, None)
        if arrivals:
            self._known = {entry.name: entry for entry in in_order(self._known.values())}
        return list(self._known.values())

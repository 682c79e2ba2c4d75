"""Waiting in the queue: hold each card as it falls due, then swap the holds for a reservation."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile

from hotlap.errors import HotlapError
from hotlap.gpus import processes
from hotlap.gpus.blockers import Blocker, blockers, requester
from hotlap.gpus.folder import PassingFault
from hotlap.gpus.hold import Hold
from hotlap.gpus.nvml import Card, Driver, is_renumbered
from hotlap.gpus.plan import allot
from hotlap.gpus.progress import Progress, obstacles, say
from hotlap.gpus.queue import Queue, Ticket, nearest_queue
from hotlap.gpus.record import Phase
from hotlap.gpus.request import ORDER, VISIBLE, Request, eligible, visible
from hotlap.gpus.roster import Roster
from hotlap.gpus.scene import Scene, admits, is_orphaned, survey
from hotlap.gpus.text import counted, duration, named, size

_LONGEST_PAUSE = 600.0  # after max_hold
_RETRY = 30.0  # after a hold failed on a card that looks free
_DRAIN = 5.0  # for the driver to take back a hold's memory


def check_request(request: Request) -> None:
    """Raise if the request can never be met."""
    with nearest_queue() as queue:
        _usable(request, queue, _cards())


@contextmanager
def join(request: Request, command: str) -> Iterator[Ticket]:
    """Take a place in the queue, or fail at once if the request can never be met."""
    cards = _cards()
    with nearest_queue() as queue:
        uuids = _usable(request, queue, cards)
        for card in visible(cards):
            if card.problem:
                say(f"skipping GPU {card.index}: {card.problem}")
        with queue.join(command, request.count, uuids, request.max_used, request.interval, request.memory) as ticket:
            yield ticket


def _cards() -> list[Card]:
    with Driver() as driver:
        return driver.cards()


def _usable(request: Request, queue: Queue, cards: list[Card]) -> tuple[str, ...]:
    return tuple(card.uuid for card in eligible(request, cards, queue.job.record.cards if queue.job else None))


def wait(request: Request, ticket: Ticket, redraw: bool = True) -> tuple[list[int], dict[str, str]]:
    """Return once the cards are reserved and empty: their indices, and the variables that point a job at them."""
    with Driver() as driver, Progress(redraw) as progress:
        cards = _Waiter(request, ticket, driver, progress).run()
        indices = [card.index for card in cards]
        shifted = is_renumbered(driver.cards(), max(indices))
        why = " (named by UUID, since a lost or MIG card makes indices unsafe)" if shifted and not request.uuids else ""
        part = f"{size(request.memory)} of " if request.memory else ""
        progress.note(f"reserved {part}{named(indices)}{why}")
    names = [card.uuid if request.uuids or shifted else str(card.index) for card in cards]
    return indices, {VISIBLE: ",".join(names), ORDER: "PCI_BUS_ID", **ticket.environment()}


class _Waiter:
    def __init__(self, request: Request, ticket: Ticket, driver: Driver, progress: Progress) -> None:
        self.request = request
        self.ticket = ticket
        self.driver = driver
        self.progress = progress
        self.roster = Roster(ticket.queue)
        self.unexplained: set[int | str] = set()  # processes and locks on cards that no entry accounts for
        self.shared: set[str] = set()  # cards with jobs that may be joined, and so can't be held
        self.holds: dict[str, Hold] = {}
        self.owners: dict[int, processes.Owner | None] = {}
        # Moments on the monotonic clock.
        self.retry_at: dict[str, float] = {}  # by the UUID of each card that could not be held
        self.give_up_at = math.inf if request.timeout is None else time.monotonic() + request.timeout
        self.let_go_at = math.inf  # set while it has part of its set
        self.start_at = math.inf  # set while it has all of it
        self.resume_at = 0.0

    def run(self) -> list[Card]:
        told = None
        try:
            while True:
                try:
                    if share := self._take_turn():
                        return share
                    told = None
                except PassingFault as fault:
                    if time.monotonic() >= self.give_up_at:
                        raise
                    self.ticket.unlock()
                    if told != str(fault):
                        told = str(fault)
                        self.progress.note(f"warning: {fault}; keeping the place in the queue")
                self._sleep()
        finally:
            self._release(list(self.holds))

    def _take_turn(self) -> list[Card]:
        """The cards, once they are reserved."""
        if is_orphaned(self.ticket.queue):
            raise HotlapError("the job whose GPUs this request was waiting for has ended: ask again")
        if self.ticket.restore():
            self._release(list(self.holds))  # their locks went with the folder
            self._publish()
        self._review_holds()
        scene, due = self._look()
        while self._yield_to_intruders(scene):
            scene, due = self._look()
        share = due.get(self.ticket.name, [])
        self._release([uuid for uuid in self.holds if all(card.uuid != uuid for card in share)])
        if self._advance(share):
            return share
        self._report(scene, due)
        return []

    def _look(self) -> tuple[Scene, dict[str, list[Card]]]:
        """The scene and who is due what, from as few entries as will do."""
        own = self.ticket.name
        self.roster.read_some()
        stale = {own}
        while stale:
            scene = survey(self.driver, self.ticket.queue, self.roster.read(stale), thorough=False)
            due = allot(scene, self.driver.distance)
            ahead = takewhile(lambda waiter: waiter.name != own, scene.waiters if own in due else [])
            stale = {*due, *(waiter.name for waiter in ahead)} - self.roster.fresh
        self.shared = set(scene.sharers)
        if self._would_take(due.get(own, [])) or not _unexplained(scene) <= self.unexplained:
            scene = survey(self.driver, self.ticket.queue, self.roster.read_all(), thorough=True)
            due = allot(scene, self.driver.distance)
            self.shared = set(scene.sharers)
        self.unexplained = _unexplained(scene)
        return scene, due

    def _would_take(self, share: list[Card]) -> bool:
        is_time = not self.request.otime or time.monotonic() >= self.start_at
        return not self._has(share) or (len(share) == self.request.count and is_time)

    def _advance(self, share: list[Card]) -> bool:
        """Act on this look's share. True once it is reserved."""
        request, now = self.request, time.monotonic()
        complete = len(share) == request.count and all(
            card.uuid in self.holds or card.uuid in self.shared or card.idle(request.max_used) for card in share
        )
        if not complete:
            self.start_at = math.inf
        elif not request.otime or now >= self.start_at:
            return self._reserve(share)
        elif self.start_at < math.inf:
            return False

        self.let_go_at = min(self.let_go_at, now + request.max_hold) if share and not complete else math.inf
        if now >= self.let_go_at:
            self._pause(share)
            return False
        for card in share:
            self._hold(card)
        if complete and self._has(share) and all(hold.settled for hold in self.holds.values()):
            self.start_at = now + request.otime
            self.ticket.publish(phase=Phase.READY, cards=tuple(card.uuid for card in share))
        else:
            self._publish()
        return False

    def _has(self, share: list[Card]) -> bool:
        return {card.uuid for card in share} <= {*self.holds, *self.retry_at, *self.shared}

    def _hold(self, card: Card) -> None:
        if card.uuid in self.holds or card.uuid in self.shared or time.monotonic() < self.retry_at.get(card.uuid, 0):
            return
        lock = self.ticket.queue.folder.lock(card.uuid)
        if lock is None:
            return
        try:
            card = self.driver.card(card.index)
            if card.idle(self.request.max_used):
                # Said first, or the others would take the holder for a stranger.
                self.ticket.publish(cards=tuple(dict.fromkeys([*self.ticket.record.cards, card.uuid])))
                self.holds[card.uuid] = Hold(card, lock)
        finally:
            os.close(lock)

    def _reserve(self, share: list[Card]) -> bool:
        uuids = [card.uuid for card in share]
        self.ticket.publish(phase=Phase.READY, cards=tuple(uuids))  # keeps the cards between hold and lock
        draining = [card for card in share if card.uuid in self.holds]
        self._release(list(self.holds))
        deadline = time.monotonic() + _DRAIN
        while not self._are_idle(draining) and time.monotonic() < deadline:
            time.sleep(0.02)
        if all(map(self.ticket.lock, uuids)) and self._may_have(share):
            self.ticket.start(uuids)
            return True
        self.ticket.unlock()
        self._publish()
        return False

    def _may_have(self, cards: list[Card]) -> bool:
        if not self.request.memory:
            return self._are_idle(cards)
        scene = survey(self.driver, self.ticket.queue, self.roster.read_all(), thorough=True)
        return all(admits(scene, scene.cards[card.index], self.ticket.name, self.ticket.record) for card in cards)

    def _are_idle(self, cards: list[Card]) -> bool:
        return all(self.driver.card(card.index).idle(self.request.max_used) for card in cards)

    def _pause(self, share: list[Card]) -> None:
        pause = min(self.request.max_hold, _LONGEST_PAUSE)
        self._release(list(self.holds))
        self.let_go_at, self.resume_at = math.inf, time.monotonic() + pause
        self._publish()
        self.progress.note(
            f"released {named([card.index for card in share])} after {duration(self.request.max_hold)} with an "
            f"incomplete set; keeping the place in the queue, and holding again in {duration(pause)}"
        )

    def _review_holds(self) -> None:
        ended = [uuid for uuid, hold in self.holds.items() if hold.has_ended()]
        for uuid in ended:
            hold = self.holds[uuid]
            if hold.settled:
                self.let_go_at = math.inf  # it let go for a suspension, which does not count as holding
            elif self._are_idle([hold.card]):
                if uuid not in self.retry_at:
                    self.progress.note(
                        f"warning: can't hold GPU {hold.card.index} ({hold.failure}); only the queue keeps it"
                    )
                self.retry_at[uuid] = time.monotonic() + _RETRY
        if ended:
            self._release(ended)
            self._publish()

    def _yield_to_intruders(self, scene: Scene) -> bool:
        lost = [
            card
            for card in scene.cards
            if card.uuid in self.holds and not card.problem
            if self.holds[card.uuid].is_intruded(card, self.request.max_used)
        ]
        if lost:
            self._release([card.uuid for card in lost])
            self._publish()
            self.progress.note(f"let go of {named([card.index for card in lost])}: someone else started there")
        return bool(lost)

    def _release(self, uuids: list[str]) -> None:
        for uuid in uuids:
            self.holds[uuid].end()  # all at once, since each takes the driver a moment
        for uuid in uuids:
            self.holds.pop(uuid).release()

    def _publish(self) -> None:
        """Tell the others that this request is not ready, and what it holds."""
        self.start_at = math.inf
        phase = Phase.PAUSED if time.monotonic() < self.resume_at else Phase.WAITING
        self.ticket.publish(phase=phase, cards=tuple(self.holds))

    def _report(self, scene: Scene, due: dict[str, list[Card]]) -> None:
        names = [waiter.name for waiter in scene.waiters]
        if self.ticket.name not in names:
            raise PassingFault(f"this request can't be read in {self.ticket.queue.folder.path}")
        in_the_way = self._in_the_way(scene, due)
        share = due.get(self.ticket.name, [])
        is_starting = self.request.otime and len(share) == self.request.count and self._has(share)
        if time.monotonic() >= self.give_up_at and not is_starting:
            raise HotlapError(
                f"timed out after {duration(self.request.timeout or 0)} of waiting for {counted(self.request.count)}: "
                + ("; ".join(obstacles(in_the_way)) or "another request was taking them")
            )
        if not all(hold.settled for hold in self.holds.values()):
            return  # whatever was said now would be out of date in a moment
        held = [hold.card.index for hold in self.holds.values()]
        holding = f"holding {named(held) if held else 'none'}"
        if self.ticket.record.phase is Phase.READY:
            self.progress.show(f"{holding}; starting after {duration(self.request.otime)}", {})
        else:
            place = f"place {names.index(self.ticket.name) + 1} in the queue"
            holding += " (paused)" if self.ticket.record.phase is Phase.PAUSED else ""
            self.progress.show(f"waiting for {counted(self.request.count)}, {place}, {holding}", in_the_way)

    def _in_the_way(self, scene: Scene, due: dict[str, list[Card]]) -> dict[int, list[Blocker]]:
        pids = _strangers(scene)
        self.owners = {pid: self.owners[pid] if pid in self.owners else processes.owner(pid) for pid in pids}
        heirs = {card.uuid: waiter for waiter in scene.waiters if waiter.name in due for card in due[waiter.name]}
        found = {}
        for card in scene.cards:
            heir = heirs.get(card.uuid)
            if card.uuid not in self.ticket.record.eligible or (heir and heir.name == self.ticket.name):
                continue
            if heir and card.uuid not in scene.sharers:
                found[card.index] = [Blocker(f"held for {requester(heir)}")]
            else:
                found[card.index] = blockers(card, scene, self.request.max_used, self.owners.get)
        return found

    def _sleep(self) -> None:
        self.ticket.touch()
        now = time.monotonic()
        settling = any(not hold.settled for hold in self.holds.values())
        moments = (self.give_up_at, self.let_go_at, self.start_at, self.resume_at, now + 0.05 * settling)
        time.sleep(min([self.request.interval, *(moment - now for moment in moments if moment > now)]))


def _strangers(scene: Scene) -> set[int]:
    claimed = scene.jobs | scene.holds
    return {pid for card in scene.cards if card.uuid not in claimed for pid in card.processes}


def _unexplained(scene: Scene) -> set[int | str]:
    return {*_strangers(scene), *scene.locked}

"""The machine's state as JSON data: what `hotlap status --json` prints, and what its tables are drawn from."""

import time
from typing import Any

from hotlap.gpus import keeper, processes, sharing
from hotlap.gpus.family import Family, vitals
from hotlap.gpus.folder import state_folder
from hotlap.gpus.nvml import Card, Driver
from hotlap.gpus.queue import Entry, Queue
from hotlap.gpus.request import Request
from hotlap.gpus.scene import Scene, look
from hotlap.gpus.text import plain

VERSION = 1


def report(driver: Driver) -> dict[str, Any]:
    with state_folder() as folder:
        scene = look(driver, Queue(folder))
    keepers = {job.name: _leftovers(job) for job in set(scene.jobs.values()) if job.leftover}
    return {
        "version": VERSION,
        "gpus": [_card(card, driver.load(card.index), scene, keepers) for card in scene.cards],
        "queue": [_waiter(place, waiter, scene) for place, waiter in enumerate(scene.waiters, 1)],
    }


def _leftovers(job: Entry) -> list[int]:
    members = Family(job.record.pid, job.record.born, job.name).members()
    found = [*members, *map(vitals, processes.having_open(job.name))]
    return sorted({process.pid for process in found if process and process.name != keeper.NAME})


def _card(card: Card, load: int | None, scene: Scene, keepers: dict[str, list[int]]) -> dict[str, Any]:
    job, waiter = scene.jobs.get(card.uuid), scene.holds.get(card.uuid)
    if card.problem:
        state = "skipped"
    elif job or card.uuid in scene.locked:
        state = "reserved"
    elif waiter:
        state = "held"
    else:
        state = "free" if card.idle(Request().max_used) else "busy"
    reservation = None
    if job:
        children = [_process(pid) for pid in keepers.get(job.name, [])]
        reservation = _request(job) | {"leftover": job.leftover, "kept_by": children}
    sharers = scene.sharers.get(card.uuid, [])
    jobs = sharers or ([job] if job else [])
    return {
        "index": card.index,
        "uuid": card.uuid or None,
        "name": card.name or None,
        "state": state,
        "problem": card.problem,
        "memory_total": None if card.problem else card.total,
        "memory_used": None if card.problem else card.used,
        "load": load,
        "processes": [_on_card(pid, memory, jobs) for pid, memory in sorted(card.processes.items())],
        "reservation": reservation,
        "shares": _shares(card, sharers),
        "held_for": _request(waiter) if waiter else None,
    }


def _on_card(pid: int, memory: int | None, jobs: list[Entry]) -> dict[str, Any]:
    job = sharing.owner(pid, jobs)
    return _process(pid) | {"memory": memory, "job": job.record.pid if job else None}


def _shares(card: Card, jobs: list[Entry]) -> list[dict[str, Any]]:
    used = sharing.usage(card, jobs)
    shares = []
    for job in jobs:
        declared = job.record.memory or None  # `--device cuda:N` lands on a card without declaring anything
        over = used[job.name] > declared if declared and job.name in used else None
        shares.append(_request(job) | {"memory": declared, "memory_used": used.get(job.name), "over": over})
    return shares


def _waiter(place: int, waiter: Entry, scene: Scene) -> dict[str, Any]:
    return {
        "place": place,
        **_request(waiter),
        "state": "suspended" if waiter.suspended else waiter.record.phase.value,
        "n": waiter.record.count,
        "memory": waiter.record.memory or None,
        "eligible": [card.index for card in scene.cards if card.uuid in waiter.record.eligible],
        "holds": [card.index for card in scene.cards if scene.holds.get(card.uuid) is waiter],
    }


def _request(entry: Entry) -> dict[str, Any]:
    record = entry.record
    user = processes.user_name(entry.uid)
    return {"pid": record.pid, "user": user, "command": plain(record.command), "seconds": _age(record.since)}


def _process(pid: int) -> dict[str, Any]:
    owner = processes.owner(pid)
    if owner is None:
        return {"pid": pid, "user": None, "command": None, "seconds": None}
    return {"pid": pid, "user": owner.user, "command": owner.command, "seconds": _age(owner.since)}


def _age(since: float) -> int:
    return max(0, int(time.time() - since))

"""The sums for a card that several jobs share, each having declared how much memory it needs."""

from hotlap.gpus.family import Family, Vitals, vitals
from hotlap.gpus.nvml import CONTEXT, Card
from hotlap.gpus.queue import Entry


def room(card: Card, jobs: list[Entry]) -> int:
    """The most that one more job may declare. Each counts for its declared need and a CUDA context, or its real use."""
    if card.problem or card.exclusive or not all(job.record.memory for job in jobs):
        return 0
    used = usage(card, jobs)
    seen = sum(max(job.record.memory + CONTEXT, used[job.name]) for job in jobs if job.name in used)
    unseen = sum(job.record.memory + CONTEXT for job in jobs if job.name not in used)
    # In a container the driver's pids mean nothing, or all mean the first process. Such memory may be an unseen job's.
    strangers = sum(
        amount or 0 for pid, amount in card.processes.items() if pid > 1 and vitals(pid) and owner(pid, jobs) is None
    )
    others = card.graphics + strangers
    unowned = card.used - others - sum(used.values())
    return max(0, card.total - seen - others - max(unseen, unowned) - CONTEXT)


def usage(card: Card, jobs: list[Entry]) -> dict[str, int]:
    """Bytes by entry's name, for the jobs that have a process known to be on the card."""
    used: dict[str, int] = {}
    for pid, amount in card.processes.items():
        if amount is not None and (job := owner(pid, jobs)):
            used[job.name] = used.get(job.name, 0) + amount
    return used


def owner(pid: int, jobs: list[Entry]) -> Entry | None:
    process: Vitals | None = vitals(pid)
    while process:
        for job in jobs:
            if Family(job.record.pid, job.record.born, job.name).has(process):
                return job
        process = vitals(process.parent)
    return None

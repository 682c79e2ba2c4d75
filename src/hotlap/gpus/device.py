"""How hotlap's own commands get the GPU that `--device` means."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress

from hotlap.errors import HotlapError
from hotlap.gpus import cuda
from hotlap.gpus.allocation import allocated, allocation, pointing_at
from hotlap.gpus.blockers import blockers
from hotlap.gpus.claim import claim, own_command
from hotlap.gpus.family import RESERVATION
from hotlap.gpus.keeper import kept
from hotlap.gpus.nvml import Card, Driver, NoDriver, is_renumbered
from hotlap.gpus.progress import say
from hotlap.gpus.queue import nearest_queue
from hotlap.gpus.request import ORDER, VISIBLE, Request, visible
from hotlap.gpus.scene import look
from hotlap.gpus.text import GIB, counted, parse_device, size

_DESKTOP = 4 * GIB  # what a desktop, Windows or an MPS server may keep on a card without being listed


@contextmanager
def reserve_device(
    device: str | None, *, before_waiting: Callable[[], object] | None = None, own: bool = False
) -> Iterator[None]:
    """Enter before CUDA is initialised. Afterwards `device` means what it says, here and in child processes.

    None and "cuda" wait for one free GPU, which becomes `cuda:0`. "cuda:N" takes that card at once.
    `before_waiting` is called if no GPU is free. With `own`, a job that has several GPUs shares one out.
    """
    with _reservation(device, before_waiting, own):
        yield


@contextmanager
def _one_free(before_waiting: Callable[[], object] | None) -> Iterator[None]:
    """Prefers an empty card. Memory that no process owns may never be given back, so a little is put up with."""
    with ExitStack() as stack:
        for max_used in (Request().max_used, _DESKTOP):
            with suppress(HotlapError):
                (index,) = stack.enter_context(claim(timeout=0, max_used=max_used))
                break
        else:
            if before_waiting:
                before_waiting()
            say("no GPU is free; --device cuda:N would use one at once")
            (index,) = stack.enter_context(claim(max_used=_DESKTOP))
        with Driver() as driver:
            card = driver.card(index)
        if not card.problem and not card.idle(Request().max_used):
            say(f"warning: GPU {index} has {size(card.used)} in use by no listed process, so timings may suffer")
        yield


def _reservation(
    device: str | None, before_waiting: Callable[[], object] | None, own: bool
) -> AbstractContextManager[object]:
    if device and not device.startswith("cuda"):
        return nullcontext()
    index = parse_device(device)
    try:
        with Driver() as driver:
            machine = driver.cards()
    except NoDriver:
        return nullcontext()
    if (names := allocated(1) if device else allocation()) is not None:
        if not names and VISIBLE not in os.environ:
            say("Slurm gave this job no GPU, so it uses the CPU: ask Slurm for --gres=gpu:1")
        return nullcontext() if VISIBLE in os.environ else cuda.exported(pointing_at(names))
    cards = visible(machine)
    if not cards or (_was_given() and not own):
        return nullcontext()
    if index is not None:
        return _take(_named(index, cards, machine))
    if all(card.problem for card in cards):
        return _take(cards[0])  # waiting would never end
    return _one_free(before_waiting)


def _named(index: int, cards: list[Card], machine: list[Card]) -> Card:
    if index >= len(cards):
        raise HotlapError(
            f"--device cuda:{index}: with {counted(len(cards))} visible, the last is cuda:{len(cards) - 1}"
        )
    card = cards[index]
    by_uuid = os.environ.get(VISIBLE, "").startswith("GPU-")
    if not (by_uuid or card.problem) and is_renumbered(machine, card.index):
        raise HotlapError(
            f"--device cuda:{index}: beside a lost or MIG card, CUDA may give that number to another GPU: "
            f"set {VISIBLE}={card.uuid} and use cuda:0"
        )
    return card


def _was_given() -> bool:
    if RESERVATION not in os.environ:
        return False
    with nearest_queue() as queue:
        return queue.job is not None


@contextmanager
def _take(card: Card) -> Iterator[None]:
    """Use a card without waiting, and tell the queue, so that it is not handed out meanwhile."""
    defaults = Request()
    with nearest_queue() as queue:
        with Driver() as driver:
            scene = look(driver, queue)
        if card.problem:
            say(f"warning: can't tell whether GPU {card.index} is free: {card.problem}")
        elif found := blockers(scene.cards[card.index], scene, defaults.max_used):
            say(f"warning: GPU {card.index} is in use, so timings will suffer: {'; '.join(map(str, found))}")
        with queue.join(own_command(), 1, (), defaults.max_used, defaults.interval) as ticket:
            if card.uuid:
                ticket.start([card.uuid])
                ticket.lock(card.uuid)
            with kept(ticket), cuda.exported({ORDER: "PCI_BUS_ID", **ticket.environment()}):
                yield

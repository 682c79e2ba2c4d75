"""How hotlap's own commands get the GPU that `--device` means."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

from hotlap.errors import HotlapError
from hotlap.gpus import cuda, slurm
from hotlap.gpus.blockers import blockers
from hotlap.gpus.claim import claim, own_command
from hotlap.gpus.nvml import Card, Driver, NoDriver
from hotlap.gpus.progress import say
from hotlap.gpus.queue import RESERVATION, nearest_queue
from hotlap.gpus.request import ORDER, Request, visible
from hotlap.gpus.scene import look
from hotlap.gpus.text import counted, parse_device


@contextmanager
def reserve_device(
    device: str | None, *, before_waiting: Callable[[], object] | None = None, own: bool = False
) -> Iterator[None]:
    """Enter before CUDA is initialised. Afterwards `device` means what it says, here and in child processes.

    None and "cuda" wait for one free GPU, which becomes `cuda:0`. "cuda:N" takes that card at once.
    `before_waiting` is called if no GPU is free. With `own`, a job that has several GPUs shares one out.
    """
    with _reservation(device or "cuda", before_waiting, own):
        yield


@contextmanager
def _one_free(before_waiting: Callable[[], object] | None) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            stack.enter_context(claim(timeout=0 if before_waiting else None))
        except HotlapError:
            if before_waiting is None:
                raise
            before_waiting()
            stack.enter_context(claim())
        yield


def _reservation(device: str, before_waiting: Callable[[], object] | None, own: bool) -> AbstractContextManager[object]:
    if not device.startswith("cuda"):
        return nullcontext()
    index = parse_device(device)
    try:
        with Driver() as driver:
            cards = visible(driver.cards())
    except NoDriver:
        return nullcontext()
    if not cards or (_was_given() and not own):
        return nullcontext()
    if index is not None:
        if index >= len(cards):
            raise HotlapError(
                f"--device {device}: with {counted(len(cards))} visible, the last is cuda:{len(cards) - 1}"
            )
        return _take(cards[index])
    if all(card.problem for card in cards):
        return _take(cards[0])  # waiting would never end
    return _one_free(before_waiting)


def _was_given() -> bool:
    if slurm.allocation():
        return True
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
            with cuda.exported({ORDER: "PCI_BUS_ID", **ticket.environment()}):
                yield

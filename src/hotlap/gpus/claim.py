"""`hotlap.claim`: what `hotlap grab` does, inside a program."""

import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hotlap.errors import HotlapError
from hotlap.gpus import cuda
from hotlap.gpus.allocation import allocated, pointing_at
from hotlap.gpus.keeper import kept
from hotlap.gpus.request import parse_request
from hotlap.gpus.waiter import join, wait

_claims: dict[int, object] = {}  # by pid, since a forked child may make its own


@contextmanager
def claim(
    n: int = 1,
    *,
    gpus: Iterable[int | str] | str | None = None,
    min_memory: int | str | None = None,
    max_used: int | str = "100MiB",
    timeout: float | str | None = None,
    interval: float | str = 0.5,
    max_hold: float | str = "1h",
    uuids: bool = False,
) -> Iterator[list[int]]:
    """Wait for `n` free GPUs in the machine's queue, and keep them reserved until the block ends.

    Yields their indices as nvidia-smi shows them. Inside the block `CUDA_VISIBLE_DEVICES` names them,
    so the program knows them as `cuda:0` to `cuda:{n-1}`. Enter it before anything initialises CUDA.

    Args:
        n: How many GPUs.
        gpus: Choose only among these indices or UUIDs.
        min_memory: Choose only cards with this much memory: bytes, or text like "40GB".
        max_used: A card is busy once this much of its memory is in use.
        timeout: Give up after this long: seconds, or text like "10m".
        interval: Time between looks.
        max_hold: Release an incomplete set for a while after holding it this long.
        uuids: Put UUIDs in `CUDA_VISIBLE_DEVICES`, not indices.

    Raises:
        HotlapError: CUDA is already initialised, this process has another claim open, the request can
            never be met, or the time ran out.
    """
    request = parse_request(
        "",
        n=n,
        gpus=gpus,
        min_memory=min_memory,
        max_used=max_used,
        timeout=timeout,
        interval=interval,
        max_hold=max_hold,
        uuids=uuids,
    )
    if cuda.is_initialised():
        raise HotlapError(
            "CUDA was initialised before hotlap.claim(), so this process can no longer be pointed at other GPUs: "
            "claim before the first CUDA call (torch.cuda.is_available() is one), or start it with `hotlap grab`"
        )
    if names := allocated(n):
        with _only_claim(), cuda.exported(pointing_at(names[:n])):
            yield [int(name) if name.isdecimal() else index for index, name in enumerate(names[:n])]
        return
    with _only_claim(), join(request, own_command()) as ticket:
        indices, variables = wait(request, ticket)
        with kept(ticket), cuda.exported(variables):
            yield indices


@contextmanager
def _only_claim() -> Iterator[None]:
    pid, token = os.getpid(), object()
    if _claims.setdefault(pid, token) is not token:
        raise HotlapError(
            "this process is already inside hotlap.claim(), and has only one CUDA_VISIBLE_DEVICES: "
            "claim all the GPUs at once, or make each claim in a process of its own"
        )
    try:
        yield
    finally:
        del _claims[pid]


def own_command() -> str:
    return shlex.join([Path(sys.executable).name, *sys.orig_argv[1:]])

"""What a command needs around its work on a model: a device, visible progress, and short errors."""

import contextlib
import logging
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

from hotlap.errors import HotlapError
from hotlap.gpus.text import parse_device


@contextlib.contextmanager
def reserved(device: str | None, check: Callable[[], object] | None = None, own: bool = False) -> Iterator[None]:
    """`check` raises on bad input. It runs only before a wait, in a child, because it may initialise CUDA."""
    parse_device(device)
    if sys.platform != "linux":
        yield
        return
    from hotlap.gpus.device import reserve_device

    def check_in_child() -> None:
        assert check is not None
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(_for_its_errors, check).result()

    with reserve_device(device, before_waiting=check and check_in_child, own=own):
        yield


def _for_its_errors(check: Callable[[], object]) -> None:
    check()


def quiet_imports() -> None:
    """PyTorch warns of how torchao registers its enums, and, when it compiles for a CPU, of an idle CUDA toolkit."""
    for name in ("torch.utils._pytree", "torch.utils.cpp_extension"):
        logging.getLogger(name).addFilter(_is_for_users)


def _is_for_users(record: logging.LogRecord) -> bool:
    return not any(noise in record.getMessage() for noise in ("register_constant", "No CUDA runtime is found"))


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Show hotlap's progress on standard error, without other libraries' progress bars in a log."""
    import transformers

    log, handler = logging.getLogger("hotlap"), logging.StreamHandler(sys.stderr)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with contextlib.ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        stack.callback(log.removeHandler, handler)
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        yield


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "allocate memory")):
            raise
        raise HotlapError("out of memory: use a smaller --batch_size, shorter lengths or a smaller model") from None


@contextlib.contextmanager
def working_on(device: str | None, check: Callable[[], object] | None = None) -> Iterator[None]:
    quiet_imports()
    with reserved(device, check), reporting(), memory_errors():
        yield

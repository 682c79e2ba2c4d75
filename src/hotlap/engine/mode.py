"""The one mode in which steps are built and run, whatever mode the caller is in."""

import contextlib
import threading
from collections.abc import Iterator

import torch


class _WithoutCudnnAttention:
    """It builds a plan for every new length. The switch is one for all threads, so the last to leave restores it."""

    def __init__(self) -> None:
        self.lock, self.users, self.before = threading.Lock(), 0, True

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.before = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(self.before and not torch.backends.cuda.math_sdp_enabled())
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                torch.backends.cuda.enable_cudnn_sdp(self.before)


_WITHOUT_CUDNN_ATTENTION = _WithoutCudnnAttention()


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


@contextlib.contextmanager
def inference(device: torch.device, keep_autocast: bool = False) -> Iterator[None]:
    """A call keeps autocast for the caller's own callbacks. The executor switches it off for each step."""
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
        if not keep_autocast:
            stack.enter_context(without_autocast(device))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(_WITHOUT_CUDNN_ATTENTION)
        yield

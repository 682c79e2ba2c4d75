"""Tells whether a CUDA graph can be captured without harm to other threads.

During a capture, in any of its modes, another thread's wait for the device fails and breaks the capture, and so do its
random numbers. Nothing tells what a thread will do next, so only those that are known to keep off the GPU are trusted.
"""

import sys
import threading
import traceback

# Their own threads run no code of the user's.
HOUSEKEEPING = frozenset(
    {"IPython", "asyncio", "debugpy", "execnet", "ipykernel", "rich", "tornado", "tqdm", "wandb", "zmq"}
)
PLUMBING = frozenset({"queue", "selectors", "socket", "threading"})


def thread_that_may_use_the_gpu() -> str | None:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            modules = [each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame)]
            packages = {module.partition(".")[0] for module in modules} - PLUMBING
            # An event loop alone may run anyone's code.
            if not (packages <= HOUSEKEEPING and packages - {"asyncio", "tornado"}):
                return names.get(ident, str(ident))
    return None

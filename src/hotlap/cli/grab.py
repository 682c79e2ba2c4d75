"""`hotlap grab`."""

from hotlap.errors import HotlapError


def grab() -> None:
    """Wait for free GPUs, then run a command on them."""
    raise HotlapError("grab is not built yet")

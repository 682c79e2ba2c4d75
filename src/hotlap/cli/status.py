"""`hotlap status`."""

from hotlap.errors import HotlapError


def status() -> None:
    """Show who uses each GPU, and who is waiting."""
    raise HotlapError("status is not built yet")

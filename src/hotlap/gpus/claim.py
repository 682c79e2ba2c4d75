"""`hotlap.claim`."""

from hotlap.errors import HotlapError


def claim(n: int = 1) -> None:
    raise HotlapError("claim is not built yet")

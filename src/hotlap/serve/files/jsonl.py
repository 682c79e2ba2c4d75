"""JSON Lines that a process may be killed while it writes."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO


def encode(value: Any) -> bytes:
    """Half of a surrogate pair has no UTF-8, and is written as JSON's escape for it."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def whole_lines(file: BinaryIO) -> Iterator[bytes]:
    """From the start, and without a torn last one."""
    file.seek(0)
    return (line for line in file if line.endswith(b"\n"))

"""Writes files so that a reader, or a crash, never finds half of one."""

import os
import uuid
from pathlib import Path

from hotlap.errors import HotlapError


def check_writable(path: Path) -> None:
    """Call this before the work whose result goes to `path`."""
    if path.is_dir():
        raise HotlapError(f"{path} is a folder: give a file name")
    if not path.parent.is_dir():
        raise HotlapError(f"cannot write {path}: create the folder {path.parent} first")
    if not os.access(path.resolve().parent, os.W_OK | os.X_OK):
        raise HotlapError(f"cannot write {path}: you may not write in its folder, so choose another")


def write_atomically(path: Path, data: bytes) -> None:
    path = path.resolve()
    draft = path.with_name(f".hotlap-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise HotlapError(f"cannot write {path}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)

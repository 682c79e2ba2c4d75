"""Writes files so that a reader, or a crash, never finds half of one."""

import contextlib
import itertools
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from hotlap.errors import HotlapError

SAVED_START = b"hotlap\n"
REPORT_START = b'{\n  "version": '


def cache_folder() -> Path:
    if folder := os.environ.get("HOTLAP_CACHE_DIR"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "hotlap"


def check_writable(path: Path) -> None:
    """Call this before the work whose result goes to `path`."""
    if path.is_dir():
        raise HotlapError(f"{path} is a folder: give a file name")
    if not path.parent.is_dir():
        raise HotlapError(f"cannot write {path}: create the folder {path.parent} first")
    if not os.access(path.resolve().parent, os.W_OK | os.X_OK):
        raise HotlapError(f"cannot write {path}: you may not write in its folder, so choose another")


def check_replaceable(path: Path, start: bytes) -> None:
    """As `check_writable`, and an existing file must begin with `start`, as one of the kind to be written does."""
    check_writable(path)
    if not path.is_file():
        return
    with contextlib.suppress(OSError), path.open("rb") as file:
        if file.read(len(start)) not in (b"", start):
            raise HotlapError(f"{path} exists, and holds something else: choose another name, or delete it first")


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


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder in `parent`, which unlike /tmp may be one that a cluster's nodes share."""
    try:
        folder = tempfile.TemporaryDirectory(prefix=".hotlap-", dir=parent.resolve(), ignore_cleanup_errors=True)
    except OSError as error:
        raise HotlapError(f"cannot write in {parent.resolve()} ({error.strerror}): run it in another folder") from None
    with folder as name:
        yield Path(name)


def move_aside(path: Path) -> Path:
    """Rename `rows.csv` to the first of `rows.1.csv`, `rows.2.csv`, ... that is not taken."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    try:
        return path.rename(next(name for name in names if not os.path.lexists(name)))
    except OSError as error:
        raise HotlapError(f"cannot move the earlier {path} aside ({error.strerror}): choose another name") from None

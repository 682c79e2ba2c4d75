"""Writes files without harm to what was there: a reader, or a crash, never finds half of one."""

import contextlib
import hashlib
import itertools
import os
import platform
import re
import shutil
import stat
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from hotlap.errors import HotlapError

SAVED_START = b"hotlap\n"
REPORT_START = rb'\{\r?\n  "version": \d+,\r?\n  "(target|models)": '
DRAFT_SECONDS = 24 * 3600  # No write takes this long, so an older draft is abandoned, whichever machine made it.

_DRAFT = re.compile(r"\.hotlap-(?:(?P<machine>[0-9a-f]{8})-(?P<pid>[0-9]{1,9})-\w+|[0-9a-f]{32})")
_MOST_LINKS = 40


def cache_folder() -> Path:
    if folder := os.environ.get("HOTLAP_CACHE_DIR"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "hotlap"


def check_writable(path: Path) -> None:
    """Call this before the work whose result goes to `path`."""
    with _explained(path):
        if (descriptor := _descriptor_of(path)) is not None:
            os.write(descriptor, b"")
            return
        if found := _status(path):
            if stat.S_ISDIR(found.st_mode):
                raise HotlapError(f"{path} is a folder: give a file name")
            if stat.S_ISBLK(found.st_mode) or stat.S_ISSOCK(found.st_mode):
                raise HotlapError(f"{path} is a disk or a socket: give a file name")
            if not found.st_mode & 0o222 or not os.access(path, os.W_OK):
                raise HotlapError(f"{path} is read-only: choose another name, or make it writable")
            if not stat.S_ISREG(found.st_mode):
                return
        folder = path.resolve().parent
        if not folder.is_dir():
            raise HotlapError(f"cannot write {path}: create the folder {folder} first")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise HotlapError(f"cannot write {path}: you may not write in its folder, so choose another")


def check_replaceable(path: Path, start: bytes) -> None:
    """As `check_writable`, and an existing file must match the pattern `start`, as the kind to be written does."""
    check_writable(path)
    if is_stream(path) or not path.exists():
        return
    with _explained(path), path.open("rb") as file:
        if (head := file.read(100)) and not re.match(start, head):
            raise HotlapError(f"{path} exists, and holds something else: choose another name, or delete it first")


def is_stream(path: Path) -> bool:
    """Whether writing adds to what has gone before: a pipe, a device, or a file that this process has as output."""
    return _descriptor_of(path) is not None or path.is_fifo() or path.is_char_device()


def is_same_file(first: Path, second: Path) -> bool:
    """Neither need exist."""
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def write_atomically(path: Path, data: bytes) -> None:
    """A file keeps its links, mode and owner. A stream is written to."""
    check_writable(path)
    with _explained(path):
        if (descriptor := _descriptor_of(path)) is not None:
            _write_after_printed(descriptor, data)
        elif is_stream(path):
            path.write_bytes(data)
        elif not _replace(path.resolve(), data):
            _overwrite(path, data)


def keep_copy(path: Path) -> Path:
    """Copy `rows.csv` to the first of `rows.1.csv`, `rows.2.csv`, ... that is not taken."""
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    try:
        with contextlib.ExitStack() as on_failure:
            copy.touch(0o600, exist_ok=False)
            on_failure.callback(copy.unlink)
            shutil.copyfile(path, copy)
            on_failure.pop_all()
    except OSError as error:
        raise HotlapError(f"cannot keep a copy of the earlier {path} ({error.strerror}): choose another name") from None
    _copy_mode(path, copy)
    return copy


@contextlib.contextmanager
def scratch_folder(parent: Path, is_draft: bool = False) -> Iterator[Path]:
    """A hidden folder in `parent`, which unlike /tmp may be one that a cluster's nodes share.

    If this process is killed, a folder that `is_draft` goes with the next write in `parent`. Any other stays.
    """
    parent = parent.resolve()
    prefix = _draft_prefix() if is_draft else ".hotlap-"
    try:
        folder = tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise HotlapError(f"cannot write in {parent} ({error.strerror}): run it in another folder") from None
    with folder as name:
        yield Path(name)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HotlapError(f"cannot write {path}: {error.strerror}. Mend that, or choose another name") from None


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _descriptor_of(path: Path) -> int | None:
    """The open descriptor that `path` names, as /dev/fd/3 does, or the standard output or error that goes to it."""
    if (found := _status(path)) is None:
        return None
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):  # It may be closed.
            if found.st_ino and os.path.samestat(found, os.fstat(descriptor)):
                return descriptor
    return None


def _write_after_printed(descriptor: int, data: bytes) -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with contextlib.suppress(ValueError):  # A script may have closed it.
                stream.flush()
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(data)


def _replace(path: Path, data: bytes) -> bool:
    """Rename a draft onto `path`, unless that would part it from its hard links or change its owner."""
    _remove_abandoned_drafts(path.parent)
    earlier = _status(path)
    if earlier and earlier.st_nlink > 1:
        return False
    draft = path.with_name(_draft_prefix() + uuid.uuid4().hex)
    mode = 0o600 if earlier else 0o666
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if earlier:
                if not _take_owner(draft, earlier):
                    return False
                _copy_mode(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        return True
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _copy_mode(source: Path, target: Path) -> None:
    """With its access lists and times. Some file systems have none of them."""
    with contextlib.suppress(OSError):
        shutil.copystat(source, target)


def _take_owner(draft: Path, earlier: os.stat_result) -> bool:
    own = draft.stat()
    try:
        if (own.st_uid, own.st_gid) != (earlier.st_uid, earlier.st_gid):
            os.chown(draft, earlier.st_uid, earlier.st_gid)
    except OSError:
        return False
    return True


def _overwrite(path: Path, data: bytes) -> None:
    """The file grows first, so that a full disk leaves it as it was."""
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(data[size:])
    except OSError:
        os.truncate(path, size)
        raise
    with path.open("r+b") as file:
        file.write(data[:size])
        file.truncate(len(data))
        os.fsync(file.fileno())


def _machine() -> str:
    """Processes with the same answer see each other's ids."""
    namespace = Path(os.path.realpath("/proc/self/ns/pid")).name
    return hashlib.sha256(ascii((platform.node(), namespace)).encode()).hexdigest()[:8]


def _draft_prefix() -> str:
    return f".hotlap-{_machine()}-{os.getpid()}-"


def _remove_abandoned_drafts(folder: Path) -> None:
    import psutil  # It would slow the start of every command.

    for path in folder.glob(".hotlap-*"):
        if not (name := _DRAFT.fullmatch(path.name)):
            continue
        orphaned = name["machine"] == _machine() and not psutil.pid_exists(int(name["pid"]))
        with contextlib.suppress(OSError):  # It may be another user's, or gone by now.
            if path.is_dir():
                if orphaned:
                    shutil.rmtree(path)
            elif orphaned or time.time() - path.stat().st_mtime > DRAFT_SECONDS:
                path.unlink()

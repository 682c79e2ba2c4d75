"""The state folder and its locks.

Every user writes here, so every access goes through a descriptor, follows no link, and expects junk.
Locks are `flock`s: the kernel drops them with their last process, and a job inherits them.
"""

import errno
import fcntl
import itertools
import os
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hotlap.errors import HotlapError

STATE = "HOTLAP_STATE_DIR"
DEFAULT = Path("/tmp/hotlap-gpus")  # not $TMPDIR, which often differs between users

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_LARGEST_FILE = 2**16


class PassingFault(HotlapError):
    """Trouble on the machine, such as a full disk. A request that has a place waits for it to pass."""


@dataclass(frozen=True)
class Folder:
    descriptor: int
    path: Path

    def __enter__(self) -> "Folder":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def names(self) -> list[str]:
        return os.listdir(self.descriptor)  # noqa: PTH208 (pathlib takes no descriptor)

    def is_in_place(self) -> bool:
        """Whether its path still leads to it."""
        try:
            return os.path.samestat(self.path.stat(), os.fstat(self.descriptor))
        except FileNotFoundError:
            return False

    def subfolder(self, name: str) -> "Folder":
        return Folder(os.open(name, _READ | os.O_DIRECTORY, dir_fd=self.descriptor), self.path / name)

    def read(self, name: str) -> bytes:
        descriptor = os.open(name, _READ, dir_fd=self.descriptor)
        try:
            return os.read(descriptor, _LARGEST_FILE)
        finally:
            os.close(descriptor)

    def write(self, name: str, content: bytes) -> None:
        with self._draft(content) as draft:
            os.replace(draft, name, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor)

    def lock(self, uuid: str, shared: bool = False) -> int | None:
        """Lock a card and return the descriptor that keeps it, or None if someone else has it.

        Shared locks shut out whoever wants the card whole, and are shut out by them.
        """
        descriptor = self._lock_file(uuid)
        if _flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, attempts=5):
            return descriptor
        os.close(descriptor)
        return None

    def is_locked(self, uuid: str) -> bool:
        descriptor = self._lock_file(uuid)
        try:
            return is_kept(descriptor)
        finally:
            os.close(descriptor)

    def is_lock_of(self, uuid: str, descriptor: int) -> bool:
        """Whether others who lock this card would meet this descriptor's lock."""
        current = self._lock_file(uuid)
        try:
            return os.path.sameopenfile(current, descriptor)
        finally:
            os.close(current)

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise _unusable(self.path, error) from None

    def _lock_file(self, uuid: str) -> int:
        # Junk under a lock's name can't be removed from a sticky folder, so everyone moves on to the same next name.
        with self.explained():
            for attempt in itertools.count():
                name = f"{uuid}.{attempt}.lock"
                try:
                    mode = os.stat(name, dir_fd=self.descriptor, follow_symlinks=False).st_mode
                except FileNotFoundError:
                    # Linked into place, so that it never exists with a mode that shuts other users out.
                    with self._draft(b"") as draft, suppress(FileExistsError):
                        os.link(
                            draft, name, src_dir_fd=self.descriptor, dst_dir_fd=self.descriptor, follow_symlinks=False
                        )
                    mode = os.stat(name, dir_fd=self.descriptor, follow_symlinks=False).st_mode
                if stat.S_ISREG(mode) and mode & 0o444 == 0o444:
                    break
            # No O_CREAT: fs.protected_regular refuses it on another user's file.
            return os.open(name, _READ, dir_fd=self.descriptor)

    @contextmanager
    def _draft(self, content: bytes) -> Iterator[str]:
        name = f"draft-{secrets.token_hex(8)}"
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=self.descriptor)
        try:
            with os.fdopen(descriptor, "wb") as file:
                os.fchmod(descriptor, 0o644)
                file.write(content)
            yield name
        finally:
            with suppress(FileNotFoundError):
                os.unlink(name, dir_fd=self.descriptor)


def state_folder(named: Path | None = None) -> Folder:
    named = named or Path(os.environ.get(STATE) or DEFAULT)
    moved = named != DEFAULT
    path = Path(os.path.realpath(named)) if moved else DEFAULT
    # Anyone could have put a link at the default path; a path that the user named may be one.
    if not moved and path.is_symlink():
        raise _unusable(path, OSError(errno.ELOOP, "it is a link"))
    try:
        try:
            path.mkdir(0o1777, parents=True)
            created = True
        except FileExistsError:
            created = False
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (0 if moved else os.O_NOFOLLOW))
        if created:
            os.fchmod(descriptor, 0o1777)
    except OSError as error:
        raise _unusable(path, error) from None
    # systemd's clean-up of /tmp leaves alone a folder with a lock on it.
    _flock(descriptor, fcntl.LOCK_SH, attempts=200)
    return Folder(descriptor, path)


def is_kept(descriptor: int) -> bool:
    """Whether someone has this file locked. The caller closes the descriptor at once, which ends the probe."""
    return not _flock(descriptor, fcntl.LOCK_SH, attempts=1)


def _flock(descriptor: int, kind: int, attempts: int) -> bool:
    """Never blocks, since the other side may be suspended. Further attempts outlast someone's probe."""
    for attempt in range(attempts):
        if attempt:
            time.sleep(0.005)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            return True
    return False


def _unusable(path: Path, error: OSError) -> PassingFault:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        mend = "free some space on its disk"
    elif error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO):
        mend = "try again once the machine has recovered"
    else:
        mend = (
            f"make it a folder that everyone can write in (chmod 1777), or set {STATE} to one, the same for all users"
        )
    return PassingFault(f"can't use the state folder {path} ({error.strerror}): {mend}")

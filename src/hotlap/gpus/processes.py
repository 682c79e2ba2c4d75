"""What this machine's kernel says about a process. Another container's, or a hidden one, has no answer."""

import os
import pwd
import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from hotlap.gpus.text import plain


@dataclass(frozen=True)
class Owner:
    user: str
    command: str
    since: float


def owner(pid: int) -> Owner | None:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            command = shlex.join(process.cmdline()) or process.name()
            return Owner(user_name(process.uids().real), plain(command), process.create_time())
    except psutil.Error:
        return None


@cache
def user_name(uid: int) -> str:
    try:
        return plain(pwd.getpwuid(uid).pw_name)
    except KeyError:
        return f"uid {uid}"


def is_own(pid: int) -> bool:
    """Whether this is the calling process or one of its descendants."""
    with suppress(psutil.Error):
        while pid > 1 and pid != os.getpid():
            pid = psutil.Process(pid).ppid()
    return pid == os.getpid()


def having_open(name: str) -> list[int]:
    """The processes that have a file of this name open, among those that the caller may look into."""
    found = []
    for pid in psutil.pids():
        with suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    if link.readlink().name == name:
                        found.append(pid)
                        break
    return found

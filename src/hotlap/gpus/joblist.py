"""A file of shell commands, one a line, and the note of which have succeeded."""

import fcntl
import json
import os
import re
import subprocess
from collections import Counter
from contextlib import suppress
from pathlib import Path

from hotlap.errors import HotlapError
from hotlap.gpus.command import prepare, shell, warnings
from hotlap.gpus.text import plain

VERSION = 1

_LARGEST_FILE = 2**24
_LONGEST_LINE = 2**17 - 1  # bytes in one argument, on Linux
_PLAIN_START = re.compile(r"(?:\w+=[\w.,:/+-]*\s+)*([\w./+-]+)(?:\s+(?!\s*\()|$)")


def read(path: Path) -> dict[int, str]:
    """The commands, by line."""
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise HotlapError(f"can't read {path} ({error.strerror}): give --jobs a file with a command a line") from None
    if len(content) > _LARGEST_FILE:
        raise HotlapError(f"{path} is over 16 MiB: give --jobs a file with a command a line, or split it")
    return parse(content, str(path))


def parse(content: bytes, name: str) -> dict[int, str]:
    try:
        text = content.decode(json.detect_encoding(content), "surrogateescape")
        text = os.fsdecode(text.encode(errors="surrogateescape"))  # The shell gets UTF-8, whatever the locale.
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise HotlapError(f"{name} is not text: give --jobs a file with a command a line")
    commands = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        command = line.strip(" \t\ufeff")
        if not command.strip() or command.startswith("#"):
            continue
        if (len(command) - len(command.rstrip("\\"))) % 2:
            raise HotlapError(f"{name}, line {number} ends in a backslash: put each command on one line")
        if len(os.fsencode(command)) > _LONGEST_LINE:
            raise HotlapError(f"{name}, line {number} is too long for a command: move it into a script")
        commands[number] = command
    if not commands:
        raise HotlapError(f"{name} has no commands: write one shell command a line")
    return commands


def check(commands: dict[int, str], name: str, programs: bool) -> list[str]:
    """Raise on a line that can never start, and return warnings. With `programs`, they must be on this machine."""
    own_words = _run_shell("-c", "compgen -A builtin -A keyword -A function").stdout.split()
    looked_up = set(own_words)
    found = warnings("\n".join(commands.values()))
    for number, command in commands.items():
        try:
            if re.search(r"[^\w \t.,:/=+-]", command) and (answer := _run_shell("-n", "-c", "--", command)).returncode:
                complaint = answer.stderr.partition("\n")[0].rpartition(": ")[2]
                raise HotlapError(f"the shell can't read it ({plain(complaint)}): correct it")
            start = _PLAIN_START.match(command)
            if programs and own_words and start and start[1] not in looked_up and "PATH=" not in start[0]:
                looked_up.add(start[1])
                found += prepare([start[1]])[1]
        except HotlapError as error:
            raise HotlapError(f"{name}, line {number}: {error}") from None
    return list(dict.fromkeys(found))


class Successes:
    """The commands that have succeeded, by their text, so that the list may be edited between runs."""

    def __init__(self, folder: Path) -> None:
        """Locks the note. Jobs inherit `descriptor`, so a list can't be run again while a job of it lives."""
        self._path = folder / "succeeded.jsonl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HotlapError(
                f"a list with its logs in {folder} is still running: see `hotlap jobs`, or give another --log"
            ) from None
        except OSError as error:
            raise HotlapError(f"can't keep logs in {folder} ({error.strerror}): name another with --log") from None

    def forget(self) -> None:
        os.ftruncate(self.descriptor, 0)

    def missing(self, commands: dict[int, str]) -> dict[int, str]:
        """A command that is listed twice has to succeed twice."""
        done: Counter[str] = Counter()
        for line in self._path.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # A crash may have cut a line short.
                note = json.loads(line)
                if note["version"] != VERSION:
                    raise HotlapError(f"{self._path} is from a newer hotlap: upgrade, or leave out --resume")
                done[note["command"]] += 1
        left = {}
        for number, command in commands.items():
            done[command] -= 1
            if done[command] < 0:
                left[number] = command
        return left

    def add(self, command: str) -> None:
        with open(self.descriptor, "a", closefd=False) as file:
            file.write("\n" + json.dumps({"version": VERSION, "command": command}))


def _run_shell(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([shell(), *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")

"""A file of shell commands, one a line, and the note of which have succeeded."""

import fcntl
import json
import os
import re
import subprocess
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

from hotlap.errors import HotlapError
from hotlap.gpus import overrides
from hotlap.gpus.command import prepare, shell, warnings
from hotlap.gpus.syntax import SimpleCommand, split
from hotlap.gpus.text import plain

VERSION = 1

_LARGEST_FILE = 2**24
_LONGEST_LINE = 2**17 - 1  # bytes in one argument, on Linux
_SETS_STATE = re.compile(
    r"(?:cd|pushd|popd|export|declare|readonly|unset|set|shopt|source|\.|alias|trap|ulimit|umask|wait"
    r"|(?:conda|mamba|micromamba|pyenv) (?:de)?activate|deactivate|workon|module|spack load)(?: |$)"
)
_NO_WORK = {"disown", "echo", "printf", "true", ":", "exit"}  # as in `train & echo $! >pid`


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
    """Raise on a line that can be no job, and return warnings. With `programs`, they must be on this machine."""
    own_words = _run_shell("-c", "compgen -A builtin -A keyword -A function").stdout.split()
    looked_up = set(own_words)
    found = warnings("\n".join(commands.values()))
    for number, command in commands.items():
        try:
            if re.search(r"[^\w \t.,:/=+-]", command) and (answer := _run_shell("-n", "-c", "--", command)).returncode:
                complaint = answer.stderr.partition("\n")[0].rpartition(": ")[2]
                raise HotlapError(f"the shell can't read it ({plain(complaint)}): correct it")
            parts = split(command)
            _refuse_background(parts)
            _refuse_state_only(parts)
            overrides.refuse_literal(parts)
            found += overrides.warnings(parts)
            program = _program(parts[0])
            if programs and own_words and program and program not in looked_up:
                looked_up.add(program)
                found += prepare([program])[1]
        except HotlapError as error:
            raise HotlapError(f"{name}, line {number}: {error}") from None
    return list(dict.fromkeys(found))


def _refuse_background(parts: list[SimpleCommand]) -> None:
    for part in reversed(parts):
        if part.operator == "&":
            raise HotlapError(
                "with `&` it would count as succeeded before its work is done: drop the `&`, "
                "since jobs run side by side anyway, and --detach puts the list in the background"
            )
        if part.words and part.words[0] not in _NO_WORK:
            return


def _refuse_state_only(parts: list[SimpleCommand]) -> None:
    texts = [" ".join(part.words) for part in parts if part.words]
    if not all(map(_SETS_STATE.match, texts)) or not (texts or parts[0].assignments):
        return
    mend = "put it before each command that needs it, as in `cd sub && export LR=3 && python train.py`"
    if texts == ["wait"]:
        mend = "drop it, and limit the jobs at once with --parallel"
    elif any(text.startswith(("source ", ". ")) for text in texts):
        mend += ", or use `bash` for a script that is the job itself"
    raise HotlapError(f"each line has a shell of its own, so this one would do nothing for the others: {mend}")


def _program(first: SimpleCommand) -> str | None:
    """None where only running the line would tell, and for the definition of a function."""
    if not first.words or first.operator == "(" or any(re.match(r"PATH\+?=", word) for word in first.assignments):
        return None
    program = os.path.expanduser(first.words[0])  # noqa: PTH111 (never raises, and keeps "./")
    return None if re.search(r"^~|[$`*?\[{\\]", program) else program


def default_logs(path: Path) -> Path:
    """A folder in this one. Lists of one name from different folders each get their own."""
    origin = os.path.relpath(os.path.realpath(path.parent))
    if origin == "." or path.is_fifo():  # The folder of `<(command)` is another in each run.
        return Path(f"{path.name}.logs")
    return Path(f"{path.name}-{zlib.crc32(os.fsencode(origin)):08x}.logs")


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

    def forget(self, commands: dict[int, str]) -> None:
        """Only these, since another list may keep its logs in the same folder."""
        self._append(forget=list(commands.values()))

    def missing(self, commands: dict[int, str]) -> dict[int, str]:
        """A command that is listed twice has to succeed twice."""
        done: Counter[str] = Counter()
        for line in self._path.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # A crash may have cut a line short.
                note = json.loads(line)
                if note["version"] != VERSION:
                    raise HotlapError(f"{self._path} is from a newer hotlap: upgrade, or give another --log")
                if "forget" in note:
                    for command in note["forget"]:
                        del done[command]
                else:
                    done[note["command"]] += 1
        left = {}
        for number, command in commands.items():
            done[command] -= 1
            if done[command] < 0:
                left[number] = command
        return left

    def add(self, command: str) -> None:
        self._append(command=command)

    def _append(self, **note: object) -> None:
        with open(self.descriptor, "a", closefd=False) as file:
            file.write("\n" + json.dumps({"version": VERSION, **note}))


def _run_shell(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([shell(), *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")

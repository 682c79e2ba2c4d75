"""Commands and scripts that replace CUDA_VISIBLE_DEVICES, and so leave the cards that were reserved for them."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hotlap.errors import HotlapError
from hotlap.gpus.request import VISIBLE
from hotlap.gpus.syntax import SimpleCommand, split_script
from hotlap.gpus.text import plain

_TAKE_ASSIGNMENTS = {"env", "export", "declare", "local", "sudo", "time"}
_SHELLS = {"sh", "bash", "dash", "zsh"}
_NO_GPU = (f"{VISIBLE}=", f"{VISIBLE}=-1")
_READ = re.compile(rf"\$\{{?{VISIBLE}\b")
_IN_PYTHON = re.compile(rf"""^[ \t]*((?:os\.)?environ\[["']{VISIBLE}["']\] *= *["'](?:\d|GPU-)[\w, -]*["'])""", re.M)
_MEND = f"remove that, since the job gets {VISIBLE} with its own GPUs; --n and --gpus choose them"


def refuse_literal(commands: list[SimpleCommand]) -> None:
    for override in _in_shell(commands):
        if not re.search(r"[$`]", override):
            raise HotlapError(f"`{plain(override)}` would put the job on other people's GPUs: {_MEND}")


def warnings(commands: list[SimpleCommand]) -> list[str]:
    """About the commands, and the scripts that they name."""
    found = [f"`{plain(override)}`" for override in _in_shell(commands)]
    for script in _scripts(commands):
        found += [f"`{plain(override)}` in {plain(script)}" for override in _in_script(script)]
    return [f"{culprit} may put the job on other people's GPUs: {_MEND}" for culprit in dict.fromkeys(found)]


def _in_shell(commands: list[SimpleCommand]) -> Iterator[str]:
    """Once the variable has been read, a computed value is taken to derive from it."""
    was_read = False
    for command in _unwrapped(commands):
        was_read = was_read or any(map(_READ.search, command.assignments + command.words + command.redirections))
        assignments = list(command.assignments)
        for place, word in enumerate(command.words):
            if word.rpartition("/")[2] in _TAKE_ASSIGNMENTS:
                assignments += command.words[place + 1 :]
            elif word in ("unset", "-u") and command.words[place + 1 : place + 2] == [VISIBLE]:
                yield f"{word} {VISIBLE}"
        for assignment in assignments:
            is_derived = was_read and re.search(r"[$`]", assignment)
            if assignment.startswith(f"{VISIBLE}=") and assignment not in _NO_GPU and not is_derived:
                yield assignment


def _unwrapped(commands: list[SimpleCommand]) -> Iterator[SimpleCommand]:
    """With the commands inside each `bash -c`."""
    for command in commands:
        inner = _shell_text_at(command.words)
        if inner is None:
            yield command
        else:
            yield SimpleCommand(command.words[:inner], command.assignments)
            yield from _unwrapped(split_script(command.words[inner]))


def _shell_text_at(words: list[str]) -> int | None:
    has_shell = False
    for place, word in enumerate(words[:-1]):
        if has_shell and re.fullmatch(r"-[a-z]*c", word):
            return place + 1
        has_shell = word.rpartition("/")[2] in _SHELLS or (has_shell and word.startswith("-"))
    return None


def _scripts(commands: list[SimpleCommand]) -> Iterator[str]:
    for command in _unwrapped(commands):
        words = list(map(os.path.expanduser, command.words))
        if words and (program := shutil.which(words[0])):
            yield program
        yield from filter(os.path.isfile, (word for word in words[1:] if word.endswith((".sh", ".py"))))


def _in_script(path: str) -> list[str]:
    text = ""
    with suppress(OSError), Path(path).open(errors="replace") as file:  # A program may be executable but unreadable.
        text = file.read(2**16)
    if VISIBLE not in text or "\0" in text:
        return []
    if path.endswith(".py") or re.match(r"#!.*python", text):
        return _IN_PYTHON.findall(text)
    return list(_in_shell(split_script(text)))

"""What a command will run, and the reasons that can be known beforehand why it would fail or miss its cards."""

import codecs
import os
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hotlap.errors import HotlapError
from hotlap.gpus.request import VISIBLE
from hotlap.gpus.text import plain

_SHEBANG = re.compile(r"#![ \t]*([^ \t\n]+)[ \t]*([^\n]*?)[ \t]*(?:\n|$)")
_DEEPSPEED = re.compile(r"(?:^|[\s/])deepspeed\s(?:.*?\s)?(--num_gpus|--include|--exclude)\b", re.MULTILINE)
_HANDS_OVER = re.compile(
    r"(?:^|[;&|(]|-c ['\"]?)[ \t]*(?:(?:sudo|exec|nohup) +)?(?:[\w./-]*/)?"
    r"(tmux(?= )|screen(?= .*-X)|systemd-run(?!.*--scope)|(?:docker|podman) exec|docker (?:run|compose)"
    r"|ray job submit|pueue add|tsp(?= )|sbatch(?= ))",
    re.MULTILINE,
)
_TMUX_WAY = "put hotlap inside, as in `tmux new -d 'hotlap grab -- python train.py'`, or use --detach"
_DEEPEST = 4  # scripts that are each other's interpreters, as in the kernel


@dataclass(frozen=True)
class Command:
    program: str
    arguments: list[str]  # with the program's own name first


def prepare(words: list[str], has_max_time: bool = False) -> tuple[Command, list[str]]:
    """The command that runs these words, and warnings about it. Raises if it could never start."""
    program = _find_program(words[0])
    script = _script_text(program)
    command = _with_interpreter(Command(program, words), script)
    refuse_running_tmux(command)
    text = shlex.join(words) + "\n" + script.replace("\\\n", " ")
    if has_max_time:
        refuse_ending_tmux(text)
    return command, warnings(text)


def shell() -> str:
    return shutil.which("bash") or "/bin/sh"


def warnings(text: str) -> list[str]:
    """About shell text whose work may not land on the reserved cards."""
    found = []
    if match := _DEEPSPEED.search(text):
        found.append(f"given {match[1]}, deepspeed ignores {VISIBLE} and may use other people's GPUs: drop {match[1]}")
    for server in dict.fromkeys(_HANDS_OVER.findall(text)):
        if server == "tmux":
            found.append(
                "a tmux server that is running gets none of the reserved GPUs, and a new one passes them to every "
                f"later window: {_TMUX_WAY}"
            )
        else:
            found.append(
                f"`{server}` hands its work to a server, which gets neither {VISIBLE} nor the reservation: "
                "make `hotlap grab` part of what the server runs, or pass the variable on and wait for the work"
            )
    return found


def refuse_ending_tmux(text: str) -> None:
    """A server that the job starts is a part of the job, with every window that anyone opens in it later."""
    if "tmux" in _HANDS_OVER.findall(text):
        raise HotlapError(f"--max_time would end the whole tmux server, with its other windows: {_TMUX_WAY}")


def refuse_running_tmux(command: Command) -> None:
    if Path(command.program).name != "tmux":
        return
    socket = []
    words = iter(command.arguments[1:])
    for word in words:
        if not word.startswith("-"):
            break
        value = [next(words, "")] if word in ("-L", "-S", "-f", "-c", "-T") else []
        if word.startswith(("-L", "-S")):
            socket += [word, *value]
    with suppress(OSError, subprocess.TimeoutExpired):
        asked = [command.program, *socket, "list-sessions"]
        if subprocess.run(asked, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).returncode == 0:
            raise HotlapError(f"tmux would hand the work to its running server, which has no reserved GPU: {_TMUX_WAY}")


def _find_program(name: str) -> str:
    if program := shutil.which(name):
        return program
    path = Path(name if "/" in name else shutil.which(name, mode=os.F_OK) or "")
    shown = plain(name)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        raise HotlapError(f"{shown} is not executable: run chmod +x {shlex.quote(plain(str(path)))}")
    if os.path.isdir(name):  # noqa: PTH112
        raise HotlapError(f"{shown} is a folder: give a program to run")
    if "/" in name:
        raise HotlapError(f"{shown} does not exist: check the path")
    mend = f"write ./{shown} for the file in this folder" if os.access(name, os.F_OK) else "check its name, and PATH"
    raise HotlapError(f'command "{shown}" not found: {mend}')


def _script_text(program: str) -> str:
    """The start of a script; empty for a binary."""
    with suppress(OSError), Path(program).open("rb") as file:
        start = file.read(2**16)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise HotlapError(f"{plain(program)} is saved as UTF-16, which no shell reads: save it as UTF-8")
        if b"\0" not in start.partition(b"\n")[0]:
            return start.decode(errors="surrogateescape") or "\n"
    return ""


def _with_interpreter(command: Command, script: str) -> Command:
    """The kernel runs binaries, and scripts that start with "#!". Other scripts need their interpreter named."""
    if not script:
        return command
    program = command.program
    interpreter = _interpreter(program, script.removeprefix("\ufeff"), _DEEPEST)
    if interpreter and script.startswith("#!"):
        return command
    if not interpreter:
        if program.endswith(".py"):
            raise HotlapError(f'{plain(program)} has no "#!" line: write `python {plain(program)}`')
        if script.startswith("\ufeff") or "\r\n" in script:
            raise HotlapError(f"{plain(program)} has a byte order mark or Windows line endings: run dos2unix on it")
        interpreter = [shell()]
    return Command(interpreter[0], [*interpreter, program, *command.arguments[1:]])


def _interpreter(program: str, script: str, depth: int) -> list[str]:
    """The words of the "#!" line, once they are known to run."""
    match = _SHEBANG.match(script)
    if match is None:
        return []
    path, argument = match.groups()
    refusal = f'{plain(program)} starts with "{plain(match[0].strip())}", which can\'t be run'
    found = shutil.which(path if "/" in path else f"./{path}")
    if found and Path(path).name == "env" and (name := _run_by_env(argument)):
        found = shutil.which(name)
    is_shell = found is not None and Path(found).name in ("sh", "bash", "dash", "zsh")
    if "\r" in match[0] and (is_shell or not found):
        raise HotlapError(f"{refusal}: convert its Windows line endings, as dos2unix does")
    if not found or not depth:
        needs_split = Path(path).name == "env" and " " in argument and not argument.startswith("-")
        raise HotlapError(f"{refusal}: {'write -S after env' if needs_split else 'correct that line, or PATH'}")
    _interpreter(found, _script_text(found), depth - 1)
    return [path, argument] if argument else [path]


def _run_by_env(argument: str) -> str | None:
    """The kernel gives env the rest of the line as one word. None where options or variables change the search."""
    if argument.startswith("-S"):
        argument = next(iter(argument[2:].split()), "")
    return None if re.search(r"^-|[=$'\"\\]", argument) else argument

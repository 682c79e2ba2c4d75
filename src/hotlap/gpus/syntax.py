"""Enough of the shell's syntax to see which commands a line has.

shlex won't do: it can't tell `&` from `'&'`, splits inside `$(...)`, and takes the `#` in `a#b` for a comment.
"""

import re
from dataclasses import dataclass, field

_QUOTED = r"""\\(.)|'([^']*)'|"((?:\\.|[^"\\])*+)\""""
_NESTED = r"`[^`]*`|\$\{[^}]*\}|[$=<>]\((?:[^()]|\([^()]*\))*+\)"
_WORD = rf"(?:{_QUOTED}|{_NESTED}|[^ \t;&|()<>])+"
_TOKEN = re.compile(
    r"(?P<comment>#.*)"
    r"|(?P<redirection>(?:&|\d*)[<>]++(?!\()[&|]?)"
    r"|(?P<operator>&&|\|[|&]?|[;&()])"
    rf"|{_WORD}"
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*(?:\[.*\])?\+?=")
_GROUPING = {"!", "{", "}", "if", "then", "elif", "else", "fi", "while", "until", "do", "done", "esac"}


@dataclass
class SimpleCommand:
    """Its words have lost their quotes, and nothing in them is expanded."""

    words: list[str] = field(default_factory=list)
    assignments: list[str] = field(default_factory=list)  # those before the words
    redirections: list[str] = field(default_factory=list)  # their targets, as written
    operator: str = ""  # the one that follows it


def split(line: str) -> list[SimpleCommand]:
    """At least one command, which may be empty. Words such as `then` are left out."""
    commands = [SimpleCommand()]
    tokens = _TOKEN.finditer(line)
    for token in tokens:
        command = commands[-1]
        word = re.sub(_QUOTED, r"\1\2\3", token[0])
        if token["comment"]:
            break
        if token["redirection"]:
            if target := next(tokens, None):
                command.redirections.append(target[0])
        elif token["operator"]:
            command.operator = word
            commands.append(SimpleCommand())
        elif not command.words and _ASSIGNMENT.match(token[0]):
            command.assignments.append(word)
        elif command.words or token[0] not in _GROUPING:
            command.words.append(word)
    return commands


def split_script(text: str) -> list[SimpleCommand]:
    """Line by line, so that a stray quote in a here-document spoils only its own."""
    return [command for line in text.replace("\\\n", " ").splitlines() for command in split(line)]

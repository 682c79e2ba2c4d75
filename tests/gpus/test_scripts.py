"""What is known of a command before it waits."""

import os
import shlex
import subprocess
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotlap.errors import HotlapError
from hotlap.gpus.command import prepare, warnings
from hotlap.gpus.syntax import SimpleCommand, split

from .test_properties import quick

BASH_ONLY = b'words=(a b); echo "${words[1]} $1"\n'


def saved(path, content):
    path.write_bytes(content)
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("content", "mend"),
    [
        (b"#!/usr/bin/env bash\r\ntrue\r\n", "Windows line endings"),
        (b"#!/bin/bash -e\r\ntrue\r\n", "Windows line endings"),
        (b"\xef\xbb\xbf#!/usr/bin/env bash\r\ntrue\r\n", "Windows line endings"),
        (b"#!/usr/bin/env pythn\n", 'starts with "#!/usr/bin/env pythn"'),
        (b"#!/usr/bin/env -S pythn -u\n", "correct that line"),
        (b"#!/usr/bin/env bash -e\n", "write -S after env"),
        (b"#!/usr/bin\n", "correct that line"),
        (b"\xef\xbb\xbftrue\n", "byte order mark"),
        ("#!/bin/sh\n".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_script_that_can_never_start_is_refused(tmp_path, content, mend):
    with pytest.raises(HotlapError, match=mend):
        prepare([saved(tmp_path / "train", content)])


def test_python_is_not_run_as_a_shell_script(tmp_path):
    with pytest.raises(HotlapError, match="write `python "):
        prepare([saved(tmp_path / "train.py", b"import os\n")])


@pytest.mark.parametrize(
    "start",
    [b"", b"\xef\xbb\xbf#!/bin/bash\n", b"\xef\xbb\xbf#!/usr/bin/env bash\n", b"#!/usr/bin/env -S A=1 bash -e\n"],
)
def test_a_bash_script_runs_under_bash(tmp_path, start):
    command, _ = prepare([saved(tmp_path / "train", start + BASH_ONLY), "c"])
    assert subprocess.run(command.arguments, executable=command.program, capture_output=True).stdout == b"b c\n"


def test_grab_refuses_such_a_script_before_the_wait(machine):
    machine.only_free()
    assert "pythn" in machine.grab(run=[saved(machine.root / "train", b"#!/usr/bin/env pythn\n")]).failure()


@pytest.mark.parametrize(
    ("text", "server"),
    [
        ("bash -c 'tmux new -d ./train'", "tmux"),
        ("cd runs && /usr/bin/docker exec box ./train", "docker exec"),
        ("screen -S runs -X stuff ./train", "screen"),
        ("systemd-run --user ./train", "systemd-run"),
        ("systemd-run --user --scope ./train", None),
        ("screen -dm ./train", None),
        ("python train.py --name tmux --note 'docker run'", None),
    ],
)
def test_work_that_is_handed_to_a_server_gets_a_warning(text, server):
    assert [server in warning for warning in warnings(text)] == ([True] if server else [])


shell_text = st.text("a1 \t=$'\"\\`#&|;(){}<>é", max_size=12)


@quick
@given(
    st.lists(
        st.tuples(shell_text, st.lists(shell_text, max_size=3), st.sampled_from(["&&", "||", "|", ";", "&"])),
        max_size=3,
    ),
    shell_text,
)
def test_quoted_commands_come_back_as_they_were_written(parts, comment):
    line = "".join(f"A={shlex.quote(value)} run {shlex.join(words)} 2>&1{end}" for value, words, end in parts)
    expected = [SimpleCommand(["run", *words], [f"A={value}"], ["1"], end) for value, words, end in parts]
    assert split(f"{line} #{comment}") == [*expected, SimpleCommand()]
    assert split(comment)[-1].operator == ""


@quick
@given(st.lists(st.sampled_from([b"#!", b"/usr/bin/env", b"sh", b" ", b"-S", b"\r", b"\n"]) | st.binary(max_size=3)))
def test_any_script_is_refused_clearly_or_has_a_program(tmp_path_factory, parts):
    with suppress(HotlapError):
        command, _ = prepare([saved(tmp_path_factory.getbasetemp() / "script", b"".join(parts))])
        assert os.access(command.program, os.X_OK)

import errno
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import hotlap
from hotlap import HotlapError, files
from hotlap.files import SAVED_START, write_atomically
from hotlap.tuning.saved import Archive

KILLED = """
import os, pathlib, signal, sys
from hotlap import files
path = pathlib.Path(sys.argv[1])
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
with files.scratch_folder(path.parent, is_draft=True):
    files.write_atomically(path, b"half")
"""


@pytest.fixture
def path(tmp_path):
    (file := tmp_path / "file").write_bytes(b"earlier")
    return file


@pytest.fixture
def tuned(quick):
    return hotlap.tune(nn.Sequential(nn.Linear(2, 2)).eval(), [torch.ones(1, 2)], backends=["eager"])


def test_saving_onto_a_pipe_writes_into_it(tuned, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        hotlap.save(tuned, pipe)
        assert pipe.is_fifo() and Archive.from_bytes(reader.read(), pipe).data["report"]["target"] == "Sequential"


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_the_mode(tuned, path, mode):
    path.write_bytes(SAVED_START)
    path.chmod(mode)
    hotlap.save(tuned, path)
    assert path.stat().st_mode & 0o777 == mode and Archive.read(path).data["modules"]


def test_a_new_file_has_the_usual_mode(path):
    write_atomically(new := path.with_name("new"), b"data")
    assert new.stat().st_mode == path.stat().st_mode


def test_a_terminal_is_written_to():
    reader, writer = os.openpty()
    write_atomically(terminal := Path(os.ttyname(writer)), b"data")
    assert os.read(reader, 9) == b"data" and terminal.is_char_device()
    os.close(reader)
    os.close(writer)


def test_an_open_descriptor_is_written_where_it_stands(path):
    with path.open("ab") as file:
        write_atomically(Path(f"/dev/fd/{file.fileno()}"), b", later")
    assert path.read_bytes() == b"earlier, later"


def test_a_descriptor_for_reading_is_refused(path):
    with path.open("rb") as file, pytest.raises(HotlapError, match="cannot write"):
        files.check_writable(Path(f"/dev/fd/{file.fileno()}"))


@pytest.mark.parametrize("data", [b"short", b"longer than before"])
@pytest.mark.parametrize("make_link", [Path.symlink_to, Path.hardlink_to])
def test_links_stay_links(path, make_link, data):
    make_link(link := path.with_name("link"), path)
    write_atomically(link, data)
    assert link.samefile(path) and path.read_bytes() == data


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize("may_chown", [True, False])
def test_a_file_keeps_its_owner(path, monkeypatch, may_chown):
    os.chown(path, 1234, 5678)
    if not may_chown:
        monkeypatch.setattr(os, "chown", Mock(side_effect=PermissionError))
    write_atomically(path, b"data")
    assert (path.stat().st_uid, path.stat().st_gid, path.read_bytes()) == (1234, 5678, b"data")
    assert list(path.parent.iterdir()) == [path]


def test_a_read_only_file_is_refused(path):
    path.chmod(0o444)
    with pytest.raises(HotlapError, match="read-only"):
        write_atomically(path, b"data")
    assert path.read_bytes() == b"earlier"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("loop", "symbolic links"),
        ("dangling", "create the folder"),
        ("file/x", "create the folder"),
        ("x" * 300, "long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_name_that_cannot_be_written_gets_its_cause(path, name, message):
    path.with_name("loop").symlink_to("loop")
    path.with_name("dangling").symlink_to("missing/file")
    with pytest.raises(HotlapError, match=message):
        files.check_replaceable(path.parent / name, SAVED_START)


@pytest.mark.parametrize("linked", [False, True])
def test_a_write_that_finds_no_room_leaves_the_file_as_it_was(path, linked):
    if linked:
        path.with_name("link").hardlink_to(path)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, before[1]))
    try:
        with pytest.raises(HotlapError, match=os.strerror(errno.EFBIG)):
            write_atomically(path, bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert path.read_bytes() == b"earlier" and not list(path.parent.glob(".hotlap-*"))


def test_the_drafts_of_a_killed_process_go_with_the_next_write(path):
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"earlier" and len(list(path.parent.glob(".hotlap-*"))) == 2
    write_atomically(path, b"data")
    assert list(path.parent.iterdir()) == [path]


def test_only_abandoned_drafts_are_removed(path):
    old = [".hotlap-" + "a" * 32, ".hotlap-00000000-999999999-old", ".hotlap-notes"]
    for name in [*old, ".hotlap-00000000-999999999-new"]:
        path.with_name(name).touch()
    for name in old:
        os.utime(path.with_name(name), (0, 0))
    with files.scratch_folder(path.parent, is_draft=True) as in_use:
        write_atomically(path, b"data")
        left = {one.name for one in path.parent.glob(".hotlap-*")}
    assert left == {".hotlap-notes", ".hotlap-00000000-999999999-new", in_use.name}

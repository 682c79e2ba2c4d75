"""Several requests at once: order, partial holds, intruders, suspension, and junk in the shared folder."""

import json
import os
import signal
import stat
import time

import pytest

from hotlap.errors import HotlapError
from hotlap.gpus import folder

from .machine import STAY, USERS, until, uuid


def test_cards_are_held_one_by_one_as_they_come_free(machine):
    machine.only_free(3, 6)
    stranger = machine.stranger(6)
    grab = machine.grab("--n", 3).says("holding GPU 3")
    assert machine.filled() == [3]
    stranger.finish()
    grab.says("holding GPUs 3,6")
    assert machine.filled() == [3, 6]
    machine.card(0)
    assert grab.result() == "0,3,6"
    assert machine.contexts() == {}


def test_a_small_request_does_not_overtake_a_large_one(machine):
    machine.only_free(0)
    large = machine.grab("--n", 2, run=STAY).says("holding GPU 0")
    small = machine.grab().says("place 2").says(f"GPU 0 held for {machine.user} (pid {large.pid}")
    machine.card(1)
    assert (large.line(), small.out) == ("0,1", "")
    large.finish()
    assert small.result() == "0"


def test_a_request_does_not_block_cards_that_it_cannot_use(machine):
    machine.only_free(0, 5)
    machine.grab("--n", 2, "--gpus", "0,1").says("holding GPU 0")
    assert machine.grab("--timeout", 0).result() == "5"


@pytest.mark.parametrize("suspension", [signal.SIGTSTP, signal.SIGSTOP])
def test_a_suspended_waiter_lets_go_is_passed_over_and_gets_its_place_back(machine, suspension):
    machine.only_free(0, 1)
    first = machine.grab("--n", 3, preexec_fn=lambda: signal.signal(signal.SIGTSTP, signal.SIG_DFL))
    first.says("holding GPUs 0,1")
    os.killpg(first.pid, suspension)
    until(lambda: not machine.contexts())
    assert [(entry["state"], entry["holds"]) for entry in machine.status()["queue"]] == [("suspended", [])]
    assert machine.grab().result() == "0"

    # The later request now has the partial set that the earlier one needs: the makings of a deadlock.
    second = machine.grab("--n", 3).says("place 2 in the queue, holding GPUs 0,1")
    os.killpg(first.pid, signal.SIGCONT)
    second.says("GPUs 0,1 held for")
    machine.card(2)
    assert first.result() == "0,1,2"
    assert second.result() == "0,1,2"


def test_a_waiter_whose_process_is_out_of_sight_is_passed_over_once_it_falls_silent(machine):
    machine.only_free()
    grab = machine.grab("--interval", 60).says("waiting")
    grab.send_signal(signal.SIGSTOP)
    (record,) = machine.state.glob("request-*/record.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"pid": 5_000_000}))  # as from another container
    assert machine.status()["queue"][0]["state"] == "waiting"
    os.utime(record.parent, (0, time.time() - 600))
    assert machine.status()["queue"][0]["state"] == "suspended"


def test_after_max_hold_it_releases_lets_others_run_and_holds_again(machine):
    machine.only_free(0, 1)
    large = machine.grab("--n", 3, "--max_hold", 2).says("holding GPUs 0,1")
    small = machine.grab()
    large.says(
        "released GPUs 0,1 after 2s with an incomplete set; keeping the place in the queue, and holding again in 2s"
    )
    assert small.result() in ("0", "1")
    until(lambda: "place 1 in the queue, holding GPUs 0,1" in large.err.split("released", 1)[1], lambda: large.err)
    machine.card(2)
    assert large.result() == "0,1,2"


def test_a_stranger_who_lands_on_a_held_card_gets_it_and_is_left_alone(machine):
    grab = machine.grab("--gpus", 0, "--otime", "1h").says("starting after")
    stranger = machine.stranger(0)
    grab.says("let go of GPU 0").says(f"pid {stranger.pid}")
    assert (list(machine.contexts()[0]), stranger.poll()) == ([stranger.pid], None)
    assert stranger.finish() == 0
    until(lambda: machine.filled() == [0])


def test_a_hold_that_is_killed_is_made_again(machine):
    machine.grab("--gpus", 0, "--otime", "1h").says("starting after")
    (holder,) = machine.contexts()[0]
    os.kill(holder, signal.SIGKILL)
    until(lambda: machine.filled() == [0] and holder not in machine.contexts().get(0, [holder]))
    assert machine.states()[0] == "held"


def test_a_card_that_cannot_be_held_gets_a_warning_and_is_still_kept_in_the_queue(machine):
    machine.only_free()
    machine.card(0, "unavailable")
    grab = machine.grab("--n", 2).says("can't hold GPU 0 (cuDevicePrimaryCtxRetain gave CUDA_ERROR_DEVICE_UNAVAILABLE)")
    assert "GPU 0 held for" in machine.grab("--timeout", 0).failure()
    machine.card(1)
    assert grab.result() == "0,1"


def test_junk_and_links_in_the_state_folder_are_survived_and_never_followed(machine):
    state, precious = machine.state, machine.root / "precious"
    state.mkdir()
    precious.mkdir()
    (precious / "file").write_text("untouched")
    (state / f"{uuid(0)}.0.lock").symlink_to(precious / "new")
    (state / f"{uuid(0)}.1.lock").symlink_to(precious / "file")
    os.mkfifo(state / f"{uuid(1)}.0.lock")
    (state / f"{uuid(2)}.0.lock").mkdir()
    (state / f"{uuid(3)}.0.lock").touch(0o600)
    (state / f"request-{0:016x}").symlink_to(precious)
    (state / f"request-{1:016x}").write_text("a file")
    (state / os.fsdecode(b"\xff\n")).touch()
    for number, make in enumerate(
        [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero"), lambda path: path.write_text("[" * 10**6)], 2
    ):
        home = state / f"request-{number:016x}"
        home.mkdir()
        make(home / "record.json")
        (home / "link").symlink_to(precious)
        os.utime(home, (0, 0))

    machine.grab("--n", 8, run=STAY).prints("0,1,2,3,4,5,6,7")
    assert machine.states() == ["reserved"] * 8
    assert [(path.name, path.read_text()) for path in precious.iterdir()] == [("file", "untouched")]


def test_a_job_whose_record_is_unreadable_keeps_its_card(machine):
    machine.grab("--gpus", 0, run=STAY).prints("0")
    (record,) = machine.state.glob("request-*/record.json")
    record.write_text('{"version": 2}')
    assert machine.states()[0] == "reserved"
    assert machine.grab("--gpus", "0,7", "--timeout", 0).result() == "7"


def test_a_waiter_whose_entry_is_deleted_keeps_its_place(machine):
    machine.only_free()
    grab = machine.grab().says("waiting")
    (record,) = machine.state.glob("request-*/record.json")
    before = record.read_text()
    record.unlink()
    until(record.exists)
    assert record.read_text() == before
    machine.card(0)
    assert grab.result() == "0"


def test_a_state_folder_that_cannot_be_written_is_named_with_the_mend(machine, as_root):
    machine.state.mkdir(0o755)
    error = machine.grab(user=USERS[0]).failure()
    assert f"{machine.state} (Permission denied)" in error
    assert "chmod 1777" in error


def test_the_default_folder_is_open_to_all_and_is_refused_if_it_is_a_link(tmp_path, monkeypatch):
    monkeypatch.delenv("HOTLAP_STATE_DIR", raising=False)
    monkeypatch.setattr(folder, "DEFAULT", tmp_path / "state")
    with folder.state_folder():
        assert stat.S_IMODE(folder.DEFAULT.stat().st_mode) == 0o1777
    folder.DEFAULT.rmdir()
    folder.DEFAULT.symlink_to(tmp_path)
    with pytest.raises(HotlapError, match="it is a link"):
        folder.state_folder()

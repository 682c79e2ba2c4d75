"""What has gone wrong for other tools that share GPUs: one or more tests for each known pitfall."""

import fcntl
import json
import os
import re
import signal
from contextlib import suppress

import pytest

from .machine import STAY, TOTAL, USERS, job, until, uuid


def test_the_drivers_reserved_memory_does_not_make_a_card_busy(machine):
    assert machine.status()["gpus"][0]["memory_used"] == 0
    assert machine.grab("--n", 8, "--timeout", 0).result() == "0,1,2,3,4,5,6,7"


def test_a_driver_without_the_newer_calls_still_tells_free_from_busy(machine):
    machine.driver("old")
    stranger = machine.stranger(0)
    machine.card(1, stray=642)
    gpus = machine.status()["gpus"]
    assert [gpu["state"] for gpu in gpus] == ["busy"] * 2 + ["free"] * 6
    assert gpus[0]["processes"][0]["pid"] == stranger.pid


def test_a_desktop_shell_does_not_make_a_card_busy(machine):
    machine.card(0, graphics=150)
    assert machine.grab("--gpus", 0, "--timeout", 0).result() == "0"


def test_the_threshold_is_100_mib_and_an_option(machine):
    machine.card(0, stray=100)
    machine.card(1, stray=99)
    assert machine.grab("--gpus", "0,1").result() == "1"
    assert machine.grab("--gpus", 0, "--max_used", "200MiB", "--timeout", 0).result() == "0"


def test_the_job_lands_on_the_reserved_card_although_cuda_counts_differently(machine):
    plain = machine.start(*job(), env={"CUDA_VISIBLE_DEVICES": "2"})
    assert json.loads(plain.result())["cards"] == [5]
    grabbed = machine.grab("--gpus", 2, run=job(), env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"})
    assert json.loads(grabbed.result())["cards"] == [2]


def test_visible_devices_are_integers_unless_uuids_are_asked_for(machine):
    assert machine.grab("--n", 2, "--gpus", f"{uuid(3)},6").result() == "3,6"
    by_uuid = json.loads(machine.grab("--n", 2, "--gpus", "3,6", "--uuids", run=job()).result())
    assert by_uuid == {"cards": [3, 6], "visible": f"{uuid(3)},{uuid(6)}"}


@pytest.mark.parametrize("option", ["--num_gpus=2", "--include", "--exclude", "--master_port"])
def test_deepspeed_options_that_drop_the_variable_get_a_warning(machine, option):
    (machine.root / "deepspeed").symlink_to("/bin/true")
    grab = machine.grab(run=["./deepspeed", option, "train.py"])
    grab.result()
    assert ("warning: given " + option.removesuffix("=2") in grab.err) == (option != "--master_port")


def test_deepspeed_inside_a_script_gets_the_warning_too(machine):
    script = machine.root / "train.sh"
    script.write_text("#!/bin/sh\nexit 0\ndeepspeed \\\n  --num_gpus $1 train.py\n")
    script.chmod(0o755)
    grab = machine.hotlap("grab", "--spath", "train.sh")
    grab.result()
    assert "warning: given --num_gpus" in grab.err


@pytest.mark.parametrize(("pids", "told"), [("host_pids", "not visible from here"), ("no_pids", "no visible process")])
def test_in_a_container_a_stranger_is_busy_and_our_own_hold_is_not(machine, pids, told):
    machine.driver(pids)
    first = machine.stranger(0)
    grab = machine.grab("--n", 2, "--gpus", "0,1").says("holding GPU 1").says(told)
    assert "let go" not in grab.err
    second = machine.stranger(1)
    grab.says("let go of GPU 1")
    first.finish()
    second.finish()
    assert grab.result() == "0,1"


def test_a_pid_that_cannot_be_resolved_is_busy_whatever_its_memory(machine):
    machine.driver("host_pids")
    machine.stranger(0)
    assert "not visible from here" in machine.grab("--gpus", 0, "--max_used", "10GB", "--timeout", 0).failure()


def test_holds_are_gone_before_a_job_starts_on_exclusive_cards(machine):
    machine.card(0, "exclusive")
    machine.card(1, "exclusive", stray=9000)
    grab = machine.grab("--n", 2, "--gpus", "0,1", run=job(int(TOTAL * 0.95))).says("holding GPU 0")
    machine.card(1, "exclusive")
    assert json.loads(grab.line())["cards"] == [0, 1]
    assert [list(users) for users in machine.contexts().values()] == [[grab.pid], [grab.pid]]


def test_a_job_that_has_not_touched_its_card_yet_keeps_it(machine):
    first = machine.grab("--gpus", 0, run=STAY).prints("0")
    second = machine.grab("--gpus", 0).says(f"GPU 0 reserved by {machine.user} (pid {first.pid}")
    assert (machine.contexts(), second.out) == ({}, "")
    first.finish()
    assert second.result() == "0"


def test_a_job_that_survives_a_dropped_link_keeps_its_card_until_it_is_killed(machine):
    grab = machine.grab("--gpus", 0, run=["sh", "-c", "trap '' HUP; echo up; exec cat"]).prints("up")
    os.killpg(grab.pid, signal.SIGHUP)
    assert machine.states()[0] == "reserved"
    grab.kill()
    grab.finish()
    assert machine.states()[0] == "free"


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGKILL])
def test_a_waiter_that_is_ended_leaves_nothing_held_or_queued(machine, ending):
    machine.only_free(0, 1)
    grab = machine.grab("--n", 3, preexec_fn=default_signals).says("holding GPUs 0,1")
    os.killpg(grab.pid, ending)
    assert grab.finish() in (-ending, 128 + ending)
    assert "Traceback" not in grab.err
    until(lambda: not machine.contexts())
    assert machine.status()["queue"] == []
    assert machine.grab("--n", 2).result() == "0,1"
    assert len(list(machine.state.glob("request-*"))) == 1  # the last job's: it swept the dead one away


def default_signals():
    """The tests themselves may run under nohup or in the background."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def test_a_lost_card_is_skipped_and_named_and_the_job_still_gets_the_right_one(machine):
    machine.card(1, "lost")
    assert machine.states() == ["free", "skipped"] + ["free"] * 6
    grab = machine.grab("--n", 7, run=job())
    assert json.loads(grab.result())["cards"] == [0, 2, 3, 4, 5, 6, 7]
    assert "skipping GPU 1: it does not answer (GPU is lost)" in grab.err
    assert "named by UUID" in grab.err


def test_a_card_lost_while_held_is_given_up_for_another(machine):
    machine.only_free(7)
    grab = machine.grab("--n", 2).says("holding GPU 7")
    machine.card(7, "lost")
    grab.says("GPU 7 skipped")
    machine.card(0)
    machine.card(1)
    assert grab.result() == "0,1"


@pytest.mark.parametrize(("kind", "reason"), [("mig", "MIG instances"), ("unified", "unified memory")])
def test_a_card_with_unknown_memory_is_never_free_and_says_why(machine, kind, reason):
    machine.card(0, kind)
    gpu = machine.status()["gpus"][0]
    assert (gpu["state"], gpu["memory_used"]) == ("skipped", None)
    assert reason in gpu["problem"]
    assert reason in machine.grab("--n", 8).failure()


def test_unified_memory_is_never_filled_even_if_nvml_reports_it(machine):
    machine.card(0, "integrated")
    grab = machine.grab("--gpus", 0, "--otime", 0.1)
    assert grab.result() == "0"
    assert "can't hold GPU 0 (its memory is the machine's own" in grab.err
    assert list((machine.root / "gpus" / "contexts").iterdir()) == []


def test_a_forgotten_process_is_shown_with_its_owner_memory_and_age(machine):
    stranger = machine.stranger(0, mib=642 - 520)
    error = machine.grab("--gpus", 0, "--timeout", 0).failure()
    assert re.search(
        rf"GPU 0 used by {machine.user} \(pid {stranger.pid}: .*python.*\) \[642 MiB, for \d+[sm]\]", error
    )


def test_another_users_lock_file_is_used_as_it_is_and_never_removed(machine, as_root):
    assert machine.grab("--gpus", 0, user=USERS[0]).result() == "0"
    lock = machine.state / f"{uuid(0)}.0.lock"
    before = lock.stat()
    assert (before.st_uid, before.st_mode & 0o777, machine.state.stat().st_mode & 0o7777) == (USERS[0], 0o644, 0o1777)
    assert machine.grab("--gpus", 0, "--otime", 0.1, user=USERS[1]).says("holding GPU 0").result() == "0"
    assert machine.grab("--gpus", 0, user=USERS[0]).result() == "0"
    assert (lock.stat().st_ino, lock.stat().st_ctime_ns) == (before.st_ino, before.st_ctime_ns)


def test_an_existing_lock_file_is_never_opened_with_o_creat(machine):
    """That is what fs.protected_regular refuses, and the kernel under test may have it off."""
    code = """
import os, hotlap
def audit(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".lock"):
        print(bool(arguments[2] & os.O_CREAT))
sys.addaudithook(audit)
with hotlap.claim():
    pass
"""
    machine.grab().result()
    assert set(machine.python(code).result().split()) == {"False"}


def test_a_job_keeps_the_state_folder_from_being_aged_out_of_tmp(machine):
    grab = machine.grab(run=STAY).prints("0")
    folder = os.open(machine.state, os.O_RDONLY)
    with pytest.raises(BlockingIOError):
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)  # systemd-tmpfiles' own test
    grab.finish()

    def is_let_go():
        with suppress(BlockingIOError):
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB) is None

    until(is_let_go)
    os.close(folder)

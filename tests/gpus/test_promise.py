"""A reservation lasts as long as its job, and a place as long as its request, whatever launchers and disks do."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from .machine import STAY, USERS, until

LAUNCHER = """
import subprocess, sys
subprocess.Popen(["/bin/cat"], {options})  # which closes the inherited locks
print("up", flush=True)
{then}
"""
COUNT_READS = """
import hotlap
from hotlap.gpus import queue, waiter
reads, entry = [], queue.Queue.entry
queue.Queue.entry = lambda self, name: reads.append(name) or entry(self, name)
def sleep(self, counts=[]):
    counts.append(len(reads))
    reads.clear()
    if len(counts) == 6:
        sys.exit(print(max(counts[1:])))
waiter._Waiter._sleep = sleep
with hotlap.claim():
    pass
"""
CROWD = """
import contextlib
from hotlap.gpus.nvml import Driver
from hotlap.gpus.queue import nearest_queue
with Driver() as driver, nearest_queue() as queue, contextlib.ExitStack() as stack:
    for _ in range({count}):
        stack.enter_context(queue.join("crowd", 1, tuple(card.uuid for card in driver.cards()), 2**20, 0.5))
    print("up")
    sys.stdin.read()
"""


def lose_the_folder(machine):
    shutil.rmtree(machine.state.rename(machine.root / "deleted"), ignore_errors=True)


@pytest.mark.parametrize(
    ("options", "then"),
    [("", ""), ("start_new_session=True", "import signal; signal.pause()"), ("env={}", "")],
    ids=["ends", "is killed like torchrun", "clears the environment"],
)
def test_a_worker_keeps_the_cards_after_its_launcher(machine, options, then):
    code = LAUNCHER.format(options=options, then=then)
    launcher = machine.grab("--gpus", 0, run=[sys.executable, "-c", code], start_new_session=True, process_group=None)
    launcher.prints("up")
    if then:
        os.killpg(launcher.pid, signal.SIGKILL)
    launcher.wait()
    second = machine.grab("--gpus", 0).says("GPU 0 reserved by")
    assert [child["command"] for child in machine.status()["gpus"][0]["reservation"]["kept_by"]] == ["/bin/cat"]
    assert second.out == ""
    launcher.finish()
    assert second.result() == "0"


@pytest.mark.slow
def test_a_worker_keeps_the_cards_of_a_claim_that_was_killed(machine):
    launch = LAUNCHER.format(options="", then="os.kill(os.getpid(), 9)")
    program = machine.python(f"import os, hotlap\nclaim = hotlap.claim(8)\nclaim.__enter__()\n{launch}")
    program.wait()
    assert machine.states() == ["reserved"] * 8
    program.finish()
    assert machine.grab("--n", 8).result()


def test_a_job_has_no_child_that_it_did_not_start(machine):
    grab = machine.grab(run=STAY).prints("0")
    assert psutil.Process(grab.pid).children() == []


@pytest.mark.slow
def test_a_job_keeps_its_card_and_waiters_their_order_when_the_state_folder_is_lost(machine):
    first = machine.grab("--gpus", 0, run=STAY).prints("0")
    waiters = [machine.grab("--gpus", 0).says(f"place {place}") for place in (1, 2)]
    (keeper,) = machine.keepers()
    keeper.suspend()  # so that the others look before the entry is back
    lose_the_folder(machine)
    until(lambda: [entry["pid"] for entry in machine.status()["queue"]] == [waiter.pid for waiter in waiters])
    assert "timed out" in machine.grab("--gpus", 0, "--timeout", 0).failure()
    keeper.resume()
    until(lambda: (machine.status()["gpus"][0]["reservation"] or {}).get("pid") == first.pid)
    assert [waiter.out for waiter in waiters] == ["", ""]
    first.finish()
    assert [waiter.result() for waiter in waiters] == ["0", "0"]


@pytest.mark.slow
def test_a_full_disk_costs_no_one_their_place(machine):
    library = machine.root / "full_disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("full_disk.c")], check=True)
    full = machine.root / "full"
    env = {"LD_PRELOAD": str(library), "FULL_DISK": str(full)}
    machine.only_free()
    first = machine.grab(run=STAY, env=env).says("place 1")
    second = machine.grab().says("place 2")
    full.touch()
    machine.card(0)
    until(lambda: full.stat().st_size > 5 or first.poll() is not None)
    error = machine.grab(env=env, stderr=subprocess.PIPE).communicate()[1].decode()
    assert "free some space" in error
    assert "chmod" not in error
    full.unlink()
    assert (first.line(), second.out) == ("0", "")


@pytest.mark.slow
def test_a_look_reads_as_many_entries_in_a_long_queue_as_in_a_short_one(machine):
    machine.only_free()
    machine.python(CROWD.format(count=10)).prints("up")
    assert int(machine.python(COUNT_READS).result()) <= 5
    machine.python(CROWD.format(count=200)).prints("up")
    assert int(machine.python(COUNT_READS).result()) <= 5


@pytest.mark.slow
def test_a_waiter_at_the_back_starts_when_all_ahead_of_it_have_died(machine):
    machine.only_free()
    crowd = machine.python(CROWD.format(count=200)).prints("up")
    grab = machine.grab().says("place 201")
    crowd.kill()
    machine.card(0)
    assert grab.result() == "0"


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_tmux_gets_a_warning_and_is_refused_once_its_server_runs(machine):
    tmux = ["tmux", "-S", machine.root / "tmux", "-f", "/dev/null"]
    try:
        grab = machine.grab(run=[*tmux, "new", "-d", "cat"])
        assert grab.finish() == 0
        assert "every later window: put hotlap inside" in grab.err
        machine.only_free()
        assert "tmux new -d 'hotlap grab --" in machine.grab(run=[*tmux, "new", "-d", "cat"]).failure()
    finally:
        subprocess.run([*tmux, "kill-server"], check=False)


def test_a_time_limit_never_ends_a_tmux_server(machine):
    grab = machine.grab("--max_time", 1, run=["bash", "-c", "tmux -S tmux new -d cat"])
    assert "whole tmux server" in grab.failure()
    (machine.root / "list").write_text("true\ntmux -S tmux new -d cat")
    assert "whole tmux server" in machine.hotlap("grab", "--max_time", 1, "--jobs", "list").failure()


def test_the_rest_of_a_pipeline_is_no_part_of_the_job(machine):
    grab = f"{sys.executable} -m hotlap grab --gpus 0 --interval 0.05 --"
    shell = machine.start("bash", "-c", f"set -m; {grab} echo x | xargs -I@ {grab} echo got @")
    assert shell.result() == "got x"


def test_both_versions_share_one_queue_in_order(machine, released):
    machine.only_free(0)
    versions = [{}, released, {}, released]
    grabs = [machine.grab(run=STAY, env=versions[0]).prints("0")]
    grabs += [machine.grab(run=STAY, env=env).says(f"place {place}") for place, env in enumerate(versions[1:], 1)]
    old = machine.status(env=released)
    new = machine.status()
    assert (new["version"], set(new)) == (old["version"], set(old))
    assert set(old["gpus"][0]) <= set(new["gpus"][0])
    assert set(old["queue"][0]) <= set(new["queue"][0])
    for status in (old, new):
        assert status["gpus"][0]["reservation"]["pid"] == grabs[0].pid
        assert [entry["pid"] for entry in status["queue"]] == [grab.pid for grab in grabs[1:]]
    for turn, grab in enumerate(grabs):
        assert grab.line() == "0"
        assert [later.out for later in grabs[turn + 1 :]] == [""] * (3 - turn)
        grab.finish()


def test_the_released_version_leaves_a_workers_card_alone_after_the_folder_is_lost(machine, released):
    code = LAUNCHER.format(options="", then="")
    machine.grab("--gpus", 0, run=[sys.executable, "-c", code]).wait()
    lose_the_folder(machine)
    until(lambda: list(machine.state.glob("request-*/record.json")))
    assert "GPU 0 reserved by" in machine.grab("--gpus", 0, "--timeout", 0, env=released).failure()


def test_a_worker_keeps_the_cards_from_another_user(machine, as_root, public_python):
    code = LAUNCHER.format(options="start_new_session=True", then="")
    launcher = machine.grab("--gpus", 0, run=[public_python()[0], "-S", "-c", code], user=USERS[0])
    assert launcher.wait() == 0, launcher.err
    second = machine.grab("--gpus", 0, user=USERS[1]).says("GPU 0 reserved by")
    assert second.out == ""
    launcher.finish()
    assert second.result() == "0"

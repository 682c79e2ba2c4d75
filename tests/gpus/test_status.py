import json
import os
import signal
import subprocess

import psutil
import pytest

from hotlap.cli.status import _owners
from hotlap.gpus.family import identity
from hotlap.gpus.nvml import Card
from hotlap.gpus.queue import Entry
from hotlap.gpus.record import Phase, Record
from hotlap.gpus.scene import Scene
from hotlap.gpus.status import _card
from hotlap.gpus.text import GIB

from .machine import STAY, TOTAL, until, uuid


def test_status_shows_every_kind_of_owner_and_the_queue(machine):
    stranger = machine.stranger(0, mib=1528)
    running = machine.grab("--gpus", 1, run=STAY).prints("1")
    waiter = machine.grab("--n", 2, "--gpus", "1,2").says("holding GPU 2")
    machine.card(3, "mig")

    status = machine.status()
    busy, reserved, held = status["gpus"][:3]
    assert status["version"] == 1
    assert [gpu["state"] for gpu in status["gpus"]] == ["busy", "reserved", "held", "skipped"] + ["free"] * 4
    assert (busy["uuid"], busy["memory_used"], busy["memory_total"], busy["load"]) == (uuid(0), 2**31, TOTAL << 20, 87)
    assert [(process["pid"], process["user"]) for process in busy["processes"]] == [(stranger.pid, machine.user)]
    assert (reserved["reservation"]["pid"], held["held_for"]["pid"]) == (running.pid, waiter.pid)
    (entry,) = status["queue"]
    assert (entry["place"], entry["pid"], entry["n"], entry["eligible"], entry["holds"]) == (
        1,
        waiter.pid,
        2,
        [1, 2],
        [2],
    )

    rows = [" ".join(line.split()) for line in machine.hotlap("status").result().splitlines()]
    assert rows[1].startswith(f"0 Simulated busy 2.0/80 GiB 87% {machine.user} for ")
    assert f"pid {running.pid}: sh -c" in rows[2]
    assert f"pid {waiter.pid}" in rows[3]
    assert rows[4].endswith("it is split into MIG instances")
    assert rows[-1].startswith(f"1 {machine.user} 2 of 1,2 2 waiting")


@pytest.mark.parametrize("memory", [0, 10 * GIB])
def test_a_jobs_child_is_no_other_user_of_its_card(memory):
    pid, born = identity(os.getpid())
    record = Record(
        arrived=0,
        since=0,
        pid=pid,
        born=born,
        command="train",
        count=1,
        eligible=("0",),
        max_used=0,
        interval=1,
        phase=Phase.RUNNING,
        cards=("0",),
        memory=memory,
    )
    job = Entry("job", os.getuid(), record)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        card = Card(0, "0", total=80 * GIB, processes={child.pid: GIB, os.getppid(): GIB})
        gpu = _card(card, 0, Scene([card], [], {"0": job}, {}, sharers={"0": [job]} if memory else {}), {})
    assert {process["pid"]: process["job"] for process in gpu["processes"]} == {child.pid: pid, os.getppid(): None}
    own, stranger = _owners(gpu)
    assert f"(pid {pid}: train)" in own
    assert f"(pid {os.getppid()}: " in stranger


def test_a_leftover_child_keeps_the_reservation_and_is_named(machine):
    grab = machine.grab("--gpus", 0, run=["sh", "-c", "sleep 120 & echo $!"])
    child = psutil.Process(int(grab.result()))
    try:
        reservation = machine.status()["gpus"][0]["reservation"]
        assert reservation["leftover"]
        assert [process["pid"] for process in reservation["kept_by"]] == [child.pid]
        assert f"(pid {child.pid}: sleep 120)" in machine.hotlap("status").result().split("leftover child")[1]
        assert "a leftover child of" in machine.grab("--gpus", 0, "--timeout", 0).failure()
    finally:
        child.kill()
    assert machine.grab("--gpus", 0).result() == "0"


def test_other_peoples_text_is_printed_as_plain_text(machine):
    machine.grab("--gpus", 0, run=STAY).prints("0")
    (record,) = machine.state.glob("request-*/record.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"command": "[/red]:smile:\x1b[2J\n\u202e\ud800"}))
    assert "[/red]:smile:?[2J???" in machine.hotlap("status").result()
    assert "[/red]:smile:?[2J???" in machine.grab("--gpus", 0, "--timeout", 0).failure()


def test_watch_follows_changes_until_it_is_interrupted(machine):
    interruptible = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    table = machine.hotlap("status", "--watch", **interruptible).prints("Nobody is waiting")
    lines = machine.hotlap("status", "--watch", "--json")
    assert json.loads(lines.line())["gpus"][4]["state"] == "free"
    machine.stranger(4)
    table.prints("busy")
    until(lambda: json.loads(lines.out.split("\n")[-2])["gpus"][4]["state"] == "busy")
    table.send_signal(signal.SIGINT)
    table.finish()
    assert table.err.strip() == ""

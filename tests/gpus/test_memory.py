"""`--memory`: several jobs on one card."""

import json
import sys
from dataclasses import replace

import pytest

from hotlap.gpus.nvml import CONTEXT, Card
from hotlap.gpus.plan import allot
from hotlap.gpus.queue import Entry
from hotlap.gpus.record import Phase, Record
from hotlap.gpus.scene import Scene, admits
from hotlap.gpus.sharing import room
from hotlap.gpus.text import GIB

from .machine import STAY, job, until
from .test_lists import gate, listed, where

CARD = Card(0, "0", total=80 * GIB)
UNSEEN = 5_000_000  # a pid from another container


def entry(name, gib, phase=Phase.WAITING, cards=(), count=1, eligible=("0", "1", "2")):
    return Entry(name, 0, Record(0, 0, UNSEEN, 0, "", count, eligible, GIB, 0.5, phase, cards, gib * GIB))


def test_six_listed_jobs_of_20_gb_run_three_at_a_time(machine):
    run = listed(machine, [gate(name) for name in "abcdef"], "--gpus", 0, "--memory", "20GB")
    for started, following in (("abc", "d"), ("def", "")):
        assert [where(machine, name) for name in started] == ["0"] * 3
        if following:
            run.says(f"pid {machine.status()['gpus'][0]['shares'][2]['pid']}")  # is in the fourth one's way
            assert not (machine.root / following).exists()
        for name in started:
            (machine.root / f"{name}.go").touch()
    assert run.result() == "6 of 6 succeeded"


@pytest.mark.slow
def test_real_use_counts_and_status_shows_who_is_over(machine):
    modest = machine.grab("--memory", "10GiB", run=job(1000)).prints("cards")
    greedy = machine.grab("--memory", "10GiB", run=["sh", "-c", '"$@"; :', "sh", *job(50_000)]).prints("cards")
    gpu = machine.status()["gpus"][0]
    assert [(share["pid"], share["memory"], share["memory_used"] >> 20, share["over"]) for share in gpu["shares"]] == [
        (modest.pid, 10 * GIB, 1520, False),
        (greedy.pid, 10 * GIB, 50_520, True),
    ]
    shown = machine.hotlap("status").result()
    assert "[1.5 GiB of 10.0 GiB]" in shown
    assert "[49.3 GiB of 10.0 GiB, over its share]" in shown
    assert machine.grab("--memory", "20GiB").result() == "1"
    assert greedy.poll() is None


@pytest.mark.parametrize("is_old", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_shares_and_whole_requests_take_turns(machine, request, is_old):
    env = request.getfixturevalue("released") if is_old else {}
    machine.only_free(0)
    first = machine.grab("--memory", "1GB", run=STAY).prints("0")
    whole = machine.grab(run=STAY, env=env).says("place 1")
    later = machine.grab("--memory", "1GB").says("place 2")
    first.finish()
    assert whole.line() == "0"
    later.says(f"GPU 0 reserved by {machine.user} (pid {whole.pid}")
    assert later.out == ""
    whole.finish()
    assert later.result() == "0"


@pytest.mark.slow
def test_a_request_for_two_shares_holds_the_empty_card_and_joins_the_shared_one(machine):
    machine.only_free(0)
    machine.grab("--memory", "30GB", run=job()).prints("cards")
    pair = machine.grab("--n", 2, "--memory", "30GB", run=job()).says("waiting")
    assert machine.filled() == []
    machine.card(5)
    assert json.loads(pair.line())["cards"] == [0, 5]
    wide = machine.grab("--n", 2, "--gpus", "0,6", "--memory", "30GB", run=job())
    machine.card(6)
    until(lambda: machine.filled() == [6])
    pair.finish()
    assert json.loads(wide.line())["cards"] == [0, 6]


@pytest.mark.slow
def test_a_stranger_on_a_shared_card_counts_in_full(machine):
    machine.grab("--memory", "30GiB", run=STAY).prints("0")
    machine.stranger(0, mib=30 * 1024)
    assert "room for 16" in machine.grab("--gpus", 0, "--memory", "20GiB", "--timeout", 0).failure()


@pytest.mark.slow
def test_a_claim_inside_a_share_does_not_wait_for_the_card_to_empty(machine):
    machine.grab("--memory", "1GB", run=job()).prints("cards")
    code = "import hotlap\nwith hotlap.claim(timeout=0) as gpus: print(gpus)"
    assert machine.grab("--memory", "1GB", run=[sys.executable, "-c", code]).result() == "[0]"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["90GB"], "only 79.6 GiB"), (["0GB"], "what the job needs"), (["1GB", "--otime", 1], "leave one of them out")],
)
@pytest.mark.slow
def test_a_hopeless_share_is_refused(machine, arguments, cause):
    assert cause in machine.grab("--memory", *arguments).failure()


@pytest.mark.parametrize(
    ("used", "counted"), [(0, 40 * GIB + 2 * CONTEXT), (38, 40 * GIB + 2 * CONTEXT), (60, 60 * GIB)]
)
def test_in_a_container_the_larger_of_the_declared_and_the_used_sum_counts(used, counted):
    card = replace(CARD, used=used * GIB, processes={UNSEEN + 1: used * GIB}, clients=2)
    assert room(card, [entry("a", 20), entry("b", 20)]) == CARD.total - counted - CONTEXT


def test_an_exclusive_card_and_one_with_an_undeclared_job_have_no_room():
    assert room(replace(CARD, exclusive=True), [entry("a", 1)]) == 0
    assert room(CARD, [entry("a", 1), entry("b", 0)]) == 0


def test_of_two_requests_that_are_ready_at_once_each_counts_the_other():
    one, other = (entry(name, 50, Phase.READY, ("0",)) for name in "ab")
    assert admits(Scene([CARD], [one], {}, {}), CARD, "a", one.record)
    assert not admits(Scene([CARD], [one, other], {}, {}), CARD, "a", one.record)


def test_the_fullest_card_is_joined_unless_an_earlier_request_is_waiting_for_it():
    cards = [replace(CARD, index=index, uuid=str(index)) for index in range(3)]
    running = dict.fromkeys("012", entry("job", 1, Phase.RUNNING))

    def last_gets(*waiters):
        scene = Scene(cards, list(waiters), running, {}, room={"0": 50 * GIB, "1": 20 * GIB, "2": 5 * GIB})
        return [card.index for card in allot(scene, lambda *_: 0).get(waiters[-1].name, [])]

    small = entry("small", 10)
    assert last_gets(small) == [1]
    assert last_gets(entry("whole", 0, eligible=("1",)), small) == [0]
    assert last_gets(entry("large", 60), small) == []
    assert last_gets(replace(entry("whole", 0), suspended=True), small) == [1]

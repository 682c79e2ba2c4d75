"""`hotlap grab --jobs`, and the commands for one's own jobs."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotlap.errors import HotlapError
from hotlap.gpus import history, joblist, termination
from hotlap.gpus.family import Family, identity
from hotlap.gpus.history import JobRecord

from .machine import STAY, until
from .test_pitfalls import default_signals
from .test_properties import json_values, quick

CLEAN = "# a sweep\necho 'é  a'\n\nexit 3\n"


def gate(name):
    """A command that says where it runs, and stays until the test makes the file `name`.go."""
    return f"echo $CUDA_VISIBLE_DEVICES >{name}; until [ -e {name}.go ] || [ ! -e {name} ]; do sleep 0.05; done"


def where(machine, name):
    path = machine.root / name
    return until(lambda: path.exists() and path.read_text().strip())


def listed(machine, lines, *options, **settings):
    (machine.root / "jobs.txt").write_text("\n".join(lines))
    return machine.hotlap("grab", "--interval", 0.05, "--jobs", "jobs.txt", *options, **settings)


def table(machine):
    """{id: [state, status]}"""
    rows = [re.split(r"  +", line) for line in machine.hotlap("jobs").result().splitlines()[1:]]
    return {row[0]: row[1:3] for row in rows}


def test_a_list_logs_each_job_sums_up_and_resumes_what_has_not_succeeded(machine):
    lines = ["echo a >>ran; echo $CUDA_VISIBLE_DEVICES; echo oops >&2", "echo b >>ran; test -e mended || exit 3"]
    first = listed(machine, lines, "--n", 2, "--gpus", "4,5")
    assert first.finish() == 1
    failure, counts = first.out.splitlines()
    assert failure.startswith(f"{first.pid}.2 failed with status 3: echo b")
    assert counts == "1 of 2 succeeded, 1 failed"
    assert [log.read_text() for log in machine.root.glob("jobs.txt.logs/*/1.log")] == ["4,5\noops\n"]
    assert list(table(machine).values()) == [["failed", "1"], ["succeeded", "0"], ["failed", "3"]]

    (machine.root / "mended").touch()
    again = listed(machine, ["# edited", *reversed(lines), lines[0]], "--resume", "--parallel", 1)
    assert again.result() == "2 of 2 succeeded, 1 had succeeded before"
    assert (machine.root / "ran").read_text().split() == ["a", "b", "b", "a"]


def test_the_log_of_a_job_that_never_started_says_why(machine):
    machine.only_free()
    run = listed(machine, ["true"], "--timeout", 0)
    assert run.finish() == 1
    (log,) = machine.root.glob("jobs.txt.logs/*/1.log")
    assert log.read_text().splitlines() == [line for line in run.err.splitlines() if line.startswith("error: ")] != []


def test_lists_of_one_name_have_logs_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("x").mkdir()
    Path("link").symlink_to("x")

    def logs(*paths):
        return {joblist.default_logs(Path(path)) for path in paths}

    assert logs("jobs.txt", tmp_path / "jobs.txt") == {Path("jobs.txt.logs")}
    assert len(logs("jobs.txt", "x/jobs.txt", "y/jobs.txt")) == 3
    assert len(logs("x/jobs.txt", "link/jobs.txt", tmp_path / "x/jobs.txt")) == 1


def test_a_fresh_run_forgets_only_its_own_successes(tmp_path):
    successes = joblist.Successes(tmp_path)
    for command in "abcc":
        successes.add(command)
    successes.forget({1: "b", 2: "c", 3: "d"})
    successes.add("c")
    assert successes.missing(dict(enumerate("abccd"))) == {1: "b", 3: "c", 4: "d"}
    os.close(successes.descriptor)


@pytest.mark.slow
def test_a_long_list_has_one_place_and_ends_with_ctrl_c(machine):
    machine.only_free(2, 6)
    run = listed(
        machine, [gate(f"job{number}") for number in range(3)] + ["touch job3"] * 997, preexec_fn=default_signals
    )
    assert [where(machine, "job0"), where(machine, "job1")] == ["2", "6"]
    run.says("place 1")
    other = machine.grab(run=STAY).says("place 2")
    assert "is still running" in machine.hotlap("grab", "--jobs", "jobs.txt", "--resume").failure()
    (machine.root / "job0.go").touch()
    assert where(machine, "job2") == "2"
    (machine.root / "job1.go").touch()
    assert other.line() == "6"
    run.says(f"job {run.pid}.2 succeeded").send_signal(signal.SIGINT)
    assert run.finish() == 130
    assert run.out.endswith("2 of 1000 succeeded, 998 cancelled\n")
    assert machine.grab("--gpus", 2).result() == "2"
    assert not (machine.root / "job3").exists()


@pytest.mark.slow
def test_a_detached_list_heeds_parallel_and_its_jobs_can_be_cancelled(machine):
    lines = [f"setsid sleep 600 & echo $! >worker; {gate('a')}", "touch b", gate("c"), "touch d"]
    own = listed(machine, lines, "--detach", "--parallel", 1).result()
    where(machine, "a")
    assert [state for state, _ in table(machine).values()] == ["running", "running", "pending", "pending", "pending"]
    worker = identity(int(where(machine, "worker")))
    machine.hotlap("cancel", f"{own}.2").result()
    assert machine.hotlap("cancel", f"{own}.1").result() == f"job {own}.1 cancelled"
    assert identity(worker[0]) != worker
    where(machine, "c")
    follower = machine.hotlap("logs", own, "--follow")
    machine.hotlap("cancel", own).result()
    assert follower.result().endswith("0 of 4 succeeded, 4 cancelled")
    assert not (machine.root / "b").exists()
    assert not (machine.root / "d").exists()


def test_a_detached_job_keeps_its_output_and_status(machine):
    own = machine.grab("--detach", run=["sh", "-c", f"printf '\\303\\251'; {gate('a')}; echo end; exit 7"]).result()
    waiting = machine.hotlap("wait", own)
    follower = machine.hotlap("logs", own, "--follow").prints("é")
    assert waiting.poll() is None
    (machine.root / "a.go").touch()
    assert (waiting.finish(), waiting.out) == (7, f"job {own} failed with status 7\n")
    assert follower.result().endswith("reserved GPU 0\néend")
    assert table(machine) == {own: ["failed", "7"]}
    assert "you have no job" in machine.hotlap("cancel", os.getpid()).failure()


@pytest.mark.slow
def test_a_job_whose_watcher_was_killed_can_be_cancelled_and_is_never_called_a_success(machine):
    ids = [machine.grab("--detach", run=["sh", "-c", gate(name)]).result() for name in "ab"]
    for own, name in zip(ids, "ab", strict=True):
        where(machine, name)
        psutil.Process(int(own)).parent().kill()
    machine.hotlap("cancel", ids[0]).result()
    (machine.root / "b.go").touch()
    assert "was killed" in machine.hotlap("wait", ids[1]).failure()
    assert "may still run" in machine.hotlap("cancel", ids[1]).failure()
    assert table(machine) == {ids[0]: ["cancelled", "-"], ids[1]: ["lost", "-"]}


@pytest.mark.slow
def test_a_suspended_watcher_keeps_no_card_and_a_killed_one_costs_no_place(machine):
    running = machine.grab("--detach", "--gpus", 0, run=["sh", "-c", gate("a")]).result()
    where(machine, "a")
    waiting = machine.grab("--detach", "--gpus", 0, run=["touch", "b"]).result()
    psutil.Process(int(running)).parent().suspend()
    psutil.Process(int(waiting)).parent().kill()
    (machine.root / "a.go").touch()
    until((machine.root / "b").exists)


@pytest.mark.slow
def test_a_list_keeps_its_text_in_an_ascii_locale(machine):
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert listed(machine, ["echo 'é' >said"], env=env).result() == "1 of 1 succeeded"
    assert (machine.root / "said").read_bytes() == "é\n".encode()


def test_max_time_ends_the_job_and_its_workers(machine):
    grab = machine.grab("--max_time", 0.3, run=["sh", "-c", "setsid sleep 600 & wait"])
    assert grab.wait(60) == -signal.SIGTERM
    assert "--max_time 0s is up" in grab.err
    until(lambda: not machine.keepers())


@pytest.mark.slow
def test_a_listed_job_that_stops_politely_at_max_time_has_not_succeeded(machine):
    run = listed(machine, ["trap 'echo saved; exit 0' TERM; sleep 600 & wait"], "--max_time", 3)
    assert run.finish() == 1
    assert run.out.endswith("0 of 1 succeeded, 1 timed out\n")
    assert machine.hotlap("logs", f"{run.pid}.1").result().endswith("SIGKILL after 30s\nsaved")


def test_a_job_that_ignores_sigterm_is_killed_and_a_bystander_is_not():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        script = "trap 'echo asked' TERM; echo up; while :; do sleep 0.05; done"
        with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as job:
            job.stdout.readline()
            ending = termination.Termination(Family(*identity(job.pid), None))
            assert (job.stdout.readline(), ending.is_over()) == (b"asked\n", False)
            ending.hurry()
            ending.finish()
        assert (job.returncode, bystander.poll()) == (-signal.SIGKILL, None)


def test_inside_a_slurm_allocation_a_list_shares_out_its_gpus(machine):
    env = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "2,5"}
    run = listed(machine, [gate("a"), gate("b"), "echo $CUDA_VISIBLE_DEVICES >c"], env=env)
    assert [where(machine, "a"), where(machine, "b")] == ["2", "5"]
    (machine.root / "b.go").touch()
    assert where(machine, "c") == "5"
    (machine.root / "a.go").touch()
    assert run.result() == "3 of 3 succeeded"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--jobs", "missing"], "can't read missing"),
        (["--jobs", "jobs.txt", "true"], "both --jobs and a command"),
        (["--jobs", "jobs.txt", "--n", 9, "--detach"], "this machine has 8"),
        (["--jobs", "jobs.txt", "--log", "jobs.txt"], "can't keep logs"),
        (["--resume", "true"], "add --jobs"),
        (["--max_time", 0, "true"], "above zero"),
    ],
)
@pytest.mark.slow
def test_bad_options_are_refused_at_once(machine, arguments, cause):
    (machine.root / "jobs.txt").write_text("touch ran")
    assert cause in machine.hotlap("grab", *arguments).failure()
    assert not (machine.root / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", " \t\r\n").encode().rstrip(),
    ],
)
def test_a_list_means_the_same_however_it_was_saved(content):
    assert joblist.parse(content, "jobs") == {2: "echo 'é  a'", 4: "exit 3"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n# nothing\n", "has no commands"),
        (b"\x7fELF\0\1", "is not text"),
        (b"true\ntrue \\\n --more", "line 2 ends in a backslash"),
        (b"true\necho 'open\necho shut'", "line 2: the shell can't read it"),
        (b"true\nSEED=1 pythn train.py", 'line 2: command "pythn" not found'),
        (b"./missing.sh 1", "line 1: ./missing.sh does not exist"),
        (b"~/nosuch.sh", "line 1: /.*nosuch.sh does not exist"),
        (b'"nosuch" x', '"nosuch" not found'),
        (b'A="b c" PYTHONPATH=$(pwd -P) nosuch x', '"nosuch" not found'),
        (b"2>log nosuch|cat", '"nosuch" not found'),
    ],
)
def test_a_line_that_can_never_start_is_named(content, cause):
    with pytest.raises(HotlapError, match=cause):
        joblist.check(joblist.parse(content, "jobs"), "jobs", programs=True)


@pytest.mark.parametrize(
    ("mend", "lines"),
    [
        ("drop the `&`", ["nohup train >log 2>&1 &", "a & b& # both", "(train &)", "train & disown; echo $! >pid"]),
        ("drop the `&`", ["for n in 1 2; do train $n & done"]),
        ("`cd sub && ", ["cd sub", "export LR=3", "conda activate x", "set -e", "A='b c' B=$(date -u)", "A=(b c)"]),
        ("`cd sub && ", ["module load cuda; cd sub && A=1 # first"]),
        ("use `bash`", ["source env.sh", ". env.sh"]),
        ("--parallel", ["wait"]),
    ],
)
def test_a_line_that_would_only_seem_to_succeed_is_refused(mend, lines):
    for line in lines:
        with pytest.raises(HotlapError, match=f"jobs, line 2: .*{mend}"):
            joblist.check({1: "true", 2: line}, "jobs", programs=False)


def test_lines_that_only_look_like_those_are_jobs():
    lines = [
        "a & b & wait",
        "serve & ask",
        "a '&'",
        "a \\&",
        "a # &",
        "a &>log",
        "a >&2",
        "cd a#b && c",
        "setup",
        "conda run a",
    ]
    assert joblist.check(dict(enumerate(lines)), "jobs", programs=False) == []


def test_the_shells_own_words_are_no_missing_programs():
    lines = ["cd runs && ./made-later", "for n in 1 2; do :; done", "f () { :; }; f", "PATH=/opt tool", "$T x"]
    lines += ["A=1; made-later", "./run-*.sh", "~+/tool", "((n = 1))", "time -p true", ">log"]
    assert joblist.check(dict(enumerate(lines)), "jobs", programs=True) == []


@quick
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\\\ufeff")), min_size=1), st.booleans())
def test_commands_come_back_as_they_were_written(texts, windows):
    lines = [f"echo {text};" for text in texts]
    content = "\r\n".join(lines).encode("utf-8-sig") if windows else "\n".join(lines).encode()
    assert joblist.parse(content, "jobs") == dict(enumerate(lines, 1))


@quick
@given(st.binary())
def test_any_bytes_are_refused_clearly_or_are_commands(content):
    with suppress(HotlapError):
        assert all(os.fsencode(command) for command in joblist.parse(content, "jobs").values())


@quick
@given(st.sampled_from(["version", *(field.name for field in fields(JobRecord))]), json_values)
def test_a_damaged_job_record_is_ignored_or_sound(key, value):
    sound = JobRecord("12.3", "train", "/log")
    assert history.parse(history.dump(sound).encode()) == sound
    if record := history.parse(json.dumps(json.loads(history.dump(sound)) | {key: value}).encode()):
        assert time.localtime(record.submitted + (record.started or 0) + (record.ended or 0))
        assert float(record.id) >= 0

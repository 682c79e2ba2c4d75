"""`hotlap grab`: choosing cards, failing early, and getting out of the job's way."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pynvml
import pytest

from .machine import SHOW, STAY, until, uuid


def script(machine, text, mode=0o755):
    path = machine.root / "train.sh"
    path.write_text(text)
    path.chmod(mode)
    return "./train.sh"


def test_the_command_gets_its_gpus_and_its_arguments_untouched(machine):
    words = ["--n", "--some-flag", "a b", "$HOME", "--", "-h"]
    code = 'echo "$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"; printf "%s\\n" "$@"'
    grab = machine.grab("--n", 3, run=["sh", "-c", code, "sh", *words])
    assert grab.result().splitlines() == ["0,1,2 PCI_BUS_ID", *words]


def test_arguments_need_not_be_text(machine):
    grab = machine.grab(run=["sh", "-c", 'printf "%s|%s" "$1" "$2" | od -An -tx1', "sh", os.fsdecode(b"\xff"), ""])
    assert grab.result() == "ff 7c"


@pytest.mark.parametrize("first_line", ["#!/bin/sh\n", ""])
def test_spath_runs_the_script_with_the_count(machine, first_line):
    script(machine, first_line + 'echo "$# $1 $CUDA_VISIBLE_DEVICES"\n')
    assert machine.hotlap("grab", "--n", 3, "--otime", 0.2, "--spath", "train.sh").result() == "1 3 0,1,2"


def test_otime_keeps_the_whole_set_held_under_an_honest_name(machine):
    grab = machine.grab("--n", 2, "--otime", "1h", "--timeout", 0).says("holding GPUs 0,1; starting after 1h")
    assert (machine.filled(), grab.out) == ([0, 1], "")
    holder = psutil.Process(*machine.contexts()[0])
    assert (holder.name(), holder.cmdline()[0], holder.ppid()) == ("hotlap-hold", "hotlap-hold", grab.pid)


@pytest.mark.parametrize("option", ["--min_memory", "--min-memory"])
def test_min_memory_passes_over_small_cards(machine, option):
    machine.card(0, total=24564)
    machine.card(1, total=40960)
    assert machine.grab(option, "40GB").result() == "1"


@pytest.mark.parametrize("inherited", ["5,3", f"{uuid(5)[:14]},{uuid(3)}", "3,5,-1,4"])
def test_an_inherited_variable_limits_the_choice(machine, inherited):
    env = {"CUDA_VISIBLE_DEVICES": inherited}
    assert machine.grab("--n", 2, env=env).result() == "3,5"
    assert "hidden by CUDA_VISIBLE_DEVICES" in machine.grab("--n", 3, env=env).failure()


def test_the_closest_cards_are_preferred(machine):
    machine.only_free(1, 2, 4, 6, 7)
    assert machine.grab("--n", 2).result() == "6,7"
    assert machine.grab("--n", 3).result() == "4,6,7"
    machine.card(2, "nvlink")
    machine.card(4, "nvlink")
    assert machine.grab("--n", 2).result() == "2,4"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--", "no-such-program"], 'command "no-such-program" not found'),
        (["--", "./missing.sh"], "./missing.sh does not exist"),
        (["--", "train.sh"], "write ./train.sh"),
        (["--", "/tmp"], "is a folder"),
        (["--spath", "train.sh"], "not executable: run chmod +x"),
        (["--spath", "train.sh", "true"], "both --spath and a command"),
        ([], "nothing to run"),
        (["--n", 9, "true"], "asked for 9 GPUs, but this machine has 8"),
        (["--n", 0, "true"], "1 or more"),
        (["--n", 3, "--gpus", "0,1,1", "true"], "only 2 can be used"),
        (["--gpus", 8, "true"], "no GPU 8"),
        (["--gpus", "0-3", "true"], 'like "0,2,5"'),
        (["--min_memory", 40, "true"], "a size with its unit"),
        (["--min_memory", "100GB", "true"], "only 79.6 GiB of memory"),
        (["--timeout", "soon", "true"], '--timeout "soon"'),
        (["--interval", 0, "true"], "--interval 0"),
        (["--max-hold", 0, "true"], "above zero"),
        (["--log", "x", "true"], "add --detach"),
        (["--detach", "--log", "missing/x", "true"], "can't write the log"),
    ],
)
def test_a_hopeless_request_fails_at_once_with_its_cause(machine, arguments, cause):
    machine.only_free()
    script(machine, "#!/bin/sh\n", mode=0o644)
    assert cause in machine.hotlap("grab", *arguments).failure()
    assert list(machine.state.glob("request-*")) == []


def test_a_script_whose_interpreter_is_missing_fails_before_the_wait(machine):
    machine.only_free()
    assert "Windows line endings" in machine.grab(run=[script(machine, "#!/bin/sh\r\ntrue\r\n")]).failure()


def test_an_unloaded_driver_is_named(machine):
    machine.driver("unloaded")
    assert "no NVIDIA driver" in machine.grab().failure()
    assert "no NVIDIA driver" in machine.hotlap("status").failure()


def test_a_missing_driver_is_named(machine):
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        pynvml.nvmlShutdown()
        pytest.skip("this machine has a real driver")
    assert "no NVIDIA driver" in machine.grab(env={"LD_LIBRARY_PATH": ""}).failure()


def test_a_timeout_says_who_was_in_the_way_and_lets_go(machine):
    stranger = machine.stranger(1)
    error = machine.grab("--n", 2, "--gpus", "0,1", "--timeout", 1).failure()
    assert "timed out after 1s" in error
    assert f"pid {stranger.pid}" in error
    assert list(machine.contexts()) == [1]


def test_the_job_is_the_very_process_and_has_its_exit_status(machine):
    grab = machine.grab(run=["sh", "-c", "echo $$; exit 42"])
    assert (grab.finish(), int(grab.out)) == (42, grab.pid)
    assert machine.grab(run=["sh", "-c", "kill -TERM $$"]).finish() == -signal.SIGTERM


def test_the_job_has_the_signal_settings_of_a_direct_start(machine):
    command = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
    assert machine.grab("--otime", 0.1, run=command).result() == machine.start(*command).result()


def test_input_sent_during_the_wait_reaches_the_job(machine):
    machine.only_free(0)
    grab = machine.grab("--n", 2, run=["cat"]).says("holding GPU 0")
    grab.stdin.write(b"typed early")
    grab.stdin.flush()
    machine.card(1)
    assert grab.result() == "typed early"


def test_in_a_terminal_the_wait_is_drawn_and_the_job_gets_the_terminal(machine):
    machine.only_free(0)
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    run = ["sh", "-c", "test -t 0 && test -t 1 && echo on-a-terminal"]
    grab = machine.grab("--n", 2, run=run, env={"TERM": "xterm", "COLUMNS": "120"}, **streams)
    shown = bytearray()

    def shows(text):
        with suppress(BlockingIOError):
            shown.extend(os.read(screen, 2**16))
        return text in shown

    until(lambda: shows(b"place 1 in the queue, holding GPU 0\r\n  GPUs 1,2,3,4,5,6,7 memory in use"), lambda: shown)
    assert shown.rfind(b"\x1b[?25h") >= shown.rfind(b"\x1b[?25l")  # the cursor is not left hidden
    machine.card(1)
    until(lambda: shows(b"on-a-terminal"), lambda: shown)
    assert grab.wait() == 0
    os.close(screen)
    os.close(terminal)


def test_a_log_gets_one_line_per_change(machine):
    machine.only_free()
    grab = machine.grab("--gpus", 0).says("waiting")
    machine.card(0, stray=12345)  # the same blocker with other figures is no change
    assert "timed out" in machine.grab("--timeout", 0.5).failure()
    machine.card(0)
    grab.result()
    assert [line.split(" ", 3)[3] for line in grab.err.splitlines()] == [
        "waiting for 1 GPU, place 1 in the queue, holding none; GPU 0 memory in use by no visible process [8.8 GiB]",
        "reserved GPU 0",
    ]


def test_a_waiter_whose_connection_closes_without_a_signal_leaves(machine):
    machine.only_free(0)
    grab = machine.grab("--n", 2, stderr=subprocess.PIPE)
    assert any(b"holding GPU 0" in line for line in grab.stderr)
    grab.stderr.close()
    assert grab.finish() != 0
    assert (machine.contexts(), machine.status()["queue"]) == ({}, [])


@pytest.mark.parametrize(
    "run",
    [
        ["bash", "-c", 'for n in {3..20} 200; do eval "exec $n>/dev/null"; done; echo up; exec cat'],
        [sys.executable, "-uc", "import os; os.closerange(3, 1024); print('up'); input()"],
    ],
)
def test_a_job_that_reuses_or_closes_descriptors_keeps_its_reservation(machine, run):
    machine.grab("--gpus", 0, run=run).prints("up")
    assert "GPU 0 reserved by" in machine.grab("--gpus", 0, "--timeout", 0).failure()


def test_a_detached_request_outlives_the_logout_and_writes_a_log(machine):
    machine.only_free()
    grab = machine.grab("--detach", run=SHOW)
    waiter = psutil.Process(int(grab.result()))
    try:
        assert os.getsid(waiter.pid) == waiter.pid
        with pytest.raises(ProcessLookupError):
            os.killpg(grab.pid, signal.SIGHUP)  # nothing is left for a logout to reach
        assert [entry["pid"] for entry in machine.status()["queue"]] == [waiter.pid]
        (log,) = machine.root.glob("hotlap-*.log")
        assert log.name in grab.err
        until(lambda: "place 1" in log.read_text())
        machine.card(6)
        until(lambda: log.read_text().endswith("reserved GPU 6\n6\n"), log.read_text)
    finally:
        with suppress(psutil.NoSuchProcess):
            waiter.kill()


def test_requests_inside_a_job_share_out_that_jobs_cards(machine):
    code = "with hotlap.claim(2, gpus='4,5'): print(os.environ['HOTLAP_RESERVATION']); sys.stdin.read()"
    outer = machine.python(f"import os, hotlap\n{code}")
    inside = {"HOTLAP_RESERVATION": outer.line()}
    first = machine.grab(run=STAY, env=inside).prints("4")
    machine.grab(run=STAY, env=inside).prints("5")
    assert "not reserved by the job" in machine.grab("--n", 3, env=inside).failure()
    third = machine.grab(env=inside).says("waiting")
    fourth = machine.grab("--n", 2, env=inside).says("waiting")
    first.finish()
    assert third.result() == "4"
    outer.finish()
    assert "has ended" in fourth.failure()
    assert machine.grab("--n", 8, env=inside).result() == "0,1,2,3,4,5,6,7"  # a stale variable means nothing


@pytest.mark.parametrize("arguments", [["status"], ["grab", "--help"], ["grab", "true"]])
def test_torch_is_never_imported(machine, arguments):
    process = machine.hotlap(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    process.result()
    packages = {line.split("|")[-1].strip().split(".")[0] for line in process.err.splitlines()}
    assert "hotlap" in packages
    assert not packages & {"torch", "transformers", "numpy"}

"""Against a real Slurm. It has no authentication, so it listens on loopback only."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.bench.conftest import hurried
from tests.gpus.machine import until

pytestmark = pytest.mark.slow

SETTINGS = """
ClusterName=tests
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
GresTypes=gpu
KillWait=2
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/node.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=1000 Gres=gpu:2
PartitionName=main Nodes=localhost Default=YES
PartitionName=other Nodes=localhost
"""


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        return one.getsockname()[1], two.getsockname()[1]


@pytest.fixture(scope="module")
def slurm():
    if not shutil.which("slurmctld") or os.geteuid() != 0:
        pytest.skip("needs Slurm's daemons, and root")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "slurm.conf").write_text(SETTINGS.format(home=home, ports=free_ports()))
        (home / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        env, log = os.environ | {"SLURM_CONF": str(home / "slurm.conf")}, stack.enter_context((home / "log").open("w"))
        for command in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
            daemon = stack.enter_context(subprocess.Popen(command, env=env, stdout=log, stderr=log, cwd=home))
            stack.callback(daemon.terminate)

        def run(*command):
            return subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()

        until(lambda: run("sinfo", "-h", "-o", "%t") == "idle", (home / "log").read_text)
        run.env = env
        yield run
        if jobs := run("squeue", "-h", "-o", "%i").split():
            run("scancel", *jobs)
            until(lambda: not run("squeue", "-h"))


@pytest.fixture
def desk(desk, slurm):
    desk.env = hurried(slurm.env)
    return desk


def test_grab_passes_on_the_gpus_the_options_the_output_and_the_status(desk):
    script = 'echo "$CUDA_VISIBLE_DEVICES $SLURM_JOB_NAME $1"; squeue -h -o %l -j $SLURM_JOB_ID; echo oops >&2; exit 3'
    options = ["--partition", "main", "--time", "7", "--sbatch", "job-name=mine"]
    grab = desk.start("grab", "--executor", "slurm", "--n", 2, *options, "--", "sh", "-c", script, "-", "a $b; c")
    assert (grab.wait(120), grab.out()) == (3, "0,1 mine a $b; c\n7:00\n"), grab.err()
    assert "oops" in grab.err() and not list(desk.folder.glob(".hotlap-*"))


def test_options_outrank_variables_and_the_command_runs_once(desk):
    desk.env = desk.env | {"SBATCH_PARTITION": "other", "SBATCH_TIMELIMIT": "5", "SQUEUE_PARTITION": "other"}
    script = "unset SQUEUE_PARTITION; sleep 9; squeue -h -o '%P %l %C %w' -j $SLURM_JOB_ID"
    options = ["--partition", "main", "--time", "1:00:00", "--sbatch", "ntasks=3"]
    grab = desk.start("grab", "--executor", "slurm", *options, "--", "sh", "-c", f"echo ran >>runs; {script}")
    assert (grab.wait(120), grab.out()) == (0, "main 1:00:00 3 (null)\n"), grab.err()
    assert (desk.folder / "runs").read_text() == "ran\n"


def test_a_requeued_job_shows_both_runs_and_ends_with_the_second(desk, slurm):
    script = 'if [ -e ran ]; then echo two; exit 4; fi; touch ran; echo "the first run"; sleep 600'
    grab = desk.start("grab", "--executor", "slurm", "--", "sh", "-c", script)
    until(lambda: "first" in grab.out(), grab.err)
    job = re.search(r"submitted Slurm job (\d+)", grab.err())[1]
    slurm("scontrol", "requeue", job)
    until(lambda: slurm("squeue", "-h", "-o", "%T", "-j", job) == "PENDING")
    # The node refuses a job that starts again within the second in which it was killed.
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+2")
    assert (grab.wait(200), grab.out()) == (4, "the first run\ntwo\n"), grab.err()


def test_a_detached_list_runs_on_slurm_and_is_resumed(desk):
    desk.env = desk.env | {"XDG_STATE_HOME": str(desk.folder / "home")}

    def hotlap(*words):
        process = desk.start(*words)
        return process.wait(120), process.out()

    lines = ["echo $CUDA_VISIBLE_DEVICES; echo once >>runs", "test -e mended", "test -e mended || exec sleep 600"]
    (desk.folder / "jobs.txt").write_text("\n".join(lines))
    grab = ["grab", "--executor", "slurm", "--n", 2, "--jobs", "jobs.txt"]
    own = hotlap(*grab, "--detach")[1].strip()
    assert [hotlap("wait", f"{own}.{line}")[0] for line in (1, 2)] == [0, 1]
    assert hotlap("logs", f"{own}.1") == (0, "0,1\n")
    assert hotlap("cancel", f"{own}.3")[0] == 0
    assert hotlap("wait", own)[0] == 1
    (desk.folder / "mended").touch()
    assert hotlap(*grab, "--resume") == (0, "2 of 2 succeeded, 1 had succeeded before\n")
    assert (desk.folder / "runs").read_text() == "once\n"
    assert hotlap(*grab, "--partition", "nowhere")[1].endswith("0 of 3 succeeded, 1 failed, 2 cancelled\n")


def test_a_list_whose_watcher_is_killed_runs_no_job_twice(desk, slurm):
    desk.env = desk.env | {"XDG_STATE_HOME": str(desk.folder / "home")}
    gate = "until [ -e go ]; do sleep 0.1; done"
    lines = [f"echo a >>runs; echo early; {gate}; echo late", f"echo b >>runs; {gate}; test -e mended"]
    (desk.folder / "jobs.txt").write_text("\n".join(lines))
    runs = desk.folder / "runs"
    grab = ["grab", "--executor", "slurm", "--jobs", "jobs.txt"]
    first = desk.start(*grab)
    until(lambda: first.err().count("submitted") == 2 and "running" in first.err(), first.err)
    first.kill()
    first.wait(60)
    jobs = " ".join(re.findall(r"submitted Slurm job (\d+)", first.err()))

    for more in ([], ["--resume"]):
        refused = desk.start(*grab, *more)
        assert refused.wait(60) == 1 and f"`scancel {jobs}`" in refused.err(), refused.err()

    (desk.folder / "go").touch()
    until(lambda: not slurm("squeue", "-h"))
    (desk.folder / "mended").touch()
    again = desk.start(*grab, "--resume")
    assert (again.wait(120), again.out()) == (0, "1 of 1 succeeded, 1 had succeeded before\n"), again.err()
    assert sorted(runs.read_text().split()) == ["a", "b", "b"]
    assert [log.read_text() for log in desk.folder.glob("*.logs/*/1.log")] == ["early\nlate\n"]
    assert not list(desk.folder.glob("*.logs/*/.*"))


def test_a_job_that_slurm_refuses_is_a_clear_error(desk):
    grab = desk.start("grab", "--executor", "slurm", "--partition", "nowhere", "--", "true")
    assert grab.wait(120) == 1 and "invalid partition" in grab.err() and "Traceback" not in grab.err()


def test_ctrl_c_cancels_the_job(desk, slurm):
    grab = desk.start("grab", "--executor", "slurm", "--", "sh", "-c", "echo up; sleep 600")
    until(lambda: "up" in grab.out(), grab.err)
    grab.send_signal(signal.SIGINT)
    assert grab.wait(60) == 130
    until(lambda: not slurm("squeue", "-h"))


def test_inside_an_allocation_grab_uses_what_it_was_given(desk):
    inner = [sys.executable, "-m", "hotlap", "grab", "--", "printenv", "CUDA_VISIBLE_DEVICES"]
    grab = desk.start("grab", "--executor", "slurm", "--n", 2, "--", *inner)
    assert (grab.wait(120), grab.out()) == (0, "0\n"), grab.err()


def test_a_sweep_with_a_killed_job_is_resumed(desk, slurm):
    words = ["--executor", "slurm", "--model_id", "one", "--model_id", "two", "--sequence_lengths", "2,3"]
    sweep = desk.sweep(*words, "--parallel", 1)
    until(lambda: "submitted" in sweep.err(), sweep.err)
    until(desk.rows, sweep.err)
    slurm("scancel", re.search(r"submitted Slurm job (\d+)", sweep.err())[1])
    assert sweep.wait(300) == 1, sweep.err()
    before = desk.rows()
    assert ["CANCELLED" in row["error"] for row in before] == [False, True, False, False]

    again = desk.sweep(*words, "--resume")
    assert again.wait(300) == 0 and again.err().count("loading") == 1, again.err()
    after = desk.rows()
    assert [row["mean_time"] == old["mean_time"] for row, old in zip(after, before, strict=True)] == [1, 0, 1, 1]
    assert all(row["speedup"] and not row["error"] for row in after)

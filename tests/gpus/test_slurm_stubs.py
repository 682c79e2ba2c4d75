"""What a single loopback cluster can't show: several clusters, slow file systems and stopped controllers."""

import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotlap.errors import HotlapError
from hotlap.gpus import joblist, slurm, unwatched

from .test_properties import json_values, quick

STUB = f"""#!{sys.executable} -S
import json, os, sys
name = sys.argv[0]
with open(name + ".call", "w") as file:
    json.dump([sys.argv[1:], dict(os.environ)], file)
answer = open(name + ".answer").read()
sys.exit(answer) if "error:" in answer else print(answer)
"""


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.now = 0.0
        for name, answer in (("sbatch", "7"), ("squeue", "RUNNING"), ("scancel", "")):
            (folder / name).write_text(STUB)
            (folder / name).chmod(0o755)
            self.answer(name, answer)

    def answer(self, name, text):
        (self.folder / f"{name}.answer").write_text(text)

    def call(self, name):
        return json.loads((self.folder / f"{name}.call").read_text())

    def submit(self, *sbatch):
        return slurm.SlurmJob(["train"], 1, slurm.SlurmOptions.parse(None, None, sbatch), self.folder)

    def polls(self, job, *moments):
        codes = []
        for self.now in moments:
            codes.append(job.poll())
        return codes


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "time", SimpleNamespace(monotonic=lambda: cluster.now))
    return cluster


def test_a_job_on_another_cluster_is_followed_and_cancelled_there(cluster):
    cluster.answer("sbatch", "7;gpu")
    cluster.answer("squeue", "CLUSTER: gpu\nRUNNING")
    job = cluster.submit("clusters=gpu")
    assert cluster.polls(job, 0, 100) == [None, None]
    job.cancel()
    assert "--clusters=gpu" in cluster.call("squeue")[0]
    assert cluster.call("scancel")[0] == ["--clusters=gpu", "7"]


def test_a_job_submitted_from_a_job_gets_the_users_settings_and_nothing_else(cluster, monkeypatch):
    kept = {"SLURM_CONF": "/etc/other.conf", "SBATCH_ACCOUNT": "lab"}
    dropped = {"SLURM_JOB_ID": "3", "SLURM_MEM_PER_CPU": "9", "CUDA_VISIBLE_DEVICES": "5", "SBATCH_ARRAY_INX": "1-3"}
    for name, value in (kept | dropped).items():
        monkeypatch.setenv(name, value)
    cluster.submit("cpus_per_task=4", "exclusive")
    words, env = cluster.call("sbatch")
    assert {name: env[name] for name in kept | dropped if name in env} == kept
    options = [word for word in words if word.startswith("--") and not word.startswith("--output")]
    assert options == ["--cpus-per-task=4", "--exclusive", "--gres=gpu:1", "--parsable"]
    assert "wckey" not in (cluster.folder / "job.sh").read_text()


def test_the_status_may_show_a_minute_after_the_job_has_ended(cluster, capfd):
    job = cluster.submit()
    cluster.answer("squeue", "FAILED")
    assert cluster.polls(job, 0, 10, 60) == [None] * 3
    (cluster.folder / "stdout").write_text("late\n")
    (cluster.folder / "status").write_text("3\n")
    assert (cluster.polls(job, 61), capfd.readouterr().out) == ([3], "late\n")


def test_a_status_that_never_shows_ends_the_wait(cluster):
    job = cluster.submit()
    cluster.answer("squeue", "")
    assert cluster.polls(job, 0, 100) == [None, 1]
    assert "check that the nodes share this folder" in job.ending


def test_a_preempted_job_that_is_requeued_has_not_ended(cluster):
    job = cluster.submit()
    (cluster.folder / "status").write_text("143\n")
    cluster.answer("squeue", "PREEMPTED")
    assert cluster.polls(job, 0) == [None]
    cluster.answer("squeue", "PENDING")
    assert cluster.polls(job, 2, 100) == [None, None]


def test_an_array_is_refused(cluster):
    with pytest.raises(HotlapError, match="several times"):
        cluster.submit("array=1-3")


def left_behind(logs):
    """The folder of a list's job that succeeded after its watcher was killed."""
    folder = unwatched.folder_for(logs / "run" / "1.log")
    folder.mkdir(parents=True)
    unwatched.leave_note(folder, "train", slurm.Submission("7", "gpu"))
    (folder / "status").write_text("0\n")
    return folder


def test_an_unwatched_job_counts_once_slurm_says_that_it_has_ended(cluster):
    logs = cluster.folder / "logs"
    left_behind(logs)
    successes = joblist.Successes(logs)
    twice = {1: "train", 2: "train"}
    for answer, cause in [("error: no controller", "can't say"), ("PENDING", "`scancel --clusters=gpu 7`")]:
        cluster.answer("squeue", answer)
        with pytest.raises(HotlapError, match=cause):
            unwatched.settle(logs, successes)
    assert successes.missing(twice) == twice

    cluster.answer("squeue", "error: Invalid job id specified")
    for _ in range(2):
        unwatched.settle(logs, successes)
        assert successes.missing(twice) == {2: "train"}


@pytest.mark.parametrize(
    ("state", "shows_at", "waited", "missing"),
    [("COMPLETED", 60, 60, {}), ("COMPLETED", None, 75, {1: "train"}), ("CANCELLED", None, 0, {1: "train"})],
)
def test_an_unwatched_jobs_status_may_show_late(cluster, monkeypatch, state, shows_at, waited, missing):
    logs = cluster.folder / "logs"
    status = left_behind(logs) / "status"
    status.unlink()

    def sleep(seconds):
        cluster.now += seconds
        if cluster.now == shows_at:
            status.write_text("0\n")

    monkeypatch.setattr(unwatched, "time", SimpleNamespace(monotonic=lambda: cluster.now, sleep=sleep))
    cluster.answer("squeue", state)
    successes = joblist.Successes(logs)
    unwatched.settle(logs, successes)
    assert (cluster.now, successes.missing({1: "train"})) == (waited, missing)


@quick
@given(field=st.sampled_from(["version", "id", "cluster"]), value=json_values, cut=st.integers(0, 200))
def test_a_damaged_note_of_an_unwatched_job_counts_no_success(field, value, cut):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", name)
        logs = Path(name)
        note = left_behind(logs) / "submitted.json"
        note.write_text(json.dumps(json.loads(note.read_text()) | {field: value})[:cut])
        successes = joblist.Successes(logs)
        with suppress(HotlapError):
            unwatched.settle(logs, successes)
        os.close(successes.descriptor)
        assert successes.missing({1: "train"}) == {1: "train"}

"""`hotlap generate` as real processes: killed, on the simulated driver, through Slurm, and with real weights."""

import os
import re
import signal
from pathlib import Path
from unittest import mock

import psutil
import pytest
from transformers import AutoConfig

from hotlap.cli import main
from tests.bench.conftest import desk, hurried  # noqa: F401
from tests.bench.test_slurm import slurm  # noqa: F401
from tests.gpus.conftest import libraries, machine, public, public_python  # noqa: F401
from tests.gpus.machine import until
from tests.models import BASE
from tests.serve.test_generate import read, write

# ruff: noqa: F811
pytestmark = pytest.mark.slow

ROWS = [{"id": index, "input_ids": [3 + index, 5], "max_new_tokens": 1 + index % 5} for index in range(20)]
# The first job stays at row 6, and so does the output. A row without an answer may be mended before --resume.
STUCK = [row | {"max_new_tokens": 999_999} if row["id"] == 6 else row for row in ROWS]
WORDS = [
    "generate",
    "in.jsonl",
    "--model_id=model",
    "--random_weights",
    "--backends=eager",
    "--temperature=1",
    "--seed=5",
]


def here(*words):
    with pytest.raises(SystemExit) as stop:
        main([*WORDS, "--device=cpu", *words])
    return stop.value.code


def prepare(folder, monkeypatch):
    """Return what one run gives that nothing disturbs."""
    monkeypatch.chdir(folder)
    AutoConfig.for_model("llama", **BASE | {"max_position_embeddings": 10**7}).save_pretrained("model")
    write(ROWS)
    assert here("--output=whole.jsonl") == 0
    write(STUCK)
    return Path("whole.jsonl").read_bytes()


def lines(pattern):
    return sum(path.read_bytes().count(b"\n") for path in Path().glob(pattern))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_run_is_resumed(desk, monkeypatch, capsys, quick):
    whole = prepare(desk.folder, monkeypatch)
    run = desk.start(*WORDS, "--output=out.jsonl", "--device=cpu")
    until(lambda: "loading" in run.err(), run.err)
    until(lambda: lines("out.jsonl") == 6, run.err)
    assert here("--output=out.jsonl", "--resume") == 1 and "another run is writing" in capsys.readouterr().err
    run.kill()
    assert run.wait() == -signal.SIGKILL
    write(ROWS)
    assert here("--output=out.jsonl", "--resume") == 0 and "14 took" in capsys.readouterr().err
    assert Path("out.jsonl").read_bytes() == whole


def test_parallel_jobs_take_a_card_each_and_their_answers_outlive_a_kill(machine, monkeypatch, capsys, quick):
    """The simulated cards can't compute, so the work itself runs on the CPU."""
    whole = prepare(machine.root, monkeypatch)
    machine.only_free(1, 6)
    machine.env = hurried(machine.env)
    run = machine.hotlap(*WORDS, "--output=out.jsonl", "--parallel=3")
    run.says("reserved GPU 1").says("reserved GPU 6").says("waiting for 1 GPU")
    run.says("loading").says("1 of 3 jobs have ended").says("2 of 3 jobs have ended")
    until(lambda: lines("out.jsonl") == 6, lambda: run.err)
    children = psutil.Process(run.pid).children(recursive=True)
    run.kill()
    until(lambda: children and all(map(has_ended, children)), lambda: run.err)
    until(lambda: [machine.states()[index] for index in (1, 6)] == ["free", "free"])

    write(ROWS)
    assert here("--output=out.jsonl", "--resume") == 0 and "5 took" in capsys.readouterr().err
    assert Path("out.jsonl").read_bytes() == whole and not list(Path().glob(".out.jsonl.hotlap/run-*"))


def test_slurm_answers_a_file_and_a_cancelled_job_is_resumed(desk, slurm, monkeypatch, capsys, quick):
    whole = prepare(desk.folder, monkeypatch)
    desk.env = hurried(slurm.env)
    words = ["--output=out.jsonl", "--executor=slurm", "--sbatch=mem=100"]  # Else a job takes the node.
    run = desk.start(*WORDS, *words, "--parallel=2")
    until(lambda: "submitted" in run.err(), run.err)
    until(lambda: "loading" in run.err(), run.err)
    until(lambda: lines("out.jsonl") == 6, run.err)
    slurm("scancel", re.search(r"submitted Slurm job (\d+)", run.err())[1])
    assert run.wait(300) == 1 and re.search("1 of 2 jobs failed .*CANCELLED.*--resume", run.err()), run.err()

    write(ROWS)
    with mock.patch.dict(os.environ, desk.env):
        assert here(*words, "--resume") == 0
    assert re.search("(?s)submitted Slurm job.* 7 took", capsys.readouterr().err)
    assert Path("out.jsonl").read_bytes() == whole


@pytest.mark.hub
def test_smollm2_answers_a_real_file(tmp_path, monkeypatch, capsys, quick):
    monkeypatch.chdir(tmp_path)
    questions = 'id,prompt\r\n1,What is the capital of France?\r\n2,"Tell me, what is the capital of Japan?"\r\n'
    Path("questions.csv").write_bytes(questions.encode("utf-8-sig"))
    words = [
        "--model_id=HuggingFaceTB/SmolLM2-135M-Instruct",
        "--device=cpu",
        "--backends=eager",
        "--max_new_tokens=12",
    ]
    with pytest.raises(SystemExit) as stop:
        main(["generate", "questions.csv", "--output=out.jsonl", *words])
    assert stop.value.code == 0 and "original code" not in capsys.readouterr().err
    france, japan = read()
    assert (france["id"], france["text"], france["finish_reason"]) == ("1", "The capital of France is Paris.", "stop")
    assert "Tokyo" in japan["text"]

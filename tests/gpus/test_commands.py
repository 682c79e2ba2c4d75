"""The benchmark commands and the queue. The simulated cards can't compute, so the work itself runs on the CPU."""

import json

import pytest

from tests.bench.conftest import hurried

from .machine import STAY, until

SHARED = {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "2,5"}


def test_bad_input_is_refused_before_any_wait(machine):
    machine.only_free()
    assert "not a folder" in machine.hotlap("benchmark", "--model_id", "./missing").failure()


def test_in_a_slurm_allocation_nothing_is_held(machine):
    machine.only_free()
    assert machine.grab(env=SHARED).result() == "2"
    assert "Slurm gave this job 2" in machine.grab("--n", 3, env=SHARED).failure()
    assert machine.python("import hotlap\nwith hotlap.claim(2) as gpus: print(gpus)", env=SHARED).result() == "[2, 5]"
    assert not machine.state.exists()


@pytest.mark.slow
def test_a_parallel_sweep_takes_a_card_for_each_job_and_waits_for_the_rest(machine):
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 12, "n_positions": 10**6, "vocab_size": 9}
    (machine.root / "config.json").write_text(json.dumps(config))
    machine.env = hurried(machine.env)
    machine.only_free(1, 4, 6)
    machine.grab("--gpus", 4, run=STAY).prints("4")
    words = ["--model_id", ".", "--random_weights", "--backends", "eager", "--sequence_lengths", "1,999999"]
    sweep = machine.hotlap("benchmark-all", *words, "--batch_size", "1 2 3", "--parallel", 3)
    sweep.says("reserved GPU 1").says("reserved GPU 6").says("waiting for 1 GPU")
    sweep.terminate()
    assert sweep.finish() == 130

    def states():
        status = json.loads(machine.hotlap("status", "--json").result())
        return [status["gpus"][index]["state"] for index in (1, 4, 6)], status["queue"]

    until(lambda: states() == (["free", "reserved", "free"], []))

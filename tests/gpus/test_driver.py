"""Drivers that misreport, lose cards, or serve a desktop too."""

import json

import pytest

from .machine import STAY, job, uuid
from .test_claim import DEVICE

MPS_SERVER = "open('/proc/self/comm', 'w').write('nvidia-cuda-mps-server'); use_cards(0); print('up'); sys.stdin.read()"


@pytest.mark.parametrize("fault", ["lost", "mig"])
def test_a_job_runs_on_its_card_although_an_earlier_one_drops_out_during_the_wait(machine, fault):
    machine.only_free()
    grab = machine.grab(run=job()).says("waiting")
    machine.card(1, fault)
    machine.card(3)
    assert json.loads(grab.result())["cards"] == [3]
    assert "reserved GPU 3" in grab.err


def test_a_named_card_is_refused_where_its_number_may_mean_another(machine):
    machine.card(1, "lost")
    program = machine.python(DEVICE.format(device="cuda:3"))
    assert program.finish() == 1
    assert f"set CUDA_VISIBLE_DEVICES={uuid(3)} and use cuda:0" in program.err
    assert machine.python(DEVICE.format(device="cuda:0"), env={"CUDA_VISIBLE_DEVICES": uuid(3)}).result()


def test_a_card_that_cannot_be_trusted_is_skipped_with_the_reason(machine):
    reasons = {
        "prohibited": "compute mode is Prohibited",
        "uuid_bytes": "makes no sense",
        "uuid_path": "makes no sense",
        "used_wraps": "impossible amount of memory",
        "total_zero": "impossible amount of memory",
        "count_grows": "makes no sense",
        "odd_error": "error 4242",
    }
    for index, fault in enumerate(reasons):
        machine.card(index, fault)
    *skipped, sound = machine.status()["gpus"]
    for gpu, reason in zip(skipped, reasons.values(), strict=True):
        assert (gpu["state"], gpu["memory_used"], gpu["memory_total"]) == ("skipped", None, None)
        assert reason in gpu["problem"]
    assert sound["state"] == "free"
    assert json.loads(machine.grab(run=job()).result())["cards"] == [7]
    assert "Prohibited" in machine.grab("--gpus", 0).failure()


@pytest.mark.slow
def test_nonsense_in_a_field_that_matters_little_is_shown_as_unknown(machine):
    stranger = machine.stranger(4)
    machine.stranger(5)
    faults = ["name_bytes", "name_fails", "load_huge", "drawing_fails", "usage_huge", "pid_huge", "uuid_twin"]
    for index, fault in enumerate(faults):
        machine.card(index, fault, stray=10)
    gpus = machine.status()["gpus"]
    assert [gpu["state"] for gpu in gpus] == ["free"] * 4 + ["busy"] * 2 + ["skipped", "free"]
    assert [gpus[0]["name"], gpus[1]["name"], gpus[2]["load"], gpus[5]["processes"]] == [None, None, None, []]
    assert [(process["pid"], process["memory"]) for process in gpus[4]["processes"]] == [(stranger.pid, None)]
    assert machine.hotlap("status").result().splitlines()[1].split()[:3] == ["0", "?", "free"]
    assert machine.grab("--n", 4, "--gpus", "0,1,2,3,4,5").result() == "0,1,2,3"


def test_an_absurd_number_of_cards_is_a_clear_error(machine):
    machine.driver("countless")
    assert "reports 4294967295 GPUs" in machine.hotlap("status").failure()


@pytest.mark.parametrize(("cards", "stray"), [(1, 600), (2, 600)])
@pytest.mark.slow
def test_tuning_starts_beside_memory_that_no_process_owns_and_still_takes_turns(machine, cards, stray):
    machine.install(cards, stray=stray)
    env = {"CUDA_VISIBLE_DEVICES": "0"}
    first = machine.python(DEVICE.format(device=None), env=env).prints("visible: 0")
    assert "in use by no listed process" in first.err
    second = machine.python(DEVICE.format(device=None), env=env).says(f"GPU 0 reserved by {machine.user}")
    first.finish()
    assert second.result() == "visible: 0 PCI_BUS_ID"


def test_tuning_waits_beside_more_unlisted_memory_than_a_desktop_has(machine):
    machine.install(1, stray=9000)
    program = machine.python(DEVICE.format(device=None)).says("no GPU is free")
    machine.card(0)
    assert program.result() == "visible: 0 PCI_BUS_ID"


def test_tuning_prefers_an_empty_card_to_the_desktops(machine):
    machine.card(0, stray=600)
    assert machine.python(DEVICE.format(device=None)).result() == "visible: 1 PCI_BUS_ID"


def test_tuning_starts_beside_an_idle_mps_server_but_not_beside_its_client(machine):
    machine.install(1)
    machine.python(MPS_SERVER).prints("up")
    machine.card(0, "mps_client")
    program = machine.python(DEVICE.format(device=None)).says("used by pid 4999998")
    machine.card(0)
    assert program.result() == "visible: 0 PCI_BUS_ID"


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({}, "Slurm gave this job none"),
        ({"CUDA_VISIBLE_DEVICES": "NoDevFiles"}, "hides every GPU"),
        ({"SLURM_JOB_GPUS": "5,6", "CUDA_VISIBLE_DEVICES": ""}, "hides every GPU"),
    ],
)
@pytest.mark.slow
def test_a_slurm_job_without_gpus_takes_none(machine, env, cause):
    env = env | {"SLURM_JOB_ID": "7"}
    assert cause in machine.grab(run=STAY, env=env).failure()
    shown = env.get("CUDA_VISIBLE_DEVICES", "")
    assert machine.python(DEVICE.format(device=None), env=env).result().startswith(f"visible: {shown} ")
    assert not machine.state.exists()


def test_slurms_numbers_are_the_nodes_unless_it_hides_the_other_cards(machine):
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "5,6"}
    assert json.loads(machine.grab("--n", 2, run=job(), env=env).result())["cards"] == [5, 6]
    machine.install(2)
    assert machine.grab("--n", 2, env=env).result() == "0,1"

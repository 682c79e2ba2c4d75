"""Getting a card from inside a program: `hotlap.claim`, and what hotlap's own commands use."""

import sys

import pytest

from .machine import STAY, until, uuid

CLAIM = """
import os, hotlap
with hotlap.claim(n=2, gpus=[2, 6], interval=0.05) as gpus:
    print(gpus, use_cards(70000))
    input()
print("after", os.environ.get("CUDA_VISIBLE_DEVICES"))
sys.stdin.read()
"""

DEVICE = """
import os, subprocess
from hotlap.gpus.device import reserve_device
with reserve_device({device!r}):
    if os.environ.pop("START_CHILD", None):
        subprocess.run([sys.executable, "-u", __file__], check=True)
    else:
        print("visible:", os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
        sys.stdin.read()
"""

WATCH = """
from hotlap.gpus.watch import Watch, watch_card
observe = Watch.observe
def noisy(self, card):
    observe(self, card)
    print("saw", card.clients)
Watch.observe = noisy
use_cards(1000)
with watch_card({uuid!r}) as watch:
    sys.stdin.read()
print("shared:", watch.shared)
"""


def test_claim_waits_reserves_and_gives_back(machine):
    stranger = machine.stranger(6)
    program = machine.python(CLAIM).says("holding GPU 2")
    stranger.finish()
    assert program.line() == "[2, 6] [2, 6]"
    assert machine.status()["gpus"][2]["reservation"]["pid"] == program.pid
    program.stdin.write(b"\n")
    program.stdin.flush()
    program.prints("after None")
    assert machine.states()[2] == "busy"  # no longer reserved, but the program's context is still there


def test_claim_gives_back_after_an_error_although_a_forked_child_lives_on(machine):
    code = """
import os, hotlap
try:
    with hotlap.claim(8):
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        raise KeyError
except KeyError:
    with hotlap.claim(8, timeout=0) as gpus:
        print(len(gpus))
"""
    assert machine.python(code).line() == "8"


def test_a_second_claim_is_refused_in_one_process_and_shares_out_the_first_in_a_child(machine):
    code = """
import os, hotlap
with hotlap.claim(2, gpus="4,5"):
    try:
        with hotlap.claim():
            pass
    except hotlap.HotlapError as error:
        print(str(error).split(",")[0])
    if os.fork() == 0:
        with hotlap.claim() as gpus:
            print(gpus)
        os._exit(0)
    os.wait()
"""
    assert machine.python(code).result() == "this process is already inside hotlap.claim()\n[4]"


def test_claim_says_when_cuda_was_initialised_too_early(machine):
    code = """
import ctypes, hotlap
cuda = ctypes.CDLL("libcuda.so.1")  # as `import torch` may: loading is harmless
with hotlap.claim() as gpus:
    print(gpus)
cuda.cuInit(0)
try:
    with hotlap.claim():
        pass
except hotlap.HotlapError as error:
    print(error)
"""
    assert machine.python(code).result().startswith("[0]\nCUDA was initialised before hotlap.claim()")


def test_claim_inside_grab_uses_grabs_cards(machine):
    code = "import hotlap\nwith hotlap.claim(2, timeout=0) as gpus: print(gpus)"
    assert machine.grab("--n", 2, "--gpus", "3,5", run=[sys.executable, "-c", code]).result() == "[3, 5]"


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_command_waits_for_one_card_and_its_children_reuse_it(machine, device):
    machine.only_free(5)
    stranger = machine.stranger(5)
    program = machine.python(DEVICE.format(device=device), env={"START_CHILD": "1"}).says(f"pid {stranger.pid}")
    stranger.finish()
    assert program.line() == "visible: 5 PCI_BUS_ID"
    assert machine.status()["gpus"][5]["reservation"]["pid"] == program.pid
    assert program.err.count("reserved GPU 5") == 1


@pytest.mark.parametrize(
    ("device", "driver", "env"),
    [
        ("cpu", "", {}),
        (None, "unloaded", {}),
        (None, "", {"CUDA_VISIBLE_DEVICES": ""}),
        (None, "", {"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "0"}),
    ],
)
def test_a_command_that_needs_no_reservation_leaves_no_trace(machine, device, driver, env):
    machine.only_free()
    machine.driver(driver)
    program = machine.python(DEVICE.format(device=device), env=env)
    assert program.result() == f"visible: {env.get('CUDA_VISIBLE_DEVICES')} None"
    assert (program.err, machine.state.exists()) == ("", False)


def test_a_named_card_is_used_at_once_with_a_warning_if_it_is_in_use(machine):
    owner = machine.grab("--gpus", 3, run=STAY).prints("3")
    program = machine.python(DEVICE.format(device="cuda:1"), env={"CUDA_VISIBLE_DEVICES": "6,3"})
    assert program.result() == "visible: 6,3 PCI_BUS_ID"
    assert "warning: GPU 3 is in use" in program.err
    assert f"pid {owner.pid}" in program.err


def test_a_named_card_that_is_free_is_reserved_without_a_word(machine):
    program = machine.python(DEVICE.format(device="cuda:0"), env={"START_CHILD": "1"}).prints("visible: None")
    assert machine.grab().result() == "1"
    assert program.err == ""


@pytest.mark.parametrize(("device", "cause"), [("cuda:8", "the last is cuda:7"), ("cuda:x", 'like "cuda:1"')])
def test_a_card_that_does_not_exist_is_refused(machine, device, cause):
    program = machine.python(DEVICE.format(device=device))
    assert program.finish() == 1
    assert cause in program.err.split("HotlapError: ")[-1]


def test_a_command_does_not_wait_for_ever_on_a_machine_with_only_unified_memory(machine):
    machine.card(0, "unified")
    program = machine.python(DEVICE.format(device=None), env={"CUDA_VISIBLE_DEVICES": "0"})
    assert program.result() == "visible: 0 PCI_BUS_ID"
    assert "warning: can't tell whether GPU 0 is free" in program.err


@pytest.mark.parametrize("pids", ["", "host_pids"])
@pytest.mark.parametrize("visited", [2, 3])
def test_a_visit_during_a_measurement_is_noticed_only_on_its_card(machine, pids, visited):
    machine.driver(pids)
    code = WATCH.format(uuid=uuid(2).removeprefix("GPU-"))
    program = machine.python(code, env={"CUDA_VISIBLE_DEVICES": uuid(2)}).prints("saw 1")
    stranger = machine.stranger(visited)
    looks = program.out.count("\n")
    until(lambda: program.out.count("\n") >= looks + 2)
    stranger.finish()
    assert program.result().endswith(f"shared: {visited == 2}")


def test_sharing_is_unknown_where_the_driver_lists_no_processes(machine):
    machine.driver("no_pids")
    program = machine.python(WATCH.format(uuid=uuid(2)), env={"CUDA_VISIBLE_DEVICES": uuid(2)})
    assert program.result().endswith("shared: None")

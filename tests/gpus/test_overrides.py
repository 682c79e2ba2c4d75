"""Commands that replace CUDA_VISIBLE_DEVICES."""

import pytest

from hotlap.errors import HotlapError
from hotlap.gpus import joblist

from .test_scripts import saved


def check(line):
    return joblist.check({7: line.replace("CVD", "CUDA_VISIBLE_DEVICES")}, "jobs", programs=False)


@pytest.mark.parametrize(
    "line",
    [
        "CVD=0 train",
        "cd sub && A='b c' CVD=\"0,1\" train",
        "nohup /usr/bin/env CVD=1 train",
        "echo $CVD; export CVD=GPU-a1; train",
        "bash -lc 'CVD=0 train'",
        "unset CVD; train",
        "env -u CVD train",
    ],
)
def test_a_list_refuses_a_literal(line):
    with pytest.raises(HotlapError, match=r"line 7: `.*CUDA_VISIBLE_DEVICES.*`.*: remove that"):
        check(line)


@pytest.mark.parametrize(
    ("line", "warnings"),
    [
        ("CVD=${CVD%%,*} train", 0),
        ("CVD=$(echo $CVD | cut -d, -f1) train", 0),
        ("for gpu in ${CVD//,/ }; do CVD=$gpu train; done", 0),
        ("CVD= prepare && CVD=-1 prepare", 0),
        ("grep CVD=0 log # CVD=0 train", 0),
        ("for gpu in 0 1; do CVD=$gpu train; done; echo $CVD", 1),
    ],
)
def test_other_values_get_a_warning_at_most(line, warnings):
    assert len(check(line)) == warnings


@pytest.mark.parametrize(
    ("line", "name", "content", "warnings"),
    [
        ("./train", "train", b"#!/bin/sh\ncat <<E\nit's\nE\nexport CVD=0\n", 1),
        ("bash train.sh -c x", "train.sh", b"CVD=$1 \\\n  python train.py\n", 1),
        ("bash train.sh", "train.sh", b'# export CVD=0\nIFS=, read -a gpus <<<"$CVD"\nCVD=${gpus[0]} train\n', 0),
        ("python train.py", "train.py", b'import os\nos.environ["CVD"] = "0"\n', 1),
        ("python train.py", "train.py", b'"""Usage:\nCVD=0 python train.py\n"""\n# os.environ["CVD"] = "0"\n', 0),
    ],
)
def test_a_script_that_sets_it_is_named(tmp_path, monkeypatch, line, name, content, warnings):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / name, content.replace(b"CVD", b"CUDA_VISIBLE_DEVICES"))
    assert [f"{name} may put the job" in warning for warning in check(line)] == [True] * warnings


def test_a_single_command_runs_with_a_warning(machine):
    grab = machine.grab(run=["env", "CUDA_VISIBLE_DEVICES=5", "printenv", "CUDA_VISIBLE_DEVICES"])
    assert grab.result() == "5"
    assert "warning: `CUDA_VISIBLE_DEVICES=5` may put the job on other people's GPUs" in grab.err

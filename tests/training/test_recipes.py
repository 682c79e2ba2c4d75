"""docs/training.md as it is written, and `hotlap run` on real trainers and launchers."""

import functools
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from transformers import DataCollatorForSeq2Seq, TrainingArguments

import hotlap
from hotlap.cli import main
from tests.models import calls, reasons, tiny
from tests.test_docs import PAGES, ROOT, blocks
from tests.training.test_trainers import (  # noqa: F401
    BACKEND,
    TEXTS,
    _fresh_accelerator,
    datasets,
    examples,
    pytestmark,
    tokenizer,
    trl,
    usual,
)

PAGE = PAGES["training.md"]
COMMANDS = [shlex.split(line) for code in blocks(PAGE, "sh") for line in code.splitlines()]
GRPO = """
import os, sys, torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

def reward(completions, **_):
    return [float(text.count("w1")) for text in completions]

torch.manual_seed(0)
arguments = GRPOConfig(
    "out", use_cpu=True, bf16=False, report_to=[], save_strategy="no", max_steps=3, learning_rate=0.01,
    max_completion_length=6,
)
dataset = Dataset.from_dict({"prompt": [f"w{number} w7" for number in range(3, 19)]})
trainer = GRPOTrainer("my-model", reward, arguments, dataset, peft_config=LoraConfig(task_type="CAUSAL_LM"))
trainer.train()
torch.save(trainer.model.state_dict(), f"rank{os.environ.get('RANK', 0)}.pt")
"""
# Only one rank generates, and each calls a DDP model in its own shape, so tuning must not wait for the other.
UNEVEN = """
import torch
from torch import distributed, nn
from transformers import AutoModelForCausalLM

distributed.init_process_group("gloo")
rank = distributed.get_rank()
ids = torch.tensor([[3, 4, 5]])
model = nn.parallel.DistributedDataParallel(AutoModelForCausalLM.from_pretrained("my-model").train())
judge = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).eval()
for _ in range(2):
    with torch.no_grad():
        judge(torch.ones(1 + rank, 4))
    model(ids, labels=ids).loss.backward()
    if rank == 1:
        model.module.generate(ids, max_new_tokens=2)
distributed.destroy_process_group()
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # It would report each load to the Hub.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # lm-eval would look the model up.
    tiny().save_pretrained("my-model")
    tokenizer().save_pretrained("my-model")


def command(*start):
    (words,) = (words for words in COMMANDS if words[: len(start)] == list(start))
    at = words.index("run") + 1
    return [*words[:at], "--backends", "eager", "--report", "report.json", *words[at:]]


def counts(file="report.json"):
    return [model["calls"] for model in json.loads(Path(file).read_text())["models"]]


def run(words):
    with pytest.raises(SystemExit) as stop, torch.enable_grad():
        main(words[1:])
    assert not stop.value.code


def launch(words, *options):
    """Two CPU ranks on the loopback interface. The last option takes a free port."""
    # While it is bound and does not listen, the launcher can take the port, and no other test is given it.
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    port = held.getsockname()[1]
    at = words.index("-m")
    line = [Path(sys.executable).with_name(words[0]), *words[1:at], *options, str(port), *words[at:]]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "HF_HOME": "hf", "HF_HUB_OFFLINE": "1"}
    settings |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "src")}
    with held, subprocess.Popen(line, env=os.environ | settings, stderr=subprocess.PIPE, text=True) as process:
        try:
            _, err = process.communicate(timeout=900)  # It only ends a hang.
        finally:
            if process.poll() is None:
                for one in [*psutil.Process(process.pid).children(recursive=True), process]:
                    one.kill()
    assert process.returncode == 0, err
    return err


def task(monkeypatch):
    """One for lm-eval, on a local file. Indexing its own tasks would take most of a test's time."""
    manager = pytest.importorskip("lm_eval.tasks").TaskManager
    monkeypatch.setattr(manager, "__init__", functools.partialmethod(manager.__init__, include_defaults=False))
    Path("rows.json").write_text(json.dumps([{"text": text, "answer": "w5"} for text in TEXTS[:3]]))
    return {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.json"}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["w5"], "max_gen_toks": 4},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }


def test_an_unchanged_grpo_script_gets_fast_rollouts_and_the_same_weights(capsys):
    Path("train.py").write_text(GRPO)
    exec(GRPO, {})
    want = torch.load("rank0.pt")
    Path("rank0.pt").unlink()
    run(command("hotlap", "run", "train.py"))
    said = [line for line in capsys.readouterr().err.splitlines() if "hotlap" in line]
    assert counts() == [{"tuned": 3, "fallback": 0}] and len(said) == 2, said
    assert any(weight.abs().max() > 0.01 for name, weight in want.items() if "lora_B" in name)
    torch.testing.assert_close(torch.load("rank0.pt"), want, rtol=0, atol=0)


def test_lm_evals_command_generates_fast(monkeypatch):
    Path("mine.yaml").write_text(json.dumps(task(monkeypatch)))
    *words, _ = command("hotlap", "run", "lm_eval")
    run([*words, "mine.yaml", "--device", "cpu"])
    assert counts() == [{"tuned": 3, "fallback": 0}]


def test_each_rank_of_grpo_under_torchrun_gets_fast_rollouts():
    Path("train.py").write_text(GRPO)
    launch(command("torchrun"), "--master_addr", "127.0.0.1", "--master_port")
    assert counts() == counts("report.rank1.json") == [{"tuned": 3, "fallback": 0}]
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), rtol=0, atol=0)


def test_no_rank_waits_for_anothers_tuning_under_accelerate():
    Path("train.py").write_text(UNEVEN)
    err = launch(command("accelerate"), "--main_process_ip", "127.0.0.1", "--main_process_port")
    assert (counts(), counts("report.rank1.json")) == ([], [{"tuned": 2, "fallback": 0}])
    assert err.count("alone: its calls involve other ranks") == 2


def for_trl(_):
    def reward(completions, **_):
        return [float(len(text)) for text in completions]

    arguments = trl.GRPOConfig(**usual("out"), max_steps=1, max_completion_length=4)
    return {"reward": reward, "args": arguments, "dataset": datasets.Dataset.from_dict({"prompt": TEXTS})}


def for_trainer(_):
    arguments = TrainingArguments(**usual("out"), num_train_epochs=1)
    return {"args": arguments, "collator": DataCollatorForSeq2Seq(tokenizer()), "dataset": examples()}


def for_lm_eval(monkeypatch):
    return {"tasks": [task(monkeypatch)]}


@pytest.mark.parametrize(
    ("code", "names"),
    list(zip(blocks(PAGE, "python"), [for_trl, for_trainer, for_lm_eval], strict=True)),
    ids=["trl", "trainer", "lm-eval"],
)
def test_the_recipes_take_the_fast_path(code, names, monkeypatch):
    monkeypatch.setattr(hotlap, "tune", functools.partial(hotlap.tune, strategy=BACKEND))
    model = tiny()
    exec(code, {"hotlap": hotlap, "model": model, "tokenizer": tokenizer(), **names(monkeypatch)})
    assert calls(model) == (1, 0), reasons(model)

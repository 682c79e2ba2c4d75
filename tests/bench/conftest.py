import csv
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from hotlap.cli import main
from tests.models import BASE, tiny

SMALL = ["--random_weights", "--backends", "eager", "--iterations", "1", "--warmup_iters", "0"]


def heed_ctrl_c():
    """Tests that run in a shell's background would pass on to their children that it is ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def hurried(env):
    """For tests that start many processes. Compilers have tests of their own."""
    folders = [str(Path(__file__).parents[1] / "quick_start"), env.get("PYTHONPATH")]
    return env | {"PYTHONPATH": ":".join(filter(None, folders)), "TORCHDYNAMO_DISABLE": "1"}


def add_tokenizer(folder, **settings):
    words = Tokenizer(models.WordLevel({"a": 3, "b": 4}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, **settings).save_pretrained(folder)


class Desk:
    """A folder with two tiny models, and the commands that a test starts in it."""

    def __init__(self, folder):
        self.folder, self.started, self.env = folder, [], hurried(os.environ)
        for name in ("one", "two"):
            AutoConfig.for_model("llama", **BASE | {"max_position_embeddings": 10**7}).save_pretrained(folder / name)

    def start(self, *words):
        log = self.folder / f"{len(self.started)}"
        with log.with_suffix(".out").open("w") as out, log.with_suffix(".err").open("w") as err:
            command = [sys.executable, "-m", "hotlap", *map(str, words)]
            process = subprocess.Popen(
                command, cwd=self.folder, env=self.env, stdout=out, stderr=err, preexec_fn=heed_ctrl_c
            )
        process.out, process.err = log.with_suffix(".out").read_text, log.with_suffix(".err").read_text
        self.started.append(process)
        return process

    def sweep(self, *words):
        return self.start("benchmark-all", *SMALL, *words)

    def rows(self):
        path = self.folder / "benchmark_all.csv"
        return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []

    def close(self):
        for process in self.started:
            if process.poll() is None:
                for one in [*psutil.Process(process.pid).children(recursive=True), process]:
                    one.kill()


@pytest.fixture
def folder(tmp_path, monkeypatch, quick):
    monkeypatch.chdir(tmp_path)
    tiny().config.save_pretrained("=[red]tiny")
    return "=[red]tiny"


@pytest.fixture
def hotlap(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as stop:
            main([str(word) for word in words])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    yield desk
    desk.close()

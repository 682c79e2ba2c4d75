"""The shell examples of the README, the docs and the help, as typed, on the simulated server with tiny models."""

import re
import signal
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hotlap.cli.options import DEFAULT_MODEL
from tests.bench.conftest import heed_ctrl_c, hurried
from tests.models import tiny
from tests.test_docs import HELP, SHELL

pytestmark = pytest.mark.slow

# Every command is run, unless it matches one of these.
NOT_RUN = {
    r"--executor slurm": "needs a Slurm cluster",
    r"\bcompute-sanitizer |\bpython benchmarks/": "measures real models or a real GPU",
    r"--workload ": "a whole workload takes many minutes on a CPU; tests/bench/test_workloads.py runs short ones",
    r"^hotlap serve |^curl ": "a server runs until it is stopped; tests/serve starts one on a free port, and calls it",
    r"\bhotlap run (train\.py|lm_eval)": "needs a model that generates; tests/training/test_recipes.py runs it",
    r"-m venv |\bpip install |\bpytest ": "installs hotlap or starts these tests, as .ci/run does",
}
CLASSIFY = """
import pathlib, sys, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 2)).eval()
with torch.no_grad():
    for photo in pathlib.Path(sys.argv[1]).iterdir():
        print(photo, model(torch.rand(1, 4)).argmax())
"""
FILES = {
    "classify.py": CLASSIFY,
    "photos/cat.jpg": "",
    "package/module.py": "print('ran')",
    "prompts.jsonl": '{"prompt": "w5 w6"}\n',
    "prompts.txt": "w5 w6\n",
    "train.py": "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])",
    "train.sh": '#!/bin/sh\ntest "$1" -gt 0 && echo "$CUDA_VISIBLE_DEVICES"',
    "jobs.txt": "python train.py --seed 1\npython train.py --seed 2\n",
    "bin/python": f'#!/bin/sh\nexec "{sys.executable}" "$@"',
    "bin/hotlap": '#!/bin/sh\nexec python -m hotlap "$@"',
    ".venv/bin/tune": '#!/bin/sh\nexec hotlap tune "$@"',
}


def examples():
    for command in dict.fromkeys(part.strip() for line in SHELL + HELP for part in line.split(" && ")):
        marks = [pytest.mark.skip(reason=why) for pattern, why in NOT_RUN.items() if re.search(pattern, command)]
        if command:
            yield pytest.param(command, marks=marks, id=" ".join(command.split()))


def stand_in(folder):
    """A folder wins over a Hub model of the same name."""
    tiny(num_hidden_layers=1, max_position_embeddings=2**17).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(101)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@pytest.mark.parametrize("command", list(examples()))
def test_shell_examples_run(machine, command):
    for name, text in FILES.items():
        (path := machine.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    for name in re.findall(r"--model[_-]id[ =](\S+)", command) or [DEFAULT_MODEL]:
        stand_in(machine.root / name)
    env = hurried(machine.env) | {
        "PATH": f"{machine.root / 'bin'}:{machine.env['PATH']}",
        "HOTLAP_CACHE_DIR": str(machine.root / "cache"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    if " 4121" in command:  # the docs' job
        command = command.replace("4121", machine.grab("--detach").result())
    process = machine.start("bash", "-c", command, env=env, preexec_fn=heed_ctrl_c)
    if watching := "--watch" in command:
        process.prints("\n").send_signal(signal.SIGINT)
    assert process.wait(900) == (130 if watching else 0), process.err
    assert process.out or command.startswith("hotlap generate")  # Its answers go to a file.
    assert "Traceback" not in process.err
    for name in re.findall(r"--(?:output|report|save) (\S+)", command):
        assert (machine.root / name).stat().st_size

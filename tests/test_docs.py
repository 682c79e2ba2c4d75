"""The examples in the README, the docs and the commands' help."""

import functools
import re
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

import hotlap
from hotlap.cli import app, main

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


PYTHON = [
    pytest.param(code, id=f"{name}-{index}", marks=[pytest.mark.hub, pytest.mark.slow] * ("from_pretrained" in code))
    for name, text in PAGES.items()
    for index, code in enumerate(blocks(text, "python"))
    # tests/training/test_recipes.py and tests/llm/test_images.py run these pages.
    if '"cuda' not in code and name not in ("training.md", "images.md")
]
SHELL = [
    line for text in PAGES.values() for code in blocks(text, "sh") for line in code.replace("\\\n", "").split("\n")
]
HELP = [re.search(r"xample: (hotlap .*)", command.callback.__doc__)[1] for command in app.registered_commands]


class Classifier(nn.Linear):
    def forward(self, input_ids):
        return super().forward(input_ids)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("code", PYTHON)
def test_python_examples_run(code, tmp_path, monkeypatch, quick):
    monkeypatch.chdir(tmp_path)
    # No time for compilers, which have tests of their own. A backend that the strategy names is built all the same.
    strategy = {"strategy": "traced"} if "class Traced" in code else {}
    monkeypatch.setattr(hotlap, "tune", functools.partial(hotlap.tune, time_budget=0.001, **strategy))
    model, images = Classifier(4, 2).eval(), torch.rand(2, 3, 4)
    if "hotlap.save" in code:
        hotlap.tune(model, [images])
    names = {"hotlap": hotlap, "torch": torch, "model": model, "images": images, "inputs": {"input_ids": images}}
    exec(code, names)
    assert "untune" in code or hotlap.report(names["model"]).to_dict()["graphs"]
    if strategy:
        with torch.no_grad():
            torch.testing.assert_close(model(3 * images), Classifier.forward(model, 3 * images))
        report = hotlap.report(model).to_dict()
        assert (report["graphs"][0]["winner"], report["calls"]) == ("traced", {"tuned": 1, "fallback": 0})


@pytest.mark.parametrize("example", HELP)
def test_an_example_in_the_help_can_be_copied_as_one_line(example, capsys):
    with pytest.raises(SystemExit):
        main([example.split()[1], "--help"])
    assert f"Example: {example}\n" in capsys.readouterr().out


def test_the_list_of_commands_cuts_no_summary_short(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        main(["--help"])
    usage, commands = capsys.readouterr().out.split("Commands:")
    assert "Example: hotlap " in usage and "..." not in commands


@pytest.mark.parametrize("line", [line for line in SHELL + HELP if line.startswith("hotlap ")])
def test_command_examples_name_real_options(line, capsys):
    _, command, *words = shlex.split(line, comments=True)
    with pytest.raises(SystemExit) as stop:
        main([command, "--help", *words])
    assert stop.value.code == 0 and f"Usage: hotlap {command}" in capsys.readouterr().out

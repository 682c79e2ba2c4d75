"""`hotlap run`, `hotlap inspect`, and `hotlap tune` with files."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hotlap import api
from hotlap.cli import main
from tests.models import tiny
from tests.modules.toys import set_timings

EXAMPLES = Path(__file__).parents[2] / "examples"
INFERENCE = """
import sys, torch
from tests.modules.toys import Net

def main():
    model = Net()
    with torch.inference_mode():
        for size in sys.argv[2:]:
            print(sys.argv[1], round(model(torch.ones(int(size), 8)).sum().item(), 2))

if __name__ == "__main__":
    main()
"""


@pytest.fixture
def hotlap(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOTLAP_CACHE_DIR", str(tmp_path / "cache"))
    set_timings(monkeypatch, eager=2, aot_eager=1)
    Path("infer.py").write_text(INFERENCE)

    def run(*words):
        with pytest.raises(SystemExit) as stop, torch.enable_grad():
            main([str(word) for word in words])
        return stop.value.code, *capsys.readouterr()

    return run


def models():
    return json.loads(Path("report.json").read_text())["models"]


def test_a_report_on_standard_output_follows_the_scripts_own(tmp_path):
    (tmp_path / "say.py").write_text("print('mine')")
    with (tmp_path / "out.txt").open("w") as out:
        command = [sys.executable, "-m", "hotlap", "run", "--report", "/dev/stdout", "say.py"]
        subprocess.run(command, cwd=tmp_path, stdout=out, check=True)
    first, report = (tmp_path / "out.txt").read_text().split("\n", 1)
    assert first == "mine" and json.loads(report)["models"] == []


def test_a_report_does_not_replace_what_the_script_wrote(hotlap):
    Path("write.py").write_text("import pathlib; pathlib.Path('report.json').write_text('mine')")
    code, _, err = hotlap("run", "--report", "report.json", "write.py")
    assert code == 1 and "holds something else" in err and Path("report.json").read_text() == "mine"


def test_run_tunes_an_unchanged_script_and_reuses_the_result(hotlap):
    call, words = (
        nn.Module.__call__,
        ["run", "--backends", "aot_eager", "--report", "report.json", "infer.py", "--help"],
    )
    _, want, _ = hotlap("run", "--backends", "eager", "infer.py", "--help", 2, 2)
    code, out, err = hotlap(*words, 2, 2)
    assert (code, out) == (0, want) and "tuning Net" in err and "forward: aot_eager" in err and "--help" in out
    code, out, err = hotlap(*words, 2, 2)
    assert (code, out) == (0, want) and "loaded Net" in err and "tuning Net" not in err
    assert models()[0]["calls"] == {"tuned": 2, "fallback": 0} and nn.Module.__call__ is call

    for file in Path("cache").glob("*.hotlap"):
        file.write_bytes(file.read_bytes()[:-9])
    code, out, err = hotlap(*words, 2, 2)
    assert (code, out) == (0, want) and "damaged" in err and "tuning Net" in err


def test_run_does_not_keep_what_was_timed_on_a_busy_device(hotlap, monkeypatch):
    words = ["run", "--backends", "eager", "infer.py", "x", 2]
    with monkeypatch.context() as patch:
        patch.setattr("hotlap.tuning.load.is_busy", lambda _: True)
        assert "device was busy" in hotlap(*words)[2]
    assert "tuning Net" in hotlap(*words)[2]
    assert "loaded Net" in hotlap(*words)[2]


def test_run_widens_its_ranges_in_this_run_or_the_next(hotlap):
    words = ["run", "--backends", "eager", "--report", "report.json", "infer.py", "x"]
    hotlap(*words, 2, 5)
    assert models()[0]["calls"] == {"tuned": 1, "fallback": 1}
    assert "tuning Net" in hotlap(*words, 2, 5, 3)[2] and models()[0]["calls"] == {"tuned": 3, "fallback": 0}
    _, _, err = hotlap(*words, 2, *[9] * 10)
    assert "loaded Net" in err and "tuning Net" in err and models()[0]["calls"] == {"tuned": 2, "fallback": 0}


def test_run_leaves_training_and_hooks_alone(hotlap):
    Path("train.py").write_text("""
import torch
from tests.modules.toys import Net
model, hooked, seen = Net(), Net(), []
hooked.head.register_forward_hook(lambda *_: seen.append(1))
for _ in range(2):
    model.train()(torch.ones(2, 8)).sum().backward()
    with torch.no_grad():
        model.eval()(torch.ones(2, 8)), hooked(torch.ones(2, 8))
assert "forward" not in vars(model) and len(seen) == 2
raise SystemExit(7)
""")
    code, _, err = hotlap("run", "train.py")
    assert code == 7 and "being trained" in err and "forward hook" in err and "tuning" not in err


@pytest.mark.slow
def test_run_with_the_default_backends_in_new_processes(hotlap):
    # Other tests are running beside it, and a result from a busy device is not kept.
    main = "import hotlap.cli, hotlap.tuning.load as load; load.is_busy = lambda device: False; hotlap.cli.main()"
    command = [sys.executable, "-c", main, "run", "--report", "report.json", "infer.py", "x", "2", "2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [EXAMPLES.parent, EXAMPLES.parent / "src"]))}
    first, second = (subprocess.run(command, capture_output=True, text=True, env=environment) for _ in range(2))
    assert first.stdout == second.stdout != "" and "tuning Net" in first.stderr and "tuning Net" not in second.stderr
    (model,) = models()
    timed = {candidate["backend"] for candidate in model["graphs"][0]["candidates"] if candidate["seconds"]}
    assert {"inductor", "inductor_aot"} <= timed and (model["calls"]["tuned"], model["notes"]) == (2, [])


def test_run_tunes_generate(hotlap):
    Path("chat.py").write_text("""
from tests.models import prompts, tiny
model = tiny()
for length in (3, 5):
    print(model.generate(**prompts(length), max_new_tokens=4).tolist())
""")
    want = hotlap("inspect", "chat.py")[1]
    assert "LlamaForCausalLM" in want
    for word in ("tuning", "loaded"):
        code, out, err = hotlap("run", "--backends", "eager", "--report", "report.json", "chat.py")
        assert code == 0 and want.startswith(out) and f"{word} LlamaForCausalLM" in err and "alone" not in err
        assert [model["calls"] for model in models()] == [{"tuned": 2, "fallback": 0}]


TRAINING = """
import random, sys, numpy, torch
from tests.models import prompts, tiny
model, batch = tiny(attention_dropout=float(sys.argv[1])), prompts(4)
random.seed(0), numpy.random.seed(0)
for _ in range(2):
    model.train()(**batch, labels=batch["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    print(model.generate(**batch, max_new_tokens=4, do_sample=True).tolist(), random.random(), numpy.random.rand())
    with torch.no_grad():
        model.eval().model(**batch)
"""


def test_run_tunes_generate_during_training_and_keeps_the_random_state(hotlap, capsys, monkeypatch):
    def drawing(function):
        return lambda *args, **kwargs: (torch.rand(1), random.random(), np.random.rand(), function(*args, **kwargs))

    Path("train.py").write_text(TRAINING)
    monkeypatch.setattr(sys, "argv", ["train.py", "0"])
    with torch.enable_grad():
        exec(TRAINING, {})
    want = capsys.readouterr().out
    monkeypatch.setattr(api, "tune", drawing(api.tune))
    monkeypatch.setattr(api, "load", drawing(api.load))
    for word in ("tuning", "loaded"):
        code, out, err = hotlap("run", "--backends", "eager", "train.py", 0)
        first, summary = (line for line in err.splitlines() if line.startswith("hotlap"))
        assert (code, out) == (0, want) and f"{word} LlamaForCausalLM" in first
        assert summary.endswith("2 through hotlap, 0 through the original code")
        assert "shows no gain" in summary and "tuned" not in summary


def test_the_summary_says_why_calls_ran_the_original_code(hotlap):
    Path("train.py").write_text(TRAINING)
    summary = hotlap("run", "--backends", "eager", "train.py", 0.5)[2].splitlines()[-1]
    assert "0 through hotlap, 2 through the original code (in training mode dropout is active" in summary


def test_run_tunes_generate_batch_once_an_earlier_runs_obstacle_is_gone(hotlap):
    Path("chat.py").write_text("""
import sys
from tests.models import prompts, tiny
model = tiny()
if sys.argv[1:]:
    model.lm_head.register_forward_hook(lambda *_: None)
    model.generate(**prompts(3), max_new_tokens=2)
else:
    model.generate_batch([[3, 4], [5]], max_new_tokens=2, progress_bar=False)
""")
    words = ["run", "--backends", "eager", "--report", "report.json", "chat.py"]
    assert "gained nothing" in hotlap(*words, "hooked")[2]
    assert hotlap(*words)[0] == 0 and models()[0]["calls"] == {"tuned": 1, "fallback": 0}


@pytest.fixture
def installed(hotlap, monkeypatch):
    """The package `my_tool`, with the command `my-tool`."""
    for folder in ("site/my_tool", "site/my_tool-1.dist-info", "my-tool"):  # The last must not hide the command.
        Path(folder).mkdir(parents=True)
    Path("site/my_tool/__init__.py").write_text(INFERENCE.replace("\n\nif __name__", "\n    return 5\n\nif __name__"))
    Path("site/my_tool/__main__.py").write_text("from . import main; raise SystemExit(main())")
    Path("site/my_tool-1.dist-info/METADATA").write_text("Name: my_tool")
    Path("site/my_tool-1.dist-info/entry_points.txt").write_text("[console_scripts]\nmy-tool = my_tool:main")
    monkeypatch.syspath_prepend(Path("site").absolute())
    yield
    sys.modules.pop("my_tool", None)


@pytest.mark.parametrize(("program", "status"), [(["-m", "infer"], 0), (["-m", "my_tool"], 5), (["my-tool"], 5)])
def test_run_takes_a_module_or_an_installed_command(hotlap, installed, program, status):
    argv = sys.argv
    for word in ("tuning", "loaded"):
        code, out, err = hotlap("run", "--backends", "eager", *program, "-m", 2)
        assert code == status and out.startswith("-m ") and f"{word} Net" in err and "1 through hotlap" in err
    assert sys.argv is argv


@pytest.mark.parametrize(
    ("script", "line"),
    [
        ("print(1)", "saw no model: some.py called none"),
        ("for _ in range(9): Net().train()(ones(2, 8))", "left Net, Net, Net and 6 more alone: it is being trained"),
    ],
)
def test_run_sums_up_in_one_line_if_it_tuned_nothing(hotlap, script, line):
    Path("some.py").write_text(f"from torch import ones\nfrom tests.modules.toys import Net\n{script}")
    (said,) = hotlap("run", "some.py")[2].splitlines()
    assert said.startswith(f"hotlap: {line}")


def test_each_rank_has_its_own_result_and_report(hotlap, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        err = hotlap("run", "--backends", "eager", "--report", "report.json", "infer.py", "x", 2)[2]
        assert f"hotlap, rank {rank}: tuning Net" in err
    assert sorted(file.name for file in Path().glob("*.json")) == ["report.json", "report.rank1.json"]


def test_inspect(hotlap):
    code, out, _ = hotlap("inspect", "--report", "report.json", "infer.py", "x", 2, 3)
    assert code == 0 and "Worth tuning: Net" in out and "[2, 8] | [3, 8]" in out
    assert models()[0]["modules"][0]["calls"] == 2


def test_tune_saves_and_loads(hotlap):
    tiny().config.save_pretrained("tiny")
    words = ["tune", "--model_id", "tiny", "--device", "cpu", "--random_weights", "--max_new_tokens", 3]
    assert hotlap(*words, "--backends", "eager", "--save", "tiny.hotlap")[0] == 0
    code, out, err = hotlap(*words, "--load", "tiny.hotlap", "--report", "report.json")
    assert code == 0 and "loaded in" in out and "are the same" in out and "recording" not in err
    assert json.loads(Path("report.json").read_text())["calls"]["tuned"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "missing.py"], "cannot read missing.py"),
        (["run", "missing"], "an installed command, or -m"),
        (["run", "sh", "train.sh"], "not a Python command"),
        (["run", "python", "infer.py"], "leave python out"),
        (["run", "-m", "infer.py"], "leave -m out"),
        (["run", "-m", "missing.train"], "no module missing.train"),
        (["run", "-m", "json.missing"], "no module json.missing"),
        (["run", "-m", "email"], "without __main__.py"),
        (["run", "torchrun", "infer.py"], "-m hotlap run train.py"),
        (["run", "accelerate", "launch", "infer.py"], "-m hotlap run train.py"),
        (["run", "--backends", "warp", "infer.py"], "unknown backend"),
        (["run", "--report", "no/report.json", "infer.py"], "create the folder"),
        (["inspect", "infer.py", "x"], "called no model"),
        (["tune", "--device", "cpu", "--load", "infer.py"], "not a hotlap file"),
        (["tune", "--load", "file", "--backends", "eager"], "leave --backends"),
        (["tune", "--save", "."], "is a folder"),
    ],
)
def test_bad_command_lines(hotlap, words, message):
    code, _, err = hotlap(*words)
    assert code == 1 and err.startswith("error: ") and message in err


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("example", ["resnet.py", "embeddings.py"])
def test_the_quick_examples(example, tmp_path):
    if example == "embeddings.py":
        pytest.importorskip("sentence_transformers")
    command, environment = (
        [sys.executable, EXAMPLES / example, "onnxruntime"],
        os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(": True\n") and "1 through hotlap, 0 through" in done.stdout
    assert any(
        line.split()[:2] in (["onnxruntime", "won"], ["onnxruntime", "passed"]) for line in done.stdout.splitlines()
    )

"""`hotlap run`, `hotlap inspect`, and `hotlap tune` with files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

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

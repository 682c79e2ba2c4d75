import csv
import json
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from hotlap import HotlapError
from hotlap.bench import calls, storage
from hotlap.bench.answers import Answer, Question
from hotlap.bench.results import Results
from hotlap.bench.spec import parse_batch_sizes, parse_formats, parse_lengths
from hotlap.llm.roofline import weight_bytes
from tests.bench.conftest import add_tokenizer, hurried
from tests.models import tiny

SHAPES = Path(__file__).parents[2] / "benchmarks"
SMALL = ["--device", "cpu", "--random_weights", "--backends", "eager"]


@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_tune_shows_tables_winners_and_both_answers(hotlap, folder, cache):
    code, out, err = hotlap("tune", "--model-id", folder, "--cache", cache, "--max_new_tokens", 5, *SMALL)
    assert code == 0 and "recording" in err
    for part in ("prefill inputs: Tensors", "decode: candidates", "eager wins", "Original model", "are the same"):
        assert part in out


@pytest.mark.parametrize("scenario", ["aot", "vanilla"])
@pytest.mark.parametrize("cache", ["static", "dynamic", "no_cache"])
def test_benchmark_writes_a_row_for_each_pair(hotlap, folder, scenario, cache):
    words = ["--scenario", scenario, "--cache", cache, "--sequence_lengths", "1,4 6,1", "--batch-size", 2]
    code, out, _ = hotlap("benchmark", "--model_id", folder, *words, "--output", "rows.json", *SMALL)
    data = json.loads(Path("rows.json").read_text())
    assert code == 0 and folder in out and data["version"] == 1 and data["environment"]["dtype"] == "float32"
    assert [(row["isl"], row["osl"]) for row in data["rows"]] == [(1, 4), (6, 1)]
    for row in data["rows"]:
        assert (row["scenario"], row["cache"], row["batch_size"], row["recompiles"]) == (scenario, cache, 2, 0)
        assert row["backend"] == ("eager" if scenario == "aot" else "stock")
        assert row["tokens_per_second"] == pytest.approx(2 * row["osl"] / row["mean_time"])
        assert row["min_time"] <= row["mean_time"] <= row["max_time"]


def test_tune_quantises_and_load_takes_the_format_from_the_file(hotlap, folder):
    words = ["tune", "--model_id", folder, "--max_new_tokens", 3, "--report", "report.json"]
    for more in (["--quantize", "int8", "--save", "saved", *SMALL], ["--load", "saved", *SMALL[:3]]):
        assert hotlap(*words, *more)[0] == 0
        assert json.loads(Path("report.json").read_text())["quantization"]["format"] == "int8"


@pytest.mark.parametrize(("words", "cause"), [([], "near-tie"), (["--quantize", "fp8"], "quantisation to fp8")])
def test_answers_that_part_get_their_cause(hotlap, folder, monkeypatch, words, cause):
    answers = iter([Answer([1, 2, 3], "a b c", 1), Answer([1, 2, 4], "a b d", 1)])
    monkeypatch.setattr(Question, "ask", lambda *_: next(answers))
    code, out, _ = hotlap("tune", "--model_id", folder, *words, *SMALL)
    assert code == 0 and "part after 2 tokens" in out and cause in out.split("part after")[1].splitlines()[0]


def test_a_quantised_row_has_the_change_in_the_logits_and_the_limit_of_its_own_bytes(hotlap, folder, monkeypatch):
    monkeypatch.setattr("hotlap.llm.roofline.read_bandwidth", lambda _: 1e9)
    words = ["benchmark", "--model_id", folder, "--sequence_lengths", "2,2", *SMALL]
    shown = [hotlap(*words, "--quantize", name, "--output", f"{name}.json")[1] for name in ("none", "int8")]
    plain, int8 = (json.loads(Path(f"{name}.json").read_text()) for name in ("none", "int8"))
    (before,), (row,), found = plain["rows"], int8["rows"], int8["reports"][0]["report"]["quantization"]
    assert (before["quantize"], before["logit_change"]) == (None, None) and "logits" not in shown[0]
    assert row["quantize"] == "int8" and f"logits change by {found['logit_change']:.2%}" in shown[1]
    assert (row["logit_change"], row["same_top_token"]) == (found["logit_change"], found["same_top_token"])
    spared = 1e9 / before["limit_tokens_per_second"] - 1e9 / row["limit_tokens_per_second"]
    assert spared == pytest.approx(weight_bytes(tiny()) - found["weight_bytes"]) and spared > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune --quantize int2", "expected none, int8, fp8 or int4"),
        ("tune --quantize int8 --load saved", "leave --quantize out"),
        ("tune --quantize int8 --cache dynamic", "needs the static cache"),
        ("benchmark --quantize int8,fp8", "give one format"),
        ("benchmark --quantize int8 --scenario vanilla", "use --scenario aot"),
        ("benchmark --quantize fp8 --cache no_cache", "--cache static"),
        ("benchmark-all --quantize ,", "expected none, int8, fp8 or int4"),
    ],
)
def test_a_quantisation_that_cannot_work_is_refused_before_the_model_is_looked_for(hotlap, words, message):
    code, out, err = hotlap(*words.split(), "--model_id", "./missing")
    assert (code, out) == (1, "") and err.startswith("error: ") and message in err


def test_formats_and_batch_sizes_are_read_as_people_type_them():
    assert parse_formats([" none, INT8;fp8,", "int8"]) == [None, "int8", "fp8"]
    assert parse_batch_sizes([" 1, 8;32,", "8"]) == [1, 8, 32]


@pytest.mark.parametrize("words", [["tune", "--max_new_tokens", 1], ["benchmark", "--sequence_lengths", "1,1"]])
def test_a_command_reads_the_config_once(hotlap, folder, monkeypatch, words):
    monkeypatch.setattr(AutoConfig, "from_pretrained", read := Mock(wraps=AutoConfig.from_pretrained))
    assert hotlap(*words, "--model_id", folder, *SMALL)[0] == 0 and read.call_count == 1


def test_benchmark_loads_weights_and_an_adapter(hotlap, folder):
    tiny().save_pretrained("base")
    get_peft_model(tiny(), LoraConfig(task_type="CAUSAL_LM")).save_pretrained("lora")
    words = ["--model_id", "base", "--adapter", "lora", "--sequence_lengths", "2,2", "--output", "rows.json"]
    assert hotlap("benchmark", *words, "--device", "cpu", "--backends", "eager")[0] == 0
    assert json.loads(Path("rows.json").read_text())["rows"][0]["backend"] == "eager"


def test_earlier_results_are_kept(hotlap, folder):
    Path("rows.csv").write_text("first")
    Path("rows.1.csv").write_text("second")
    code, _, err = hotlap(
        "benchmark", "--model_id", folder, "--sequence_lengths", "1,1 2,1", "--output", "rows.csv", *SMALL
    )
    assert code == 0 and "as rows.2.csv" in err and not Path("rows.3.csv").exists()
    assert [Path(name).read_text() for name in ("rows.2.csv", "rows.1.csv")] == ["first", "second"]
    assert [row["model"] for row in csv.DictReader(Path("rows.csv").read_text().splitlines())] == [f"'{folder}"] * 2


def test_benchmark_runs_the_users_own_prompts(hotlap, folder, monkeypatch):
    add_tokenizer(folder)
    Path("prompts.txt").write_text("a\nb b a\n\nb a b a b\n")
    monkeypatch.setattr(calls, "time_batch", timed := Mock(wraps=calls.time_batch))
    words = ["--prompts", "prompts.txt", "--max_new_tokens", 2, "--batch_size", 2, "--output", "rows.json"]
    assert hotlap("benchmark", "--model_id", folder, *words, *SMALL)[0] == 0
    seen = [call.args[1]["input_ids"].tolist() for call in timed.call_args_list]
    assert seen[:2] == [[[0, 0, 3], [4, 4, 3]], [[4, 3, 4, 3, 4], [0, 0, 0, 0, 3]]]
    assert [(row["isl"], row["osl"]) for row in json.loads(Path("rows.json").read_text())["rows"]] == [(3, 2)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sequence_lengths", "128x1024"], 'expected pairs like "128,1024"'),
        (["--sequence_lengths", "0,5"], "at least 1"),
        (["--sequence_lengths", "600,101"], "has 700 positions"),
        (["--output", "rows.txt"], ".csv, .json or .html"),
        (["--output", "missing/rows.csv"], "create the folder"),
        (["--prompts", "nothing.txt"], "leave out --sequence_lengths"),
        (["--max_new_tokens", "3"], "goes with --prompts"),
        (["--workload", "many"], "has its own requests"),
        (["--device", "tpu"], 'expected "cpu"'),
        (["--backends", "warp"], "unknown backend"),
        (["--model_id", "./missing"], "not a folder"),
        (["--model_id", "."], "no config.json"),
        (["--model_id", "bert"], "encoder-only"),
        (["--model_id", "t5"], "encoder-decoder"),
        (["--model_id", SHAPES / "llama-2-7b", "--batch_size", "1000000"], "too little memory"),
        ([], "pass --random_weights"),
        (["--random_weights", "--adapter", "."], "did not load"),
        pytest.param(["--model_id", "hotlap-tests/no-such-model"], "cannot load", marks=pytest.mark.hub),
    ],
)
def test_bad_input_gets_one_short_line(hotlap, folder, words, message):
    for kind in ("bert", "t5"):
        AutoConfig.for_model(kind).save_pretrained(kind)
    lengths = [] if "--sequence_lengths" in words else ["--sequence_lengths", "4,4"]
    code, out, err = hotlap("benchmark", "--model_id", folder, "--device", "cpu", *lengths, *words)
    last = err.splitlines()[-1]
    assert (code, out) == (1, "") and last.startswith("error: ") and message in last and len(last) < 450


def test_a_sweep_on_a_gpu_that_is_not_there_starts_no_job(hotlap, folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    code, _, err = hotlap("benchmark-all", "--model_id", folder, "--device", "cuda")
    assert code == 1 and "try --device cpu" in err and not Path("benchmark_all.csv").exists()


def test_the_version_is_shown(hotlap):
    assert hotlap("--version") == (0, f"hotlap {metadata.version('hotlap')}\n", "")


def test_no_network_is_named_as_the_cause(tmp_path):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "hotlap", "tune", "--device", "cpu"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "cannot be reached" in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("name", ["tune", "benchmark", "benchmark-all"])
def test_the_bare_commands_are_installed_and_their_help_needs_no_torch(name):
    script = Path(sys.executable).with_name(name)
    if not script.exists():
        pytest.skip("hotlap is not installed")
    done = subprocess.run([sys.executable, "-X", "importtime", script, "--help"], capture_output=True, text=True)
    assert f"Example: hotlap {name} " in done.stdout and "typer" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize(("shape", "billions"), [("phi-3-mini", 3.82), ("llama-3.1-8b", 8.03), ("qwen3-0.6b", 0.60)])
def test_the_shipped_shapes_have_the_real_models_sizes(shape, billions):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(SHAPES / shape))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.006)


sizes = st.integers(1, 99999)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(sizes, sizes), min_size=1), st.sampled_from([",", ", "]), st.sampled_from([" ", "; ", "\n"]))
def test_lengths_are_read_back(pairs, comma, gap):
    assert parse_lengths([gap.join(f"{isl}{comma}{osl}" for isl, osl in pairs)]) == list(dict.fromkeys(pairs))


@settings(derandomize=True, deadline=None)
@given(st.text("0129, ;-x²٣"))
def test_any_text_gives_lengths_or_a_clear_error(text):
    try:
        assert min(map(min, parse_lengths([text]))) >= 1
    except HotlapError as error:
        assert "--sequence_lengths" in str(error)


def test_an_idle_cuda_toolkit_is_no_warning(tmp_path):
    script = "from hotlap.bench.session import quiet_imports; quiet_imports(); import torch.utils.cpp_extension"
    env = os.environ | {"CUDA_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("benchmark --iterations 1000000000000", "100000"),
        ("benchmark-all --warmup_iters 1000000000000", "100000"),
        ("benchmark --batch_size 1000000000000", "1000000"),
        ("benchmark-all --batch_size 1000000000000", "1,000,000"),
        ("benchmark --sequence_lengths 1,1000000000000", "20,000,000"),
        ("benchmark --prompts p.txt --max_new_tokens 1000000000000", "20000000"),
        ("tune --max_new_tokens 1000000000000", "20000000"),
    ],
)
def test_a_count_past_its_limit_is_refused_with_the_limit(hotlap, words, limit):
    code, out, err = hotlap(*words.split(), "--model_id", "./missing")
    assert code and not out and limit in re.findall(r"[0-9,]+", err)


def test_a_config_with_a_million_layers_is_not_built(hotlap, folder):
    AutoConfig.for_model("llama", num_hidden_layers=10**6).save_pretrained("deep")
    code, _, err = hotlap("benchmark", "--model_id", "deep", *SMALL)
    assert code == 1 and "over the limit of 10,000" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [("--save same --report ./same", "both name same"), ("--report rows.json", "holds something else")],
)
def test_a_report_replaces_no_other_result(hotlap, folder, words, message):
    storage.write(Results(), Path("rows.json"))
    code, _, err = hotlap("tune", "--model_id", folder, *words.split(), *SMALL)
    assert code == 1 and message in err and "loading" not in err


@pytest.mark.parametrize("words", [["status"], ["grab", "--", "true"]])
def test_sharing_gpus_on_windows_is_refused(hotlap, monkeypatch, words):
    monkeypatch.setattr("hotlap.cli.options.sys", SimpleNamespace(platform="win32"))
    code, _, err = hotlap(*words)
    assert code == 1 and "needs Linux" in err


AS_ON_WINDOWS = """
import builtins, sys, types

def without_unix(name, importer=None, *args, original=builtins.__import__, **kwargs):
    if name in ("pwd", "fcntl") and (importer or {}).get("__name__", "").startswith("hotlap"):
        raise ModuleNotFoundError(name)
    return original(name, importer, *args, **kwargs)

builtins.__import__ = without_unix
import hotlap.bench.answers, hotlap.bench.session, hotlap.bench.sweep, hotlap.cli, hotlap.scripts.autotune
hotlap.bench.session.sys = types.SimpleNamespace(platform="win32", stderr=sys.stderr)
hotlap.cli.benchmark_main()
"""


@pytest.mark.slow
def test_benchmark_needs_no_module_that_windows_lacks(folder):
    command = [sys.executable, "-c", AS_ON_WINDOWS, "--model_id", folder, "--sequence_lengths=2,2", *SMALL]
    done = subprocess.run(command, env=hurried(os.environ), capture_output=True, text=True)
    assert done.returncode == 0 and "Tokens/s" in done.stdout, done.stderr

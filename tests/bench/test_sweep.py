import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from transformers import AutoConfig

from hotlap.bench import storage
from hotlap.bench.results import Results
from hotlap.bench.spec import Kind, Lengths, ModelSpec, Scenario
from hotlap.bench.sweep import _remaining
from hotlap.bench.worker import Task
from tests.gpus.machine import until
from tests.models import BASE

ENDLESS = "2,999999"


def measuring(process):
    children = psutil.Process(process.pid).children(recursive=True)
    return [child for child in children if "spawn_main" in " ".join(child.cmdline())]


@pytest.mark.slow
def test_the_scenarios_are_compared_and_a_finished_sweep_resumes_to_nothing(desk):
    words = ["--model_id", "one", "--device", "cpu", "--sequence_lengths", "2,3", "--run_baseline"]
    quick_start, desk.env = desk.env, dict(os.environ)  # One sweep starts as a user's does.
    sweep = desk.sweep(*words)
    desk.env = quick_start
    assert sweep.wait() == 0, sweep.err()
    assert ".py:" not in sweep.err()  # as in another library's warning
    rows = desk.rows()
    names = [f"{row['scenario']} {row['cache']}" for row in rows]
    assert names == ["aot static", "vanilla static", "vanilla dynamic", "vanilla no_cache"]
    assert all(name in sweep.out() for name in names)
    aot, *vanilla = (float(row["tokens_per_second"]) for row in rows)
    assert float(rows[0]["speedup"]) == pytest.approx(aot / max(vanilla))

    again, other = desk.sweep(*words, "--resume"), desk.sweep(*words, "--resume", "--dtype", "float16")
    assert (again.wait(), other.wait(), desk.rows()) == (0, 1, rows)
    assert "loading" not in again.err() and "leave out --resume" in other.err()
    assert not list(desk.folder.glob(".hotlap-*"))


@pytest.mark.slow
def test_a_grid_runs_in_parallel_and_a_lack_of_memory_costs_only_its_rows(desk):
    for name in ("one", "two"):  # A million rows of these need terabytes.
        AutoConfig.for_model("llama", **BASE, head_dim=8192).save_pretrained(desk.folder / name)
    words = [
        "--model_id",
        "one",
        "--model_id",
        "two",
        "--batch_size",
        "2, 1000000",
        "--sequence_lengths",
        "2, 3; 4,1",
    ]
    sweep = desk.sweep(*words, "--device", "cpu", "--parallel", 2)
    assert sweep.wait() == 1 and "12 of 24 rows failed" in sweep.err() and "Traceback" not in sweep.err()
    assert "4 of 4 jobs have ended" in sweep.err()
    assert (
        len({(row["model"], row["batch_size"], row["isl"], row["scenario"], row["cache"]) for row in desk.rows()}) == 24
    )
    for row in desk.rows():
        assert "too little memory" in row["error"] if row["batch_size"] != "2" else float(row["mean_time"]) > 0


@pytest.mark.slow
def test_a_crash_costs_one_row_and_ctrl_c_ends_every_job(desk):
    sweep = desk.sweep("--model_id", "one", "--device", "cpu", "--sequence_lengths", f"2,1 {ENDLESS} 3,1")
    until(lambda: f"aot static: {ENDLESS}" in sweep.err(), sweep.err)
    measuring(sweep)[0].kill()
    until(lambda: "aot static: 3,1" in sweep.err(), sweep.err)
    until(lambda: f"vanilla static: {ENDLESS}" in sweep.err() and len(desk.rows()) == 4, sweep.err)
    children = psutil.Process(sweep.pid).children(recursive=True)
    sweep.send_signal(signal.SIGINT)
    assert sweep.wait(60) == 130 and "Traceback" not in sweep.err()
    until(lambda: all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children))
    assert ["signal 9" in row["error"] for row in desk.rows()] == [False, True, False, False]


def test_a_resumed_comparison_stays_on_one_card():
    pairs = [Lengths(1, 1), Lengths(2, 2)]
    aot, vanilla = (Scenario(name, "static", pairs, 1, 1, 0) for name in ("aot", "vanilla"))
    task = Task(ModelSpec("m"), [aot, vanilla])
    task = replace(task, done=[replace(row, card="first") for row in task.rows()[:3]])
    assert [task.to_run(one, "first") for one in task.scenarios] == [[], pairs[1:]]
    assert [task.to_run(one, "second") for one in task.scenarios] == [pairs[1:], pairs[1:]]


def planned(tmp_path, cards, asked, card):
    """What a resumed job runs on `card`, if the file has a row from each of `cards`."""
    spec, base = ModelSpec("m"), Scenario("aot", "static", [Lengths(1, 1)], 1, 1, 0)
    output = storage.Output(tmp_path / "rows.csv")
    rows = Task(spec, [base.of_kind(kind) for kind in cards]).rows()
    output.results = Results(rows=[replace(row, card=cards[row.kind]) for row in rows])
    task = _remaining(Task(spec, [base.of_kind(kind) for kind in asked]), output)
    return task and [one.kind for one in task.scenarios if task.to_run(one, card)]


def test_a_format_that_is_added_later_is_compared_on_one_card(tmp_path):
    int8, fp8, vanilla = Kind("aot", "static", "int8"), Kind("aot", "static", "fp8"), Kind("vanilla", "static")
    earlier = {int8: "first", vanilla: "first"}
    assert planned(tmp_path, earlier, [int8, vanilla], "second") is None
    assert planned(tmp_path, earlier, [fp8, vanilla], "first") == [fp8]
    assert planned(tmp_path, earlier, [fp8, vanilla], "second") == [fp8, vanilla, int8]
    interrupted = earlier | {fp8: "second"}
    assert planned(tmp_path, interrupted, [fp8, vanilla], "second") == [vanilla, int8]


@pytest.mark.parametrize("suffix", ["json", "csv"])
def test_a_file_without_the_fields_of_quantisation_resumes(tmp_path, suffix):
    path = Path(shutil.copy(Path(__file__).with_name(f"results-v1.{suffix}"), tmp_path))
    output = storage.Output(path, resume=True)
    base = Scenario("aot", "static", [Lengths(8, 16)], 1, 3, 1, ["eager", "fused"])
    task = Task(ModelSpec("tiny", random_weights=True), [base.of_kind(row.kind) for row in output.results.rows])
    assert len(task.scenarios) == 3 and _remaining(task, output) is None
    task = _remaining(replace(task, scenarios=[*task.scenarios, replace(base, quantize="int8")]), output)
    assert [one.quantize for one in task.scenarios if task.to_run(one, "workstation")] == ["int8"]


@pytest.mark.slow
def test_formats_are_an_axis_of_the_grid_and_share_the_vanilla_rows(desk):
    words = ["--model_id", "one", "--device", "cpu", "--sequence_lengths", "2,3", "--output", "report.html"]
    sweep = desk.sweep(*words, "--quantize", "none, INT8")
    assert sweep.wait() == 0, sweep.err()
    before = storage.read(desk.folder / "report.html")
    assert [row.name for row in before.rows] == ["aot static", "aot static int8", "vanilla static", "vanilla dynamic"]

    again = desk.sweep(*words, "--quantize", "int8", "--quantize", "fp8", "--resume")
    assert again.wait() == 0 and again.err().count("loading") == 1, again.err()
    after = storage.read(desk.folder / "report.html")
    assert after.rows[:-1] == before.rows and after.rows[-1].name == "aot static fp8"
    assert [one["quantize"] for one in after.reports] == [None, "int8", "fp8"] and all(map(after.speedup, after.rows))
    assert "int8: on random prompts" in again.out() and "fp8: on random prompts" in again.out()

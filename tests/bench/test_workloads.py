import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from transformers import GenerationConfig

from hotlap import HotlapError, api
from hotlap.bench import calls, storage, workloads
from hotlap.bench.measure import Bench
from hotlap.bench.results import Results, Row
from hotlap.bench.spec import Lengths, ModelSpec, Scenario, Workload
from hotlap.bench.summary import summary
from hotlap.bench.sweep import _remaining
from hotlap.bench.worker import Task
from hotlap.bench.workloads import parse_workloads, workload
from hotlap.tuning.tables import as_text
from tests.bench.conftest import SMALL, add_tokenizer
from tests.models import tiny

RAGGED = [Lengths(3, 2), Lengths(9, 5), Lengths(6, 3)]
MANY = [Lengths(2, 2)] * 4


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(workloads, "LENGTHS", {"ragged": RAGGED, "many": MANY})
    monkeypatch.setattr("hotlap.bench.meters.matrix_rate", lambda *_: 1e11)


@pytest.fixture
def generate(monkeypatch):
    monkeypatch.setattr(api, "generate", spy := Mock(wraps=api.generate))
    return spy


@pytest.fixture
def benchmark(hotlap, folder, small):
    def run(*words):
        code, out, err = hotlap("benchmark", "--model_id", folder, "--device=cpu", "--output=rows.json", *SMALL, *words)
        assert code == 0, err
        return storage.read(Path("rows.json")).rows, out

    return run


def test_the_workloads_have_their_documented_sizes():
    assert [sum(part) for part in zip(*workloads.LENGTHS["ragged"], strict=True)] == [148_194, 140_797]
    assert parse_workloads(["Ragged, many", "many"]) == [("ragged", 256, 579, 550), ("many", 1319, 94, 256)]


def test_one_tuned_model_measures_both_workloads_with_one_call_each(folder, small, generate):
    loads = [workload("ragged"), workload("many")]
    bench = Bench(ModelSpec(folder, "cpu", random_weights=True), Scenario("aot", "static", loads, 64, 1, 0, ["eager"]))
    rows = [bench.measure(load).rows[0] for load in loads]
    assert generate.call_count == 2
    for row, call, lengths in zip(rows, generate.call_args_list, (RAGGED, MANY), strict=True):
        assert [(len(one["input_ids"]), one["max_new_tokens"]) for one in call.args[1]] == lengths
        assert call.kwargs == calls.SAMPLING | {"eos_token_id": 101, "progress": False}
        assert row.tokens_per_second == pytest.approx(sum(osl for _, osl in lengths) / row.mean_time)
        assert row.share_of_limit == pytest.approx(row.tokens_per_second / row.limit_tokens_per_second)
        assert (row.backend, row.requests, row.time_to_first_token) == ("eager", len(lengths), None)


def test_each_call_has_fresh_prompts(benchmark, generate):
    _, out = benchmark("--workload", "ragged", "--warmup_iters", 1, "--iterations", 2)
    assert len({json.dumps(call.args[1]) for call in generate.call_args_list}) == generate.call_count == 3
    assert "Of ceiling" in out and "ragged" in out


def test_a_checkpoints_own_settings_do_not_change_the_work(hotlap, folder, small):
    model = tiny()
    model.generation_config = GenerationConfig(num_beams=2, num_return_sequences=2, max_time=1e-9, stop_strings="a")
    model.save_pretrained("base")
    code, _, err = hotlap("benchmark", "--model_id=base", "--workload=ragged", "--device=cpu", *SMALL[1:])
    assert code == 0, err


def test_a_short_answer_is_no_measurement(monkeypatch):
    monkeypatch.setattr(api, "generate", lambda *_, **__: [SimpleNamespace(tokens=[1, 2])] * 3)
    model = tiny()
    with pytest.raises(HotlapError, match="request 1 2 tokens, not 5"):
        calls.time_continuous(model, calls.random_requests(model, RAGGED, 0), {})


def test_vanilla_runs_padded_batches_and_counts_only_the_requested_tokens(benchmark, monkeypatch):
    monkeypatch.setattr(calls, "time_batch", timed := Mock(wraps=calls.time_batch))
    (row,), _ = benchmark("--workload", "ragged", "--scenario", "vanilla", "--batch_size", 2)
    first, last = (call.args for call in timed.call_args_list)
    assert first[1]["attention_mask"].tolist() == [[0] * 6 + [1] * 3, [1] * 9] and first[2] == 5
    assert last[1]["input_ids"].shape == (1, 6) and last[2] == 3 and last[3]["temperature"] == 0.6
    assert row.tokens_per_second == pytest.approx(10 / row.mean_time) and row.backend == "stock"


def test_a_sliding_window_raises_the_ceiling(folder, small):
    scenario = Scenario("vanilla", "dynamic", [workload("ragged")], 3, 1, 0)
    ceilings = []
    for window in (None, 4):
        tiny("mistral", sliding_window=window).config.save_pretrained("mistral")
        bench = Bench(ModelSpec("mistral", "cpu", random_weights=True), scenario)
        ceilings.append(bench.measure(workload("ragged")).rows[0].limit_tokens_per_second)
    assert ceilings[0] < ceilings[1]


@pytest.mark.parametrize(
    ("words", "load", "count"),
    [([], Workload("prompts", 3, 3, 2), 1), (["--batch_size=1"], Lengths(3, 2), 0), (["--cache=dynamic"], (3, 2), 0)],
)
def test_prompts_go_in_one_greedy_call_unless_batches_are_asked_for(benchmark, folder, generate, words, load, count):
    add_tokenizer(folder)
    Path("prompts.txt").write_text("a\nb b a\nb a b a b\n")
    (row,), _ = benchmark("--prompts", "prompts.txt", "--max_new_tokens", 2, *words)
    assert (row.load, generate.call_count) == (load, count)
    assert row.tokens_per_second == pytest.approx((6 if count else 2) / row.mean_time)
    for call in generate.call_args_list:
        assert [one["input_ids"] for one in call.args[1]] == [[3], [4, 4, 3], [4, 3, 4, 3, 4]]
        assert call.kwargs["do_sample"] is False


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--workload few", "expected ragged or many"),
        ("--workload many --cache dynamic", "leave --cache out"),
        ("--workload ragged", "has 700: choose another workload"),
    ],
)
def test_a_workload_that_cannot_run_is_refused_before_loading(hotlap, folder, words, message):
    code, _, err = hotlap("benchmark", "--model_id", folder, "--device=cpu", *words.split())
    assert code == 1 and message in err and "loading" not in err


@pytest.fixture
def mixed():
    """A workload, and a pair with the same lengths and batch size."""
    rows = [
        Row.of(ModelSpec("m"), Scenario(name, "static", [load], 64, 1, 0), load, card="c", tokens_per_second=speed)
        for name, load, speed in [
            ("aot", workload("many"), 600.0),
            ("vanilla", workload("many"), 200.0),
            ("aot", workload("ragged"), 900.0),
            ("vanilla", Lengths(94, 256), 500.0),
        ]
    ]
    return Results({"matrix_rate": 790e12}, [replace(row, limit_tokens_per_second=1000.0) for row in rows])


def test_only_rows_of_one_workload_are_compared(mixed):
    assert [mixed.speedup(row) for row in mixed.rows] == [3.0, 1.0, None, None]
    shown = as_text(summary(mixed))
    assert "m, batch 64" in shown and "m, continuous batching (vanilla: batch 64)" in shown


@pytest.mark.parametrize(
    ("suffix", "parts"),
    [
        ("json", ['"version": 2']),
        ("csv", ["many,1319,3.0,2"]),
        ("html", ['"version": 2', "many: 1,319 requests", "<span>ceiling</span>", "(3.00x)", "790.00 TFLOP/s"]),
    ],
)
def test_a_file_with_a_workload_has_version_2_and_is_read_back(mixed, tmp_path, suffix, parts):
    storage.write(mixed, path := tmp_path / f"rows.{suffix}")
    assert storage.read(path).rows == mixed.rows and all(part in path.read_text() for part in parts)


def test_a_resumed_sweep_runs_the_workloads_that_are_missing(mixed, tmp_path):
    storage.write(mixed, path := tmp_path / "rows.csv")
    loads = [workload("many"), workload("ragged")]
    task = Task(ModelSpec("m"), [Scenario(name, "static", loads, 64, 1, 0) for name in ("aot", "vanilla")])
    _remaining(task, storage.Output(path, resume=True)).command(tmp_path, own_gpu=False)
    task = Task.read(tmp_path)
    assert [task.to_run(scenario, "c") for scenario in task.scenarios] == [[], [workload("ragged")]]


def test_a_sweep_of_prompts_that_began_in_batches_resumes_in_batches(hotlap, folder, monkeypatch):
    add_tokenizer(folder)
    Path("prompts.txt").write_text("a b\n")
    monkeypatch.setattr("hotlap.bench.sweep.sweep", sweep := Mock())
    words = ["benchmark-all", "--model_id", folder, "--device=cpu", "--prompts=prompts.txt", "--resume"]
    hotlap(*words, "--batch_size=1")
    in_batches = sweep.call_args.args[0]
    storage.write(Results(rows=in_batches[0].rows()[:1]), Path("benchmark_all.csv"))
    hotlap(*words)
    assert sweep.call_args.args[0] == in_batches


@pytest.mark.slow
def test_a_sweep_compares_continuous_batching_with_padded_batches(desk):
    add_tokenizer(desk.folder / "one")
    (desk.folder / "prompts.txt").write_text("a\nb b a\n")
    sweep = desk.sweep("--model_id", "one", "--device", "cpu", "--prompts", "prompts.txt", "--max_new_tokens", 2)
    assert sweep.wait() == 0, sweep.err()
    rows = desk.rows()
    assert [(row["workload"], row["backend"]) for row in rows] == [("prompts", "eager"), *[("prompts", "stock")] * 2]
    aot, *vanilla = (float(row["tokens_per_second"]) for row in rows)
    assert float(rows[0]["speedup"]) == pytest.approx(aot / max(vanilla))
    assert all(float(row["limit_tokens_per_second"]) > 0 for row in rows)

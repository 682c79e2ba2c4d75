import itertools
import json
import re
from pathlib import Path

import pytest
import torch

import hotlap as library
from hotlap.bench import answers
from hotlap.graphs.graph import Graph
from hotlap.tuning.attach import this_thread
from hotlap.tuning.report import Candidate, Choice, Findings, Report
from tests.models import tiny

SMALL = ["--device", "cpu", "--random_weights", "--backends", "eager", "--max_new_tokens", 2]
NO_TENSORS = {"tensors": [], "other": []}


def report_of(winner, **seconds):
    graph = Graph("decode", saved={"name": "decode", "recorded_calls": 1, "inputs": NO_TENSORS, "outputs": NO_TENSORS})
    candidates = {name: Candidate(name, "passed", seconds=value) for name, value in seconds.items()}
    findings = Findings("Net", [Choice(graph, candidates, winner, fastest_possible=0.8)])
    return findings, Report(findings)


def test_a_report_opens_with_the_winner_the_gain_the_share_and_the_fallbacks():
    findings, report = report_of("fused", eager=3.0, fused=1.0)
    findings.count_tuned()
    findings.count_fallback("beam search")
    assert str(report).split("\n\n")[0].splitlines() == [
        "Net is tuned: 3.00x the speed of its own code (eager).",
        "  decode: fused won, at 3.00x the speed of eager, and reaches 80% of the memory bandwidth limit.",
        "  1 of 2 calls fell back to the original code:",
        "    1 x beam search",
    ]


@pytest.mark.parametrize(("winner", "rival"), [("eager", 0.99), ("fused", 0.99), ("fused", 2.0), (None, None)])
def test_a_model_that_gained_nothing_is_never_called_tuned(winner, rival):
    findings, report = report_of(winner, eager=1.0, fused=rival)
    findings.count_tuned()
    assert re.match("Net (shows no gain|gained nothing)", str(report)) and "tuned" not in str(report).lower()


def test_a_search_for_throughput_is_judged_by_throughput():
    findings, report = report_of("fused", eager=1.0, fused=2.0)
    for candidate, size in zip(findings.choices[0].candidates.values(), (8, 32), strict=True):
        candidate.batch_size = size
        candidate.batch_seconds = 1.0
    assert str(report).startswith("Net is tuned: 4.00x")


def test_a_model_without_a_fast_path_opens_with_the_reason():
    model = tiny()
    model.model.norm.register_forward_hook(lambda *_: None)
    opening = str(library.report(library.tune(model, backends=["eager"]))).split("\n\n")[0]
    assert "gained nothing" in opening and "hook" in opening


@pytest.mark.parametrize(
    ("tuned_seconds", "closing"),
    [
        ([0.5, 0.4, 0.6], "is tuned: 2.00x the speed of stock generate() on this prompt (1.67x to 2.50x in 7 turns"),
        ([2.0], "got slower: 0.50x"),
        ([0.55, 8.0, 0.55], "shows no clear gain: any difference from stock generate() is within the noise (0.12x to"),
    ],
)
def test_tune_ends_with_a_verdict_from_runs_that_take_turns(hotlap, folder, monkeypatch, tuned_seconds, closing):
    times = itertools.cycle(tuned_seconds)
    stock_calls = []

    def clock(call, device: torch.device):
        call()
        stock_calls.append(this_thread.tuning)
        return 1.0 if this_thread.tuning else next(times)

    monkeypatch.setattr(answers, "clock", clock)
    code, out, _ = hotlap("tune", "--model_id", folder, "--report", "report.json", *SMALL)
    assert code == 0 and out.split("\n\n")[-1].startswith(f"LlamaForCausalLM {closing}")
    assert ("tuned" in out.lower()) == ("is tuned" in closing)
    assert stock_calls[-14:] == ([False, True, True, False] * 4)[:14]
    assert json.loads(Path("report.json").read_text())["calls"] == {"tuned": 2 + 7, "fallback": 0}

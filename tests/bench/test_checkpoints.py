"""The commands keep a quantised checkpoint packed, unless they measure the stock code."""

import json
from pathlib import Path

import pytest

from hotlap.bench import loading
from hotlap.bench.spec import Lengths, ModelSpec, Scenario
from hotlap.hf.checkpoints import is_kept_packed
from tests.bench.conftest import add_tokenizer
from tests.llm import checkpoints


@pytest.mark.parametrize(
    ("scenario", "has_fused", "kept"), [("aot", True, True), ("aot", False, False), ("vanilla", True, False)]
)
def test_which_runs_keep_it_packed(tmp_path, monkeypatch, scenario, has_fused, kept):
    checkpoints.compressed_tensors(tmp_path, {"num_bits": 4, "strategy": "channel"})
    monkeypatch.setattr(loading, "_has_fused", lambda device: has_fused)
    spec, form = ModelSpec(str(tmp_path)), Scenario(scenario, "static", [Lengths(2, 2)], 1, 1, 0).form
    assert is_kept_packed(loading.load_model(spec, loading.load_config(spec), form=form)) == kept


def test_tune_asks_the_stock_code_first_and_still_takes_the_fast_path(folder, hotlap, monkeypatch):
    checkpoints.compressed_tensors("packed", {"num_bits": 4, "strategy": "channel"})
    add_tokenizer("packed")
    monkeypatch.setattr(loading, "_has_fused", lambda device: True)
    words = ["--model_id=packed", "--backends=eager", "--max_new_tokens=2", "--report=report.json"]
    code, out, err = hotlap("tune", *words)
    assert code == 0 and "The stock code dequantises" in out, err
    assert json.loads(Path("report.json").read_text())["calls"]["fallback"] == 0

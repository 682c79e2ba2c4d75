"""The commands keep a quantised checkpoint packed, unless they measure the stock code."""

import json
from pathlib import Path

import pytest
import torch

from hotlap import load, save, tune
from hotlap.bench import loading
from hotlap.bench.spec import Lengths, ModelSpec, Scenario
from hotlap.hf.checkpoints import is_kept_packed
from tests.bench.conftest import add_tokenizer
from tests.llm import checkpoints
from tests.models import prompts, tiny
from tests.vision_models import tiny_vlm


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


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl"])
def test_a_model_with_images_is_loaded_whole_and_packed(tmp_path, monkeypatch, kind):
    """The layers that stay dense are named by their paths in the whole model."""

    def make():
        return tiny_vlm(kind, intermediate_size=64)

    left = [path for path, layer in make().named_modules() if "language_model" not in path or "mlp.down" not in path]
    _, dense = checkpoints.compressed_tensors(tmp_path, {"num_bits": 4, "strategy": "channel"}, None, make, left[1:])
    monkeypatch.setattr(loading, "_has_fused", lambda device: True)
    spec = ModelSpec(str(tmp_path), dtype="float32")
    by_the_api, _ = checkpoints.kept(tmp_path, output_loading_info=True)
    for model in (loading.load_model(spec, loading.load_config(spec)), by_the_api):
        assert is_kept_packed(model)
        torch.testing.assert_close(*(one(**prompts(5)).logits for one in (model, dense)), rtol=2e-4, atol=2e-4)


def test_a_file_that_was_saved_for_the_text_model_alone_gets_that(tmp_path):
    def make():
        return tiny_vlm("qwen3_5", intermediate_size=64)

    left = ["re:^(?!.*mlp.down)"]
    checkpoints.compressed_tensors(tmp_path, {"num_bits": 4, "strategy": "channel"}, None, make, left)
    save(tune(checkpoints.load(tmp_path), backends=["eager"]), tmp_path / "saved")
    config = loading.load_config(spec := ModelSpec(str(tmp_path), dtype="float32"))
    model = loading.load_model(spec, config, form=loading.saved_form(tmp_path / "saved", config))
    assert type(load(model, tmp_path / "saved")).__name__ == "Qwen3_5ForCausalLM"


def test_a_checkpoint_that_lacks_weights_is_timed_but_gives_no_answers(folder, hotlap):
    tiny().model.save_pretrained("headless")
    add_tokenizer("headless")
    Path("in.txt").write_text("w20\n")
    words = ["--model_id=headless", "--backends=eager"]
    code, _, err = hotlap("generate", "in.txt", "--output=out", *words)
    assert code == 1 and "has no weights for lm_head.weight" in err
    code, _, err = hotlap("benchmark", *words, "--sequence_lengths=2,2")
    assert code == 0 and "answers would be random" in err

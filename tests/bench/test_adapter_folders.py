"""`--model_id` with an adapter's folder."""

import functools
import json
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from hotlap import HotlapError
from hotlap.bench.loading import load_config, load_model, load_tokenizer
from hotlap.bench.spec import Form, ModelSpec
from hotlap.serve.adapters import with_adapters
from tests.bench.conftest import add_tokenizer
from tests.models import prompts, tiny
from tests.vision_models import tiny_vlm

SPEC = ModelSpec("lora", "cpu")
SETTINGS = Path("lora/adapter_config.json")
WEIGHTS = Path("lora/adapter_model.safetensors")


@pytest.fixture
def adapted(folder):
    base = tiny().cpu()
    base.save_pretrained("base")
    add_tokenizer("base")
    lora = LoraConfig(init_lora_weights=False, use_dora=True, modules_to_save=["norm"], task_type="CAUSAL_LM")
    model = get_peft_model(base, lora)
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 2 if weight.requires_grad else 1
    model.save_pretrained("lora")
    change(base_model_name_or_path="base")
    return model.eval()


def change(**settings):
    SETTINGS.write_text(json.dumps(json.loads(SETTINGS.read_text()) | settings))


def test_it_loads_the_adapted_model_and_the_nearest_tokenizer(adapted):
    ids = prompts(5)["input_ids"].cpu()
    torch.testing.assert_close(load_model(SPEC, load_config(SPEC))(ids).logits, adapted(ids).logits)
    assert load_tokenizer(SPEC).name_or_path == "base"
    add_tokenizer("lora")
    assert load_tokenizer(SPEC).name_or_path == "lora"


@pytest.mark.parametrize("auto_class", [AutoModelForCausalLM, AutoModelForImageTextToText])
def test_an_adapter_gets_the_class_that_it_was_trained_on_or_is_refused(folder, auto_class):
    tiny_vlm("qwen3_5").save_pretrained("base")
    config = LoraConfig(init_lora_weights=False, target_modules=["down_proj"])
    adapted = get_peft_model(auto_class.from_pretrained("base"), config)
    adapted.save_pretrained("lora")
    ids = prompts(5)["input_ids"].cpu()
    plain, flagged = ModelSpec("base", "cpu"), ModelSpec("base", "cpu", adapter="lora")
    served = {"adapt": lambda model: with_adapters(model, {"one": Path("lora")}), "further": [Path("lora")]}
    for spec, options in ((SPEC, {}), (flagged, {}), (plain, served)):
        load = functools.partial(load_model, spec, load_config(spec), **options)
        torch.testing.assert_close(load()(input_ids=ids).logits, adapted(input_ids=ids).logits)
        if auto_class is AutoModelForCausalLM:
            with pytest.raises(HotlapError, match="does not fit its base model"):
                load(form=Form(takes_images=True))


def test_the_commands_take_it(hotlap, adapted):
    words = ["--model_id", "lora", "--device", "cpu", "--backends", "eager"]
    code, out, _ = hotlap("tune", *words, "--max_new_tokens", 3, "--report", "report.json")
    assert code == 0 and "are the same" in out
    calls = json.loads(Path("report.json").read_text())["calls"]
    assert calls["tuned"] and not calls["fallback"]
    assert hotlap("benchmark", *words, "--sequence_lengths", "2,2", "--output", "rows.json")[0] == 0
    (row,) = json.loads(Path("rows.json").read_text())["rows"]
    assert (row["model"], row["backend"]) == ("lora", "eager")


@pytest.mark.slow
def test_a_sweep_takes_it(hotlap, adapted, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # for its workers
    words = ["--model_id", "lora", "--device", "cpu", "--backends", "eager", "--sequence_lengths", "2,2"]
    assert hotlap("benchmark-all", *words, "--iterations", 1, "--output", "rows.json")[0] == 0
    rows = json.loads(Path("rows.json").read_text())["rows"]
    assert {(row["backend"], row["error"]) for row in rows} == {("eager", None), ("stock", None)}


@pytest.mark.parametrize(
    ("spoil", "words", "message"),
    [
        (lambda _: None, ["--random_weights"], "pass --model_id base --adapter lora"),
        (lambda _: None, ["--adapter", "lora"], "leave --adapter out"),
        (lambda patch: patch.setitem(sys.modules, "peft", None), [], "pip install peft"),
        (lambda _: change(base_model_name_or_path="./gone"), [], 'its base model "./gone" is not a folder'),
        (lambda _: change(base_model_name_or_path=None), [], "names no base model"),
        (lambda _: change(num_virtual_tokens=4), [], "works on the prompt"),
        (lambda _: change(r=3), [], "did not load"),
        (lambda _: change(target_modules=["q_proj"]), [], "does not fit its base model"),
        (lambda _: change(target_modules=["q_proj", "v_proj", "o_proj"]), [], "does not fit its base model"),
        (lambda _: SETTINGS.write_text('{"peft'), [], "cannot read lora/adapter_config.json"),
        (lambda _: SETTINGS.write_text("[]"), [], "has no peft_type"),
        (lambda _: WEIGHTS.unlink(), [], "has no adapter_model.safetensors"),
        (lambda _: WEIGHTS.write_bytes(b"cut"), [], "did not load"),
        (lambda _: [file.unlink() for file in Path("base").glob("tokenizer*")], [], "save the tokenizer in lora"),
    ],
)
def test_a_bad_folder_gets_one_short_line(hotlap, adapted, monkeypatch, spoil, words, message):
    spoil(monkeypatch)
    code, out, err = hotlap("tune", "--model_id", "lora", "--device", "cpu", "--backends", "eager", *words)
    last = err.splitlines()[-1]
    assert (code, out) == (1, "") and last.startswith("error: ") and message in last and len(last) < 450

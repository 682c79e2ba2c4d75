"""--no_keep_original: the commands quantise while they load."""

import functools
import gc
import json
import weakref
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from hotlap import HotlapError, api
from hotlap.bench import loading, memory
from hotlap.bench.loading import load_config, load_model
from hotlap.bench.spec import Form, ModelSpec
from hotlap.layers.quantized import FORMATS, QuantizedLinear
from hotlap.llm import in_place
from hotlap.llm.quantize import Quantized
from hotlap.serve.files.settings import Settings
from hotlap.torch_compat import TorchDispatchMode, tree_map_only
from tests.bench.conftest import add_tokenizer
from tests.models import calls, tiny

SHAPES = Path(__file__).parents[2] / "benchmarks"
CPU, CARD = torch.device("cpu"), torch.device("cuda", 0)
SHRUNK = ["--quantize", "int8", "--no_keep_original"]
EAGER = ["--device", "cpu", "--backends", "eager"]
IDS = torch.tensor([[3, 4, 5]])


def size(model):
    return sum(weight.nbytes for weight in model.parameters())


@pytest.fixture
def checkpoint(folder):
    tiny().save_pretrained("base")
    add_tokenizer("base")
    return "base"


@pytest.fixture
def handed_over(monkeypatch):
    """The type of the output layer of each model that gets to `tune` or `load`."""
    seen = []

    def spy(real, model, *args, **options):
        seen.append(type(model.lm_head))
        return real(model, *args, **options)

    for name in ("tune", "load"):
        monkeypatch.setattr(api, name, functools.partial(spy, getattr(api, name)))
    return seen


def test_tune_quantises_while_loading_and_so_do_the_commands_that_load_its_file(hotlap, checkpoint, handed_over):
    words = ["--model_id", checkpoint, "--max_new_tokens", 3]
    for more in ([*SHRUNK, *EAGER, "--save", "saved"], ["--load", "saved", *EAGER[:2]]):
        code, out, _ = hotlap("tune", *words, *more, "--report", "report.json")
        assert code == 0 and "with the same int8 weights" in out and "are the same" in out and "Original" not in out
        found = json.loads(Path("report.json").read_text())
        assert (found["quantization"]["keep_original"], found["calls"]["fallback"]) == (False, 0)

    Path("in.jsonl").write_text('{"input_ids": [3, 4, 5]}\n')
    want = Quantized(tiny().cpu(), "int8").twin.generate(IDS, max_new_tokens=3)[0, 3:].tolist()
    for name, more in (("a", [*SHRUNK, *EAGER]), ("b", ["--load", "saved", *EAGER[:2]])):
        assert hotlap("generate", "in.jsonl", "--output", name, *words, *more)[0] == 0
        assert json.loads(Path(name).read_text())["output_ids"] == want
    assert handed_over == [QuantizedLinear] * 4


def test_a_run_is_resumed_only_with_the_same_weights_for_its_prompts():
    kept = Settings(ModelSpec("one"), quantize="int8")
    earlier = {name: value for name, value in kept.deciding().items() if name != "no_keep_original"}
    assert kept.differences(earlier) == []
    shrunk = Settings(ModelSpec("one"), quantize="int8", keep_original=False)
    assert shrunk.differences(earlier) == ["--no_keep_original was not given, and is given"]


def test_benchmark_has_the_limit_of_the_quantised_bytes(hotlap, folder, handed_over, monkeypatch):
    monkeypatch.setattr("hotlap.llm.roofline.read_bandwidth", lambda _: 1e9)
    words = ["--model_id", folder, "--random_weights", "--sequence_lengths", "2,2", "--quantize", "int8", *EAGER]
    rows = []
    for flag in ("--keep_original", "--no-keep-original"):
        assert hotlap("benchmark", *words, flag, "--output", "rows.json")[0] == 0
        rows += json.loads(Path("rows.json").read_text())["rows"]
    assert handed_over == [torch.nn.Linear, QuantizedLinear]
    assert rows[0]["limit_tokens_per_second"] == rows[1]["limit_tokens_per_second"]
    assert [(row["backend"], "no original" in row["setup"]) for row in rows] == [("eager", False), ("eager", True)]


@pytest.mark.slow
def test_a_sweep_compares_it_with_the_original_model(desk):
    process = desk.sweep("--model_id=one", "--sequence_lengths=2,2", "--device=cpu", *SHRUNK)
    assert process.wait(600) == 0, process.err()
    assert {(row["scenario"], row["quantize"]) for row in desk.rows()} == {("aot", "int8"), ("vanilla", "")}
    assert process.err().count("one layer at a time") == 1


def test_the_server_puts_its_adapters_on_before_it_quantises(hotlap, checkpoint, handed_over, monkeypatch):
    pytest.importorskip("uvicorn")
    torch.manual_seed(0)
    adapted = get_peft_model(tiny().cpu(), LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).eval()
    adapted.save_pretrained("lora")
    served = []
    monkeypatch.setattr(
        "hotlap.serve.server.Server", lambda one, _: served.append(one) or SimpleNamespace(run=lambda *_: None)
    )
    assert hotlap("serve", "--model_id", checkpoint, "--adapter", "a=lora", "--port", 0, *SHRUNK, *EAGER)[0] == 0
    want = Quantized(adapted.get_base_model(), "int8").twin(IDS).logits
    torch.testing.assert_close(served[0].model(IDS).logits, want)
    assert handed_over == [QuantizedLinear]


@pytest.mark.parametrize("command", ["tune", "benchmark", "benchmark-all", "generate in --output out", "serve"])
def test_it_needs_a_format(hotlap, folder, command):
    if command == "serve":
        pytest.importorskip("uvicorn")
    code, _, err = hotlap(*command.split(), "--model_id", "./missing", "--no_keep_original")
    assert code == 1 and "add --quantize" in err


def test_a_quantised_checkpoint_is_refused_before_it_is_read(hotlap, folder):
    tiny(quantization_config={"quant_method": "fp8"}).config.save_pretrained("packed")
    code, _, err = hotlap("tune", "--model_id", "packed", "--random_weights", *SHRUNK, *EAGER)
    assert code == 1 and "quantised already" in err


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", ["llama3", "gpt2", "gpt_oss"])
def test_the_bytes_that_are_counted_are_those_that_are_held(shape, name):
    model = tiny(shape, hidden_size=64)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(model.config)
    both = size(torch.nn.ModuleList([model, Quantized(model, name).twin]))
    assert memory.weight_bytes(empty, Form(), CARD) == size(model)
    assert memory.weight_bytes(empty, Form(name), CARD) == both
    assert memory.weight_bytes(empty, Form(name, keep_original=False), CPU) >= size(model)
    largest = max(size(layer) for layer in model.modules() if not any(map(size, layer.children())))
    in_place.quantize_in_place(model, name)
    assert 0 < memory.weight_bytes(empty, Form(name, keep_original=False), CARD) - size(model) <= largest


def test_a_card_of_12_gb_takes_an_8b_model_only_without_its_originals(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (12e9, 12e9))
    config = AutoConfig.from_pretrained(SHAPES / "llama-3.1-8b")

    def check(form):
        return memory.check_memory(AutoModelForCausalLM, config, torch.bfloat16, CARD, 2048, form)

    assert check(Form("int8", keep_original=False)) is False
    with pytest.raises(HotlapError, match=r"weights need 16\.1 GB.* Use a smaller model"):
        check(Form())
    with pytest.raises(HotlapError, match=r"weights need 23\.6 GB.* Use --no_keep_original"):
        check(Form("int8"))


class StandInCard(TorchDispatchMode):
    """The meta device as a card: it counts the bytes that are there, and refuses operands from two devices."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = Counter(), 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        devices = set()
        tree_map_only(torch.Tensor, lambda one: one.dim() and devices.add(one.device), args)
        assert len(devices) < 2 or "shallow_copy" in str(operation), operation
        result = operation(*args, **kwargs or {})
        tree_map_only(torch.Tensor, self.count, result)
        return result

    def count(self, tensor):
        storage = tensor.untyped_storage()
        if tensor.is_meta and id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.sizes.pop, id(storage))
            self.peak = max(self.peak, self.sizes.total())


def test_the_device_never_holds_the_original_model(folder, monkeypatch, request):
    original = tiny(dtype=torch.bfloat16, hidden_size=128, intermediate_size=512, num_hidden_layers=16)
    original.save_pretrained("deep")
    monkeypatch.setattr(loading, "choose_device", lambda _: torch.device("meta"))
    monkeypatch.setattr(in_place, "inference", lambda _: torch.no_grad())  # Autocast knows no meta device.
    monkeypatch.setattr(in_place, "PROMPT_TOKENS", 4)
    monkeypatch.setattr(in_place, "Rounding", lambda name, before, after: before.is_meta and after.is_meta)
    monkeypatch.setattr(in_place, "keep_original_state", lambda *_: None)  # Its empty tensors would count.
    monkeypatch.setattr(in_place, "Forward", lambda model, own=in_place.Forward: _unmasked(own(model)))
    spec = ModelSpec("deep", dtype="bfloat16")
    monkeypatch.setattr(loading, "check_memory", lambda *_: False)  # It builds a model on the meta device.
    loaded = AutoModelForCausalLM.from_pretrained("deep", dtype=torch.bfloat16)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: (loaded, {"missing_keys": set()}))
    on_the_host = weakref.ref(loaded.model.layers[0].mlp.up_proj.weight)
    request.addfinalizer(gc.enable)
    gc.disable()  # The commands freeze the collector next, so what is still held then is held for good.
    with StandInCard() as card:
        model = load_model(spec, load_config(spec), form=Form("int8", keep_original=False))
    assert on_the_host() is None
    assert in_place.rounding_of(model) and all(one.is_meta for one in (*model.parameters(), *model.buffers()))
    assert size(model) < card.peak < 0.75 * size(original)


def _unmasked(forward):
    """Building a mask reads the positions' values, which the meta device lacks."""
    mask = torch.zeros(1, 1, 4, 4, device="meta", dtype=torch.bool)
    return SimpleNamespace(span=lambda ids, *_: forward(ids, ids, mask, None))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_a_model_is_tuned_in_less_memory_than_its_own_weights_take(tmp_path, name):
    config = AutoConfig.from_pretrained(SHAPES / "phi-3-mini")
    with CARD:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    original = size(model)
    model.save_pretrained(tmp_path)
    del model
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    spec = ModelSpec(str(tmp_path), "cuda", "bfloat16")
    model = load_model(spec, load_config(spec), form=Form(name, keep_original=False))
    api.tune(model, strategy="fused", batch_sizes=[1]).generate(IDS.to(CARD), max_new_tokens=4)
    assert calls(model) == (1, 0) and torch.cuda.max_memory_allocated() - before < original

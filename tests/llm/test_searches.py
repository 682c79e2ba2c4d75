"""The search for kernel settings, and what is remembered for the next process."""

import dataclasses
import json

import pytest
import triton
from peft import LoraConfig, get_peft_model
from triton.runtime.build import compile_module_from_src
from triton.runtime.errors import OutOfResources

import hotlap
from hotlap.engine.mode import inference
from hotlap.files import cache_folder
from hotlap.hf.caches import cache_spec_of
from hotlap.kernels.decode_attention import decode_attention
from hotlap.kernels.paged import Split
from hotlap.kernels.search import compile_ahead, fastest
from hotlap.layers.decoder import decode_shape
from hotlap.llm import kernel_search
from tests.engine.conftest import replayed  # noqa: F401
from tests.kernels.compile_for_card import AbsentCard
from tests.llm.bugs import in_heads, plant
from tests.models import DEVICE, candidates, decode_graph, tiny, winners


def test_the_search_looks_again_once_the_neighbours_have_changed():
    times = {(0, 0): 5, (1, 0): 6, (0, 1): 4, (1, 1): 3}

    def seconds(settings):
        if settings["first"] == 2:
            raise OutOfResources(2, 1, "shared memory")
        return times[settings["first"], settings["second"]]

    assert fastest({"first": [0, 1, 2], "second": [0, 1]}, seconds) == {"first": 1, "second": 1}
    assert fastest({"first": [0, 1]}, lambda settings: 1 - settings["first"] * 1e-6) == {"first": 0}


LAUNCHER = """#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1, NULL};
PyMODINIT_FUNC PyInit_launcher(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "launch", %d);
    return module;
}"""


def test_threads_that_compile_never_get_each_others_launcher():
    def load_each_twice():
        modules.extend(compile_module_from_src(LAUNCHER % number, "launcher") for number in (1, 2, 1, 2))

    modules = []
    compile_ahead([load_each_twice])
    assert [module.launch for module in modules[-4:]] == [1, 2, 1, 2]


def nothing():
    pass


def test_a_kernel_that_failed_to_compile_ahead_is_compiled_again(monkeypatch, tmp_path):
    def launch():
        return kernel.warmup(grid=(1,))

    kernel = triton.JITFunction(nothing)
    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentCard(90))
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(OSError):
        compile_ahead([launch])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "folder"))
    assert launch().name == "nothing"


@pytest.mark.parametrize(
    "damage", [None, b"{", b'{"version": 2}', b'{"version": 1, "data": {"2": {"out": [9]}, "x": 1}}']
)
def test_searched_settings_are_recalled_unless_their_file_is_damaged(monkeypatch, damage):
    model = tiny()
    spec = cache_spec_of(model)
    runner = kernel_search.fused_runner(model, spec)
    last = runner.launch.options(2)["down"][-1]
    monkeypatch.setattr(kernel_search, "SMALLEST_LAYER", 0)
    monkeypatch.setattr(kernel_search, "compile_ahead", lambda _: None)
    monkeypatch.setattr(kernel_search.Sample, "timer", lambda *_: lambda settings: 1 + (settings["down"] != last))
    with inference(model.device):
        kernel_search.prepare_kernels(runner, spec, 2, [2])
    (file,) = cache_folder().glob("kernels/*.json")
    if damage:
        file.write_bytes(damage)
    later = kernel_search.fused_runner(model, spec).launch
    assert [later.tiles(batch)["down"] == last for batch in (2, 9)] == [not damage] * 2
    assert list(later.searched) == ([] if damage else [2])


def test_a_lone_rows_attention_has_the_settings_that_were_fastest_at_its_length(monkeypatch):
    def timer(_, contexts):
        best = splits[contexts[0] // 512 + 1]
        return lambda settings: 1 + (settings["attention"] != best)

    def chosen(runner, length, rows=1):
        bucket = runner.bucket(decode_shape(rows, length), [])
        assert bucket in runner.decode_buckets(rows)
        return splits.index(runner.launch.settings(bucket)["attention"])

    splits = [Split(count, 32, 4, 1) for count in (1, 2, 4, 8, 16)]
    monkeypatch.setattr("hotlap.layers.launch.splits_for", lambda *_: splits)
    monkeypatch.setattr(kernel_search, "SMALLEST_LAYER", 0)
    monkeypatch.setattr(kernel_search, "compile_ahead", lambda _: None)
    monkeypatch.setattr(kernel_search.Sample, "timer", timer)
    model = tiny()
    spec = cache_spec_of(model)
    searched = kernel_search.fused_runner(model, spec)
    with inference(model.device):
        kernel_search.prepare_kernels(searched, spec, 2, [1])
    for runner in (searched, kernel_search.fused_runner(model, spec)):
        assert [chosen(runner, length) for length in (1, 512, 513, 1024, 2048, 2049)] == [1, 1, 2, 2, 4, 0]
        assert chosen(runner, 100, rows=2) == 0


@pytest.mark.parametrize(("wrong", "reason"), [(4, None), (1, "from 2049 tokens"), (2, "from 513 tokens")])
@pytest.mark.usefixtures("replayed")
def test_each_lengths_settings_are_verified(untimed, monkeypatch, wrong, reason):
    def attend(*arguments, **options):
        decode_attention(*arguments, **options)
        if arguments[5].num_warps == wrong:
            arguments[4].zero_()

    splits = [Split(1, 64, warps, 1) for warps in (1, 2, 8)]
    monkeypatch.setattr("hotlap.layers.launch.splits_for", lambda *_: splits)
    monkeypatch.setattr("hotlap.layers.attention.decode_attention", attend)
    model = tiny(num_hidden_layers=1)
    runner = kernel_search.fused_runner(model, spec := cache_spec_of(model))
    best = runner.launch.tiles(1) | {"attention": splits[1]}
    stored = {"1": best, "1 up to 512": {"attention": splits[2]}}
    kernel_search._memo(runner, spec).write(
        {key: {role: dataclasses.astuple(one) for role, one in stored[key].items()} for key in stored}
    )
    fused = candidates(hotlap.tune(model, backends=["fused"], batch_sizes=[1]))["fused"]
    assert (
        (fused["status"] == "wrong" and reason in fused["reason"]) if reason else fused["status"] in ("won", "passed")
    )


def test_the_search_times_more_rows_than_there_are_tokens(monkeypatch):
    model = get_peft_model(tiny(vocab_size=2), LoraConfig(target_modules=["embed_tokens"])).eval().get_base_model()
    spec = cache_spec_of(model)
    runner = kernel_search.fused_runner(model, spec)
    monkeypatch.setattr(kernel_search, "capture", lambda step, share_with: step())
    monkeypatch.setattr(kernel_search, "clock", lambda *_: 1.0)
    with inference(model.device):
        assert kernel_search.Sample(runner, spec).timer([1] * 3)(runner.launch.tiles(3)) == 1.0


def test_settings_of_version_1_are_recalled_though_their_split_is_gone():
    model = tiny()
    spec = cache_spec_of(model)
    runner = kernel_search.fused_runner(model, spec)
    last = {role: options[-1] for role, options in runner.launch.options(2).items() if role != "attention"}
    stored = {role: dataclasses.astuple(tile)[:5] for role, tile in last.items()} | {"attention": [16, 64, 4, 3, 16]}
    file = kernel_search._memo(runner, spec).path
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps({"version": 1, "data": {"2": stored}}))
    assert last.items() < kernel_search.fused_runner(model, spec).launch.searched[2].items()


@pytest.fixture
def remembered(monkeypatch):
    monkeypatch.setattr("hotlap.llm.tuning_cache.CLEAR_WIN", 0.0)

    def tune(**options):
        return hotlap.tune(tiny(num_hidden_layers=1), **{"strategy": "fused", "batch_sizes": [1]} | options)

    assert "earlier run" not in str(hotlap.report(tune()))
    return tune


def test_only_the_same_search_is_recalled(remembered):
    model = remembered()
    assert "earlier run" in str(hotlap.report(model)) and winners(model) == ["fused", "fused"]
    assert candidates(model)["fused"]["status"] == "won" and candidates(model)["fused"]["cuda_graph"] == (
        DEVICE == "cuda"
    )
    assert "earlier run" not in str(hotlap.report(remembered(quantize="int8")))


def test_what_was_timed_on_a_busy_device_is_marked_and_not_remembered(monkeypatch):
    monkeypatch.setattr("hotlap.llm.tuning_cache.CLEAR_WIN", 0.0)
    monkeypatch.setattr("hotlap.tuning.load.is_busy", lambda device: True)
    model = hotlap.tune(tiny(num_hidden_layers=1), strategy="fused", batch_sizes=[1])
    assert (decode_graph(model)["busy"], decode_graph(model)["share_of_limit"]) == (True, None)

    monkeypatch.setattr(kernel_search, "SMALLEST_LAYER", 0)
    monkeypatch.setattr(kernel_search, "compile_ahead", lambda _: None)
    monkeypatch.setattr(kernel_search.Sample, "timer", lambda *_: lambda settings: 1)
    runner = model.generate.plan.runners.decode
    with inference(model.device):
        kernel_search.prepare_kernels(runner, cache_spec_of(model), 2, [2])
    assert 2 in runner.launch.searched and list(cache_folder().rglob("*.json")) == []


def test_a_recalled_winner_is_verified_again(remembered, monkeypatch):
    plant(monkeypatch, in_heads(scale=lambda _: 1.0))
    with pytest.raises(hotlap.HotlapError, match="allowed"):
        remembered()


def test_a_damaged_memo_costs_only_a_search(remembered):
    (file,) = cache_folder().glob("searches/*.json")
    file.write_text(json.dumps({"version": 1, "data": {"graphs": [{"name": 3}]}}))
    assert "earlier run" not in str(hotlap.report(remembered()))


def test_a_cache_that_cannot_be_written_is_only_a_warning(remembered, monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOTLAP_CACHE_DIR", str(tmp_path / "file"))
    assert winners(remembered()) == ["fused", "fused"] and "HOTLAP_CACHE_DIR" in caplog.text

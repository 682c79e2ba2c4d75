"""Real shapes with sharpened random weights, in half precision."""

import functools
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hotlap
from hotlap.backends.capture import capture, side_stream
from hotlap.bench.random_weights import resemble_trained
from hotlap.engine.mode import inference
from hotlap.llm.mixture_check import ReferenceRuns, judge_mixture
from hotlap.llm.reference_run import DECODE, PREFILL, ReferenceRun
from tests.models import calls, candidates, logits_of, prompts, sharpen, tiny, two_layers, winners

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _no_search(monkeypatch):
    monkeypatch.setattr("hotlap.llm.kernel_search.SMALLEST_LAYER", 2**62)


@pytest.fixture(autouse=True)
def _memory_is_given_back():
    """A tuned model is in a reference cycle, and other tests may share the card."""
    yield
    gc.collect()
    torch.cuda.empty_cache()


def shaped(name, dtype):
    """Two layers, because the rounding in a full stack of random ones puts stock itself over 3% off."""
    torch.manual_seed(0)
    model = sharpen(two_layers(name, dtype, "cuda"), attention=1.3)
    with torch.no_grad():
        resemble_trained(model)
    return model


@pytest.mark.parametrize(
    ("name", "dtype", "quantize"),
    [
        ("phi-3-mini", torch.bfloat16, None),
        ("phi-3-mini", torch.float16, None),
        ("llama-2-7b", torch.bfloat16, None),
        ("llama-3.1-8b", torch.bfloat16, None),
        ("llama-3.2-1b", torch.float16, None),
        ("qwen2.5-7b", torch.bfloat16, None),
        ("qwen3-0.6b", torch.bfloat16, None),
        ("gemma-3-4b", torch.bfloat16, None),
        ("gpt2", torch.bfloat16, None),
        ("qwen3.5-9b", torch.bfloat16, None),
        ("phi-3-mini", torch.bfloat16, "int8"),
        ("llama-3.2-1b", torch.bfloat16, "fp8"),
    ],
    ids=str,
)
def test_the_fused_step_is_as_close_to_float32_as_stock_is(name, dtype, quantize):
    model = shaped(name, dtype)
    longest = min(2030, model.config.max_position_embeddings - 50)
    cases = [(1, [0], 24), (250, [0], 24), (longest, [0], 40), (300, [0, 299, 17, 150, 0], 24)]
    cases += [(90, range(0, 80, 2), 8), (150, range(140), 4)]
    with inference(model.device):
        runs = [ReferenceRun.take(model, length, list(pads), steps) for length, pads, steps in cases]
    plan = hotlap.tune(model, strategy="fused", quantize=quantize).generate.plan
    assert candidates(model)["fused"]["cuda_graph"] and winners(model) == ["fused", "fused"], str(hotlap.report(model))
    for stock in runs:
        with inference(model.device):
            run = plan.parts.expected(stock)
            logits, again = (run.replay(plan.parts, plan.runners, slice(None)) for _ in range(2))
            found = [(PREFILL, logits[:, PREFILL]), (DECODE, logits[:, DECODE])]
            if len(logits) == 1 and plan.runners.decode.checks_drafts:
                found.append((slice(1, 6), run.replay(plan.parts, plan.runners, slice(1, 6), as_drafts=True)))
        assert torch.equal(logits, again)  # A result that moves is a race.
        for steps, got in found:
            expectation = run.expectation(steps)
            error, _ = expectation.check(got)
            print(
                f"{name} {dtype} {stock.prompt.inputs.shape} {steps}: {error:.2%}, stock {expectation.stock_error:.2%}"
            )
            assert error <= 1.5 * expectation.stock_error < 1.5 * 0.03


@pytest.mark.parametrize(("name", "quantize"), [("qwen3-0.6b", None), ("phi-3-mini", "int8")], ids=str)
def test_a_lone_row_stays_right_as_it_passes_from_one_lengths_settings_to_the_next(monkeypatch, name, quantize):
    def fastest(options, _):
        choices.append(-1 - len(choices) // 2)
        return {role: listed[choices[-1] % len(listed)] for role, listed in options.items()}

    choices, model = [], shaped(name, torch.bfloat16)
    monkeypatch.setattr("hotlap.llm.kernel_search.SMALLEST_LAYER", 0)
    monkeypatch.setattr("hotlap.llm.kernel_search.fastest", fastest)
    with inference(model.device):
        runs = [ReferenceRun.take(model, length - 6, [0], 12) for length in (512, 1024, 2048)]
    plan = hotlap.tune(model, strategy="fused", quantize=quantize, batch_sizes=[1]).generate.plan
    graphs = plan.parts.executor.graphs[plan.runners.decode]
    assert {shape.max_seq_len for shape in graphs if shape.num_tokens == 1} == {0, 512, 1024, 2048}
    for stock in runs:
        with inference(model.device):
            run = plan.parts.expected(stock)
            logits = run.replay(plan.parts, plan.runners, slice(None))
        expectation = run.expectation(DECODE)
        assert expectation.check(logits[:, DECODE])[0] <= 1.5 * expectation.stock_error < 1.5 * 0.03


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("qwen3-30b-a3b", None),
        ("gemma-4-26b-a4b", None),
        ("gpt-oss-20b", None),
        ("gpt-oss-20b", "int8"),
        ("qwen3.5-35b-a3b", None),
    ],
)
def test_a_fused_mixture_is_as_close_to_float32_as_stock_is(name, quantize):
    model = shaped(name, torch.bfloat16)
    plan = hotlap.tune(model, strategy="fused", quantize=quantize).generate.plan
    assert candidates(model)["fused"]["cuda_graph"] and winners(model) == ["fused", "fused"], str(hotlap.report(model))
    for length, pads in ((1100, [0]), (90, range(0, 60, 5)), (60, range(40))):
        runs = ReferenceRuns(plan.parts, functools.partial(ReferenceRun.take, model, length, list(pads), 12))
        with inference(model.device):
            verdict = judge_mixture(runs, plan.runners, slice(None))
            logits, again = (runs.stock(0).replay(plan.parts, plan.runners, slice(None)) for _ in range(2))
        assert verdict.problem is None and torch.equal(logits, again)


def test_a_second_tuning_searches_nothing_but_verifies(monkeypatch):
    monkeypatch.setattr("hotlap.llm.tuning_cache.CLEAR_WIN", 1.0)
    monkeypatch.setattr("hotlap.llm.kernel_search.SMALLEST_LAYER", 0)
    model = hotlap.tune(shaped("qwen3-0.6b", torch.bfloat16), backends=["fused"], batch_sizes=[1])
    searched = model.generate.plan.runners.decode.launch.searched
    monkeypatch.delattr("hotlap.llm.tune.search")
    monkeypatch.delattr("hotlap.llm.kernel_search.fastest")
    hotlap.tune(model, backends=["fused"], batch_sizes=[1])
    assert list(searched) == [1] and model.generate.plan.runners.decode.launch.searched == searched
    assert "verified again" in str(hotlap.report(model))


def test_prefill_memory_grows_linearly():
    model, peaks = hotlap.tune(shaped("llama-3.2-1b", torch.bfloat16), strategy="fused"), []
    for length in (4096, 16384):
        model.generate.plan.parts.executor.end_call(free_cache=True)
        batch, before = prompts(length, length // 2), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model.generate(**batch, max_new_tokens=1)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= 4 * peaks[0] and calls(model) == (2, 0)


def test_the_fused_step_holds_no_copy_of_the_weights():
    model = shaped("phi-3-mini", torch.bfloat16)
    hotlap.untune(hotlap.tune(model, strategy="fused"))  # cuBLAS takes a workspace for each thread and stream.
    gc.collect()
    before = torch.cuda.memory_allocated()
    hotlap.tune(model, strategy="fused").generate(**prompts(4), max_new_tokens=9)
    assert torch.cuda.memory_allocated() - before < model.model.layers[0].mlp.gate_up_proj.weight.nbytes


def test_memory_stays_flat_over_a_thousand_calls():
    model, rng, marks = hotlap.tune(tiny("mistral", torch.bfloat16), strategy="fused"), random.Random(0), []
    for index in range(1, 1001):
        lengths = [rng.randint(1, 600) for _ in range(rng.randint(1, 4))]
        model.generate(**prompts(*lengths), max_new_tokens=rng.randint(1, 12), do_sample=index % 2 == 0)
        if index % 250 == 0:
            model.generate(**prompts(*[5] * 5), max_new_tokens=3)
            marks.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    print(marks)
    assert marks[-1][0] == marks[0][0] and marks[-1][1] <= marks[0][1] + 2**24
    assert calls(model) == (1004, 0)


@pytest.mark.parametrize("backend", ["fused", pytest.param("inductor", marks=pytest.mark.slow)])
def test_neither_generate_nor_another_thread_fails_when_both_use_the_gpu(backend):
    model = hotlap.tune(tiny(), strategy=backend)
    batches = [prompts(*[7 + index] * (1 + index % 5)) | {"max_new_tokens": 16} for index in range(12)]
    stock = tiny()
    want = [stock.generate(**batch).tolist() for batch in batches]
    stop = threading.Event()

    def use_the_gpu():
        rounds = 0
        while not stop.is_set():
            torch.randn(256, 256, device="cuda")
            torch.cuda.synchronize()
            rounds += 1
        return rounds

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(use_the_gpu)
        try:
            got = [model.generate(**batch).tolist() for batch in batches]
        finally:
            stop.set()
    assert other.result() > 0 and got == want and calls(model) == (12, 0)
    # Only `inductor` leaves some graphs to their first use, such as those for five rows.
    assert ("without a CUDA graph" in str(hotlap.report(model))) == (backend == "inductor")


def test_graphs_of_the_models_forward_follow_a_larger_vocabulary(monkeypatch):
    monkeypatch.setattr("hotlap.llm.backends.compile_by_layer", lambda module: module.forward)
    model, stock = hotlap.tune(tiny(), strategy="inductor"), tiny()
    for one in (model, stock):
        torch.manual_seed(0)
        one.resize_token_embeddings(300, mean_resizing=False)
    for seed, rows in enumerate((1, 40, 1)):
        batch = prompts(*[5] * rows, seed=seed)
        torch.testing.assert_close(logits_of(model, **batch), logits_of(stock, **batch), rtol=1e-4, atol=1e-4)
    assert calls(model) == (3, 0) and candidates(model)["inductor"]["cuda_graph"]


def test_graphs_keep_their_cublas_workspace_when_pytorch_frees_it():
    x = torch.randn(64, 16384, device="cuda", dtype=torch.half)

    def product():
        return torch.addmm(x[0, :64], x, x.T) + x @ x.T

    def outside_pools():
        side = [one for one in torch.cuda.memory_snapshot() if one["stream"] == side_stream(0, "capture").cuda_stream]
        return sum(one["allocated_size"] for one in side if tuple(one["segment_pool_id"]) == (0, 0))

    torch._C._cuda_clearCublasWorkspaces()
    before, replay = outside_pools(), capture(product)
    want = replay().clone()
    assert outside_pools() <= before
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert torch.equal(replay(), want)

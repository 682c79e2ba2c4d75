"""Speeds beside their limits. The rows come from the code behind `hotlap benchmark`."""

import functools
import multiprocessing
import os
import statistics
import tempfile
from typing import Any

import torch
from shapes import LLAMA_1B, LLAMA_8B, PHI3, QWEN, free_memory, load, seconds, spec_of, tuned

import hotlap
from hotlap.bench.measure import Bench
from hotlap.bench.meters import compilations
from hotlap.bench.spec import Lengths, Scenario
from hotlap.bench.workloads import workload
from hotlap.engine.kv_cache import PAGE_SIZE
from hotlap.engine.mode import inference
from hotlap.engine.sequence import Span
from hotlap.llm.roofline import fastest_step
from hotlap.llm.trials import RepeatableStep
from hotlap.tuning.meters import take_gpu_peak
from hotlap.tuning.timing import clock, time_calls

USUAL = Lengths(128, 1024)
ROWS = [(PHI3, 1, USUAL), (PHI3, 8, Lengths(128, 256)), (PHI3, 32, USUAL), (LLAMA_8B, 1, USUAL), (LLAMA_1B, 1, USUAL)]
SPAWN = multiprocessing.get_context("spawn")


def speed() -> None:
    for shape, batch, lengths in ROWS:
        show(shape, Bench(spec_of(shape), Scenario("aot", "static", [lengths], batch, 3, 1)))
        free_memory()


def workloads() -> None:
    """There is no warm-up: the pool of pages is taken anew in each call, as it is in a user's only one."""
    for shape, names in ((QWEN, ["ragged"]), (LLAMA_8B, ["ragged", "many"])):
        show(shape, Bench(spec_of(shape), Scenario("aot", "static", list(map(workload, names)), 64, 2, 0)))
        free_memory()


def quantized() -> None:
    for name in ("int8", "fp8"):
        bench = Bench(spec_of(PHI3), Scenario("aot", "static", [USUAL], 1, 3, 1, quantize=name))
        show(f"{PHI3} {name}", bench)
        print("  ", hotlap.report(bench.model).to_dict()["quantization"])
        del bench
        free_memory()


def without_originals(shape: str = "", name: str = "int4") -> None:
    """What is held counts tuning's own buffers and graphs, and the KV cache that the last call left."""
    for one, own in [(shape, name)] if shape else [(LLAMA_8B, "int4"), (PHI3, "int8")]:
        _show_with_memory(one, own, 1)
        free_memory()


def int4_batch(shape: str = LLAMA_8B) -> None:
    """Without the originals, so the prompts go through int4 too."""
    for name in (None, "int4"):
        _show_with_memory(shape, name, 32)
        free_memory()


def _show_with_memory(shape: str, name: str | None, batch: int) -> None:
    bench = Bench(spec_of(shape), Scenario("aot", "static", [USUAL], batch, 3, 1, quantize=name, keep_original=False))
    show(f"{shape} {name or 'unquantised'}", bench)
    free_memory()
    weights = sum(weight.nbytes for weight in bench.model.parameters())
    tensors, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    print(f"   holds {tensors / 1e9:.2f} GB, of which weights {weights / 1e9:.2f}; reserved {reserved / 1e9:.2f}")
    if name:
        print("  ", hotlap.report(bench.model).to_dict()["quantization"], flush=True)


def small_models() -> None:
    for shape in (QWEN, LLAMA_1B):
        show(shape, Bench(spec_of(shape), Scenario("aot", "static", [USUAL], 1, 3, 1)))
        free_memory()


def show(name: str, bench: Bench) -> None:
    for lengths in bench.scenario.lengths:
        row = bench.measure(lengths).rows[0]
        work = row.workload or f"batch {row.batch_size}, {row.isl},{row.osl}"
        first_token = f"first token {row.time_to_first_token * 1e3:.1f} ms, " if row.time_to_first_token else ""
        print(
            f"{name}, {work}, {row.backend}: {row.tokens_per_second:.1f} tokens/s "
            f"(spread {row.std_time / row.mean_time:.1%}), "
            f"{row.share_of_limit:.1%} of {row.limit_tokens_per_second:.0f}; "
            f"{first_token}peak {row.peak_memory / 1e9:.2f} GB, "
            f"{row.recompiles} recompilations, tuned in {row.tuning_time or 0:.1f} s",
            flush=True,
        )


def against_stock() -> None:
    """Stock has a compiled static cache. Both sides of the README's ratio come from this one run."""
    for name in ("vanilla", "aot"):
        show(f"{PHI3} {name}", Bench(spec_of(PHI3), Scenario(name, "static", [USUAL], 1, 3, 1)))
        free_memory()


def tuning() -> None:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        run_alone(SPAWN.Process(target=_tune, args=(QWEN, "with empty caches", first)))
        run_alone(SPAWN.Process(target=_tune, args=(PHI3, "with empty caches", second)))
        run_alone(SPAWN.Process(target=_tune, args=(PHI3, "in a second process", second)))


def run_alone(process: Any) -> None:
    process.start()
    process.join()
    assert process.exitcode == 0


def _tune(shape: str, name: str, caches: str) -> None:
    os.environ |= dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HOTLAP_CACHE_DIR"], caches)
    model = load(shape)
    weights = torch.cuda.memory_allocated()
    taken = clock(lambda: hotlap.tune(model), model.device)
    assert [graph["winner"] for graph in hotlap.report(model).to_dict()["graphs"]] == ["fused", "fused"]
    peak = take_gpu_peak(model.device)
    print(f"{shape}, tune {name}: {taken:.1f} s; weights {weights / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB", flush=True)


def first_token(shape: str = PHI3) -> None:
    model = tuned(shape)
    with compilations() as compiled:
        for length in (2000, 128, 1, 100, 300, 512, 513, 1000):
            first, *later = (seconds(model, length, 1, seed) * 1e3 for seed in range(10))
            print(f"{length} tokens: {statistics.median(later):.1f} ms; the first such call {first:.1f} ms")
    print(f"{len(compiled)} recompilations")
    one, many = (
        statistics.median(seconds(model, 2000, 1, seed, do_sample=True, num_return_sequences=n) for seed in range(9))
        for n in (1, 16)
    )
    print(f"16 samples of 2000 tokens: {many * 1e3:.1f} ms, {many / one:.2f} times one sample", flush=True)


def long_context() -> None:
    model, new = tuned(LLAMA_8B), 256
    plan = model.generate.plan
    for length in (4096, 8192, 16384, 32768):
        plan.parts.executor.end_call(free_cache=True)
        before, _ = torch.cuda.memory_allocated(), take_gpu_peak(model.device)
        taken = seconds(model, length, 1)
        print(f"prefill of {length}: {taken:.2f} s, {(take_gpu_peak(model.device) - before) / 1e9:.2f} GB")
    seconds(model, 16384, 1 + new)
    whole, prefill = (statistics.mean(seconds(model, 16384, osl, seed) for seed in (1, 2)) for osl in (1 + new, 1))
    speed, limit = new / (whole - prefill), 1 / fastest_step(model, plan.parts.spec, 1, 16384 + new // 2)
    print(f"decoding after 16384 tokens: {speed:.1f} tokens/s, {speed / limit:.1%} of {limit:.0f}")


def drafts() -> None:
    for shape in (PHI3, LLAMA_8B, LLAMA_1B):
        model = tuned(shape)
        plan = model.generate.plan
        for context in (640, 2000):
            with inference(model.device):
                ((span,),) = RepeatableStep(plan.parts, plan.runners.prefill, 1, context).steps
                run = functools.partial(plan.parts.executor.run, plan.runners.decode)
                calls = {n: functools.partial(run, [_with_drafts(span, n)]) for n in (0, 4, 10)}
                for call in calls.values():
                    call()
                times = {n: timing.seconds for n, timing in time_calls(calls, model.device).items()}
            costs = ", ".join(f"{n} drafts cost {times[n] / times[0]:.2f}" for n in (4, 10))
            print(f"{shape} at {context} tokens: a plain step takes {times[0] * 1e3:.2f} ms; {costs}", flush=True)


def _with_drafts(span: Span, count: int) -> Span:
    assert span.end + count <= len(span.sequence.block_tables[0]) * PAGE_SIZE
    return span._replace(end=span.end + count, num_logits=1 + count, drafts=tuple(range(count)))

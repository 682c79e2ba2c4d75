"""Speeds beside their limits. The rows come from the code behind `hotlap benchmark`."""

import functools
import multiprocessing
import os
import statistics
import tempfile
from typing import Any

import torch
from shapes import LLAMA_1B, LLAMA_8B, PHI3, free_memory, load, seconds, spec_of, tuned

import hotlap
from hotlap.bench.measure import Bench
from hotlap.bench.meters import compilations
from hotlap.bench.spec import Lengths, Scenario
from hotlap.llm.decoders import Prompt
from hotlap.llm.roofline import fastest_step
from hotlap.engine.mode import inference
from hotlap.llm.reference_run import random_prompt
from hotlap.tuning.meters import take_gpu_peak
from hotlap.tuning.timing import clock, time_calls

USUAL = Lengths(128, 1024)
ROWS = [(PHI3, 1, USUAL), (PHI3, 8, Lengths(128, 256)), (PHI3, 32, USUAL), (LLAMA_8B, 1, USUAL), (LLAMA_1B, 1, USUAL)]
SPAWN = multiprocessing.get_context("spawn")


def speed() -> None:
    for shape, batch, lengths in ROWS:
        _show(shape, Bench(spec_of(shape), Scenario("aot", "static", [lengths], batch, 3, 1)))
        free_memory()


def quantized() -> None:
    for name in ("int8", "fp8"):
        bench = Bench(spec_of(PHI3), Scenario("aot", "static", [USUAL], 1, 3, 1, quantize=name))
        _show(f"{PHI3} {name}", bench)
        print("  ", hotlap.report(bench.model).to_dict()["quantization"])
        del bench
        free_memory()


def _show(name: str, bench: Bench) -> None:
    row = bench.measure(bench.scenario.lengths[0]).rows[0]
    print(
        f"{name}, batch {row.batch_size}, {row.isl},{row.osl}, {row.backend}: {row.tokens_per_second:.1f} tokens/s "
        f"(spread {row.std_time / row.mean_time:.1%}), {row.share_of_limit:.1%} of {row.limit_tokens_per_second:.0f}; "
        f"first token {row.time_to_first_token * 1e3:.1f} ms, peak {row.peak_memory / 1e9:.2f} GB, "
        f"{row.recompiles} recompilations, tuned in {row.tuning_time or 0:.1f} s",
        flush=True,
    )


def vanilla() -> None:
    """The three compile side by side. Then each is timed while the others wait."""
    shapes = (PHI3, LLAMA_8B, LLAMA_1B)
    compiled, turn = SPAWN.Barrier(len(shapes), timeout=400), SPAWN.Lock()
    _run([SPAWN.Process(target=_vanilla, args=(shape, compiled, turn)) for shape in shapes])


def _vanilla(shape: str, compiled: Any, turn: Any) -> None:
    bench = Bench(spec_of(shape), Scenario("vanilla", "static", [USUAL], 1, iterations=2, warmup_iters=0))
    try:
        bench._time(USUAL)
    except BaseException:
        compiled.abort()
        raise
    compiled.wait()
    with turn:
        with compilations() as again:
            mean = statistics.mean(bench._time(USUAL) for _ in range(2))
        print(f"{shape}, vanilla static: {USUAL.osl / mean:.1f} tokens/s, {len(again)} recompilations", flush=True)


def _run(processes: list[Any]) -> None:
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert not any(process.exitcode for process in processes)


def tuning() -> None:
    with tempfile.TemporaryDirectory() as empty:
        for name in ("with empty caches", "in a second process"):
            _run([SPAWN.Process(target=_tune, args=(name, empty))])


def _tune(name: str, caches: str) -> None:
    os.environ |= dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HOTLAP_CACHE_DIR"], caches)
    model = load(PHI3)
    weights, taken = torch.cuda.memory_allocated(), clock(lambda: hotlap.tune(model), model.device)
    assert [graph["winner"] for graph in hotlap.report(model).to_dict()["graphs"]] == ["fused", "fused"]
    print(
        f"tune {name}: {taken:.1f} s; weights {weights / 1e9:.2f} GB, peak {take_gpu_peak(model.device) / 1e9:.2f} GB"
    )


def first_token() -> None:
    model = tuned(PHI3)
    with compilations() as compiled:
        for length in (2000, 128, 1, 100, 300, 512, 513, 1000):
            first, *later = (seconds(model, length, 1, seed) * 1e3 for seed in range(10))
            print(f"{length} tokens: {statistics.median(later):.1f} ms; the first such call {first:.1f} ms")
    print(f"{len(compiled)} recompilations")


def long_context() -> None:
    model, new = tuned(LLAMA_8B), 256
    plan = model.generate.plan
    for length in (4096, 8192, 16384, 32768):
        plan.decoder.release(everything=True)
        before, _ = torch.cuda.memory_allocated(), take_gpu_peak(model.device)
        taken = seconds(model, length, 1)
        print(f"prefill of {length}: {taken:.2f} s, {(take_gpu_peak(model.device) - before) / 1e9:.2f} GB")
    seconds(model, 16384, 1 + new)
    whole, prefill = (statistics.mean(seconds(model, 16384, osl, seed) for seed in (1, 2)) for osl in (1 + new, 1))
    speed, limit = new / (whole - prefill), 1 / fastest_step(model, plan.parts.layout, 1, 16384 + new // 2)
    print(f"decoding after 16384 tokens: {speed:.1f} tokens/s, {speed / limit:.1%} of {limit:.0f}")


def drafts() -> None:
    for shape in (PHI3, LLAMA_8B, LLAMA_1B):
        model = tuned(shape)
        plan = model.generate.plan
        for context in (640, 2000):
            ids = random_prompt(model, context, [0])["input_ids"]
            with inference(model.device):
                plan.decoder.start(Prompt(ids, (0,), 16))
                step, state = plan.step.runner, plan.decoder.state
                calls = {n: functools.partial(step.check_drafts, state, ids[:, : n + 1], n + 1) for n in (4, 10)}
                calls[0] = functools.partial(step, state)
                for call in calls.values():
                    call()
                times = {n: timing.seconds for n, timing in time_calls(calls, model.device).items()}
            costs = ", ".join(f"{n} drafts cost {times[n] / times[0]:.2f}" for n in (4, 10))
            print(f"{shape} at {context} tokens: a plain step takes {times[0] * 1e3:.2f} ms; {costs}", flush=True)

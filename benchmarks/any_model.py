"""Compares hotlap with eager and with torch.compile(mode="reduce-overhead"), and measures the cost of routing.

Usage: python benchmarks/any_model.py [resnet] [bert] [--backends NAME ...] [--dtype float16]

The models have the real architectures and random weights. They are tuned at the same time, in a process each, and
then timed one after the other. A time is the median latency of a call after which the device is waited for, and the
contenders take turns.
"""

import argparse
import contextlib
import copy
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any

import torch
from transformers import BertConfig, BertModel, ResNetConfig, ResNetForImageClassification

import hotlap
from hotlap.graphs.calls import unflatten
from hotlap.tuning.timing import clock

BATCH_SIZES = (1, 32)
TOKENS = 128
ROUNDS, CALLS = 20, 15
DEVICE = torch.device("cuda")


def inputs_for(name: str, batch: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    if name == "resnet":
        return {"pixel_values": torch.randn(batch, 3, 224, 224, device=DEVICE, dtype=dtype)}
    ids = torch.randint(30_000, (batch, TOKENS), device=DEVICE)
    return {"input_ids": ids, "attention_mask": (torch.arange(TOKENS, device=DEVICE) < 100).long().repeat(batch, 1)}


def build(name: str, dtype: torch.dtype) -> torch.nn.Module:
    torch.manual_seed(0)
    with DEVICE:
        model = (
            ResNetForImageClassification(ResNetConfig(num_labels=1000)) if name == "resnet" else BertModel(BertConfig())
        )
    for layer in model.modules():
        if type(layer).__name__ == "ResNetBottleNeckLayer":  # As after training; otherwise rounding errors explode.
            torch.nn.init.constant_(layer.layer[-1].normalization.weight, 0.2)
    return model.to(dtype).eval()


def compiled_rival(model: torch.nn.Module) -> Callable[..., Any]:
    return torch.compile(copy.deepcopy(model), mode="reduce-overhead", dynamic=False)


def latencies(calls: dict[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times[name] += [clock(call, DEVICE) for _ in range(CALLS)]
    return {name: statistics.median(each) for name, each in times.items()}


@torch.no_grad()
def fill_the_rivals_cache(name: str, batch: int, dtype: torch.dtype) -> None:
    compiled_rival(build(name, dtype))(**inputs_for(name, batch, dtype))


@torch.no_grad()
def measure(name: str, dtype: torch.dtype, backends: list[str], all_built: Any, one_at_a_time: Any) -> None:
    try:
        eager, tuned = build(name, dtype), build(name, dtype)
        hotlap.tune(tuned, [inputs_for(name, 2, dtype)], batch_sizes=BATCH_SIZES, backends=backends)
        print(hotlap.report(tuned), flush=True)
        models = {"eager": eager, "reduce-overhead": compiled_rival(eager), "hotlap": tuned}
        batches = {batch: inputs_for(name, batch, dtype) for batch in BATCH_SIZES}
        for inputs in batches.values():
            for model in [*models.values()] * 4:
                model(**inputs)
    finally:
        with contextlib.suppress(threading.BrokenBarrierError):
            all_built.wait()
    with one_at_a_time:
        for batch, inputs in batches.items():
            took = latencies({label: lambda m=model, x=inputs: m(**x) for label, model in models.items()})
            cells = ", ".join(f"{label} {seconds * 1e3:.3f} ms" for label, seconds in took.items())
            ratios = (
                f"{took['eager'] / took['hotlap']:.2f}x eager, {took['reduce-overhead'] / took['hotlap']:.2f}x rival"
            )
            print(f"{name} batch {batch}: {cells}; {ratios}", flush=True)
        measure_routing(name, tuned, batches[1])
        print(name, "calls:", hotlap.report(tuned).to_dict()["calls"], flush=True)


def measure_routing(name: str, tuned: Any, inputs: dict[str, torch.Tensor]) -> None:
    """What a tuned call takes beyond its winner called directly, with the winner routed as each kind of runner is."""
    (route,) = tuned.forward.routes.values()
    if route.runner is None:
        print(f"{name}: eager won, so there is no routing to measure", flush=True)
        return
    kinds = {"behind a CUDA graph": (route.replay, False)} if route.replay else {}
    kinds |= {"on the model's weights": (None, False), "on a copy of the weights": (None, True)}
    tensors, watch = list(inputs.values()), tuned.forward.watch
    calls = {"routed": lambda: tuned.forward(**inputs), "bare": lambda: route.runner(*tensors)}
    for kind, (replay, copies_weights) in kinds.items():
        route.replay, route.copies_weights = replay, copies_weights
        took = latencies(calls, 2 * ROUNDS)
        print(f"{name} routing, {kind}: adds {(took['routed'] - took['bare']) * 1e6:.1f} us", flush=True)
    outputs = route.runner(*tensors)
    parts = {
        "the look at the model": watch.sees_no_change,
        "of which its dicts": watch.dicts_are_unchanged,
        "the look at the weights' values": watch.values,
        "building the result": lambda: unflatten(route.outputs, iter(outputs)),
    }
    cells = (f"{part} {clock(call, torch.device('cpu'), 1000) * 1e6:.1f} us" for part, call in parts.items())
    print(f"{name} on the host: {', '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet", "bert"], help="resnet, bert or both")
    parser.add_argument("--backends", nargs="+", default=["cuda_graph", "inductor"])
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    options = parser.parse_args()
    if set(options.models) - {"resnet", "bert"} or not torch.cuda.is_available():
        parser.error("it needs an NVIDIA GPU, and knows the models resnet and bert")
    dtype, spawn, start = getattr(torch, options.dtype), multiprocessing.get_context("spawn"), time.perf_counter()
    shared = (spawn.Barrier(len(options.models)), spawn.Lock())
    jobs = [(measure, (name, dtype, options.backends, *shared)) for name in options.models]
    jobs += [(fill_the_rivals_cache, (name, batch, dtype)) for name in options.models for batch in BATCH_SIZES]
    processes = [spawn.Process(target=function, args=arguments) for function, arguments in jobs]
    for process in processes:
        process.start()
    running = {process.sentinel: process for process in processes[: len(options.models)]}
    while running:
        running.pop(wait(running)[0]).join()
        shared[0].abort()  # One that was killed must not keep the other waiting.
    for process in processes:
        process.join()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {dtype}, {time.perf_counter() - start:.0f} s")
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()

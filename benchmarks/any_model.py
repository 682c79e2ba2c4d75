"""Compares hotlap with eager and with torch.compile(mode="reduce-overhead"), and measures the cost of routing.

Usage: python benchmarks/any_model.py [resnet] [bert] [--backends NAME ...] [--dtype float16]

Without a GPU it measures only the routing, in float32 and for the last of the backends.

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
from hotlap.tuning.timing import clock, synchronize

BATCH_SIZES = (1, 32)
TOKENS = 128
ROUNDS, CALLS = 20, 15
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
    router = tuned.forward
    (route,) = router.routes.values()
    if route.runner is None:
        print(f"{name}: eager won, so there is no routing to measure", flush=True)
        return
    tensors = list(inputs.values())
    runner = route.runner
    outputs = runner(*tensors)
    if route.replay:
        took = latencies({"routed": lambda: router(**inputs), "bare": lambda: runner(*tensors)}, 2 * ROUNDS)
        print(f"{name} routing, behind a CUDA graph: {(took['routed'] - took['bare']) * 1e6:.0f} us", flush=True)
    route.replay = None
    for kind, copies_weights in {"on the model's weights": False, "on a copy of the weights": True}.items():
        route.copies_weights = copies_weights
        route.runner = lambda *_: outputs
        warm, _ = routing_times(router, route, inputs)
        route.runner = runner
        real, call = routing_times(router, route, inputs)
        cells = f"{warm * 1e6:.0f} us alone, {real * 1e6:.0f} us around a call of {call * 1e3:.1f} ms"
        print(f"{name} routing, {kind}: {cells}", flush=True)
    parts = {
        "the guard": router.guard.holds,
        "of which the code": router.guard.code.holds,
        "the weights' values": router.values.read,
        "the screen": lambda: route.screen.objection(tensors),
        "building the result": lambda: unflatten(route.flat.outputs, iter(outputs)),
    }
    cells = ", ".join(f"{part} {clock(call, DEVICE, 1000) * 1e6:.0f} us" for part, call in parts.items())
    print(f"{name} routing alone, by part: {cells}", flush=True)


def routing_times(router: Any, route: Any, inputs: dict[str, torch.Tensor]) -> tuple[float, float]:
    """The median seconds that a call spends outside its runner, and inside it."""
    runner = route.runner
    inside = []

    def timed_runner(*tensors: torch.Tensor) -> Any:
        start = time.perf_counter()
        outputs = runner(*tensors)
        inside.append(time.perf_counter() - start)
        return outputs

    route.runner = timed_runner
    whole = []
    for _ in range(4 * CALLS):
        synchronize(DEVICE)
        start = time.perf_counter()
        router(**inputs)
        whole.append(time.perf_counter() - start)
    route.runner = runner
    outside = [seconds - part for seconds, part in zip(whole, inside, strict=True)]
    return statistics.median(outside), statistics.median(inside)


@torch.no_grad()
def measure_on_cpu(name: str, backend: str) -> None:
    inputs = inputs_for(name, 1, torch.float32)
    measure_routing(name, hotlap.tune(build(name, torch.float32), [inputs], strategy=backend), inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet", "bert"], help="resnet, bert or both")
    parser.add_argument("--backends", nargs="+", default=["cuda_graph", "inductor"])
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    options = parser.parse_args()
    if set(options.models) - {"resnet", "bert"}:
        parser.error("it knows the models resnet and bert")
    if DEVICE.type == "cpu":
        for name in options.models:
            measure_on_cpu(name, options.backends[-1])
        return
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

"""Searches the fused step's launch settings on this GPU, timing the whole step. The winners belong in settings.py.

python benchmarks/kernel_search.py phi-3-mini:1:640 llama-3.2-1b:8:256     # shape:batch:context
"""

import dataclasses
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from triton.runtime.errors import OutOfResources

from hotlap.backends.capture import capture
from hotlap.kernels.attention import Split
from hotlap.kernels.linear import Tile
from hotlap.kernels.settings import Settings
from hotlap.llm.fused import FusedStep
from hotlap.llm.limit import fastest_step
from hotlap.llm.state import State
from hotlap.llm.stock import layout_of
from hotlap.tuning.timing import clock

ROLES = ("attention", "out", "qkv", "gate_up", "down", "head")


def options(role: str, batch: int) -> list[Tile | Split]:
    if role == "attention":
        shapes = [(32, 1, 2), (32, 2, 3), (64, 2, 2), (64, 4, 1), (64, 4, 3), (128, 4, 2)]
        return [Split(parts, *shape) for parts in ((4, 8, 16, 32) if batch == 1 else (1, 2, 4)) for shape in shapes]
    if batch == 1:
        shapes = [(1, 1024, 4), (2, 512, 2), (2, 1024, 4), (4, 256, 1), (4, 512, 2), (4, 1024, 4), (8, 1024, 4)]
        return [Tile(*shape, depth) for shape in shapes for depth in (1, 2, 4)]
    shapes = [(16, 256, 2, 4), (16, 512, 4, 3), (16, 256, 1, 3), (32, 128, 2, 5), (32, 256, 2, 3), (32, 256, 4, 5)]
    shapes += [(32, 512, 4, 3), (64, 64, 4, 6), (64, 128, 4, 4), (64, 256, 4, 4)]
    return [Tile(*shape) for shape in shapes]


def set_up(job: str, **changes: int) -> tuple[FusedStep, State, float]:
    shape, batch, context = job.split(":")
    config = AutoConfig.for_model(**json.loads((Path(__file__).parent / shape / "config.json").read_text()) | changes)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config).eval()
    layout = layout_of(model)
    state = State(layout, int(batch), int(context) + 1)
    for buffer in (*state.keys, *state.values):
        buffer.normal_()
    state.frequencies = model.model.rotary_emb.inv_freq.float()
    state.seek(int(context))
    return FusedStep.of(model), state, 0.0 if changes else fastest_step(model, layout, int(batch), int(context))


def time_step(step: FusedStep, state: State, settings: Settings) -> float:
    try:
        replay = capture(lambda: step.launch(state, settings))
    except OutOfResources:
        return float("inf")
    replay()
    return min(clock(replay, state.slot.device, 3) for _ in range(2))


def compile_share(job: str, worker: int, workers: int) -> None:
    """Fills Triton's cache on disk, which one process alone would take many minutes to do."""
    step, state, _ = set_up(job, num_hidden_layers=1)
    changes = [{role: option} for role in ROLES for option in options(role, state.batch)]
    for change in changes[worker::workers]:
        time_step(step, state, dataclasses.replace(step.settings(state), **change))


def search(job: str) -> None:
    step, state, limit = set_up(job)
    best = step.settings(state)
    plain = FusedStep(step.weights, dataclasses.replace(step.card, capability=89))
    print(f"{job}: limit {limit * 1e6:.0f} us, now {time_step(step, state, best) * 1e6:.0f} us,", end=" ")
    print(f"without overlap {time_step(plain, state, best) * 1e6:.0f} us")
    ranked = {role: options(role, state.batch) for role in ROLES}
    for keep in (None, 6):  # The kernels overlap, so the best for one depends on its neighbours.
        for role in ROLES:
            tried = {*ranked[role][:keep], getattr(best, role)}
            times = {option: time_step(step, state, dataclasses.replace(best, **{role: option})) for option in tried}
            ranked[role] = sorted(times, key=times.__getitem__)
            best = dataclasses.replace(best, **{role: ranked[role][0]})
            shown = (
                f"{'/'.join(str(n) for n in dataclasses.astuple(o))} {times[o] * 1e6:.0f}" for o in ranked[role][:6]
            )
            print(f"  {role:9}", "  ".join(shown), flush=True)


def main(jobs: list[str]) -> None:
    start, workers = time.perf_counter(), min(14, os.cpu_count() or 1)
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        pool.starmap(compile_share, [(job, worker, workers) for job in jobs for worker in range(workers)], 1)
    print(f"compiled in {time.perf_counter() - start:.0f} s")
    for job in jobs:
        search(job)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main(sys.argv[1:])

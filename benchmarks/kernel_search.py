"""A far wider search of launch settings than `tune` can afford. Options that win here belong in settings.py.

python benchmarks/kernel_search.py phi-3-mini:1 phi-3-mini:1:int8 llama-3.2-1b:8     # shape:batch[:format]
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

from hotlap.kernels.attention import Split
from hotlap.kernels.linear import Tile
from hotlap.kernels.search import first_of
from hotlap.kernels.settings import Options, Settings
from hotlap.llm.fused import FusedStep, weights_and_card
from hotlap.llm.kernel_search import LAYERS, shortened, step_seconds
from hotlap.llm.plan import Parts
from hotlap.llm.state import State

VECTOR = [(2, 1024, 4), (4, 512, 2), (4, 1024, 4), (8, 512, 2), (8, 1024, 4), (4, 256, 1)]
MATRIX = [(32, 128, 2, 5), (64, 128, 4, 3), (64, 128, 4, 4), (64, 64, 4, 6), (64, 256, 4, 3), (64, 256, 4, 4)]
SPLITS = [(32, 1, 2), (32, 2, 3), (64, 2, 2), (64, 4, 2), (64, 4, 3)]


def widened(role: str, batch: int) -> list[Tile] | list[Split]:
    if role == "attention":
        return [Split(parts, *shape) for parts in ((4, 8, 16) if batch == 1 else (1, 2)) for shape in SPLITS]
    if batch == 1:
        return [Tile(*shape, depth) for shape in VECTOR for depth in (1, 2, 4)]
    return [Tile(*shape, parts) for shape in MATRIX for parts in ((1, 2, 4) if role in ("out", "down") else (1,))]


def set_up(job: str, layers: int) -> tuple[FusedStep, State, Options]:
    shape, batch, *quantize = job.split(":")
    config = json.loads((Path(__file__).parent / shape / "config.json").read_text()) | {"num_hidden_layers": layers}
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()
    parts = Parts(model, "static", quantize[0] if quantize else None)
    step, state = shortened(FusedStep(*weights_and_card(parts.step.call.model)), parts.layout, int(batch), layers)
    usual = step.options(state.batch, state.keys[0])
    return step, state, {role: list(dict.fromkeys(usual[role] + widened(role, state.batch))) for role in usual}


def seconds(step: FusedStep, state: State, settings: Settings) -> float:
    try:
        return step_seconds(step, state, settings)
    except OutOfResources:
        return float("inf")


def compile_share(job: str, worker: int, workers: int) -> None:
    """Fills Triton's cache on disk, which one process alone would take many minutes to do."""
    step, state, options = set_up(job, 1)
    for change in [{role: option} for role in options for option in options[role]][worker::workers]:
        seconds(step, state, first_of(options) | change)


def search(job: str) -> None:
    step, state, ranked = set_up(job, LAYERS)
    best = first_of(ranked)
    print(f"{job}, {LAYERS} layers: {seconds(step, state, best) * 1e6:.0f} us without a search")
    for last in (False, True):  # The kernels overlap, so the best for one depends on its neighbours.
        for role in ranked:
            times = {option: seconds(step, state, best | {role: option}) for option in ranked[role]}
            ranked[role] = sorted(times, key=times.__getitem__)[:10]
            best[role] = ranked[role][0]
            if last:
                shown = (f"{'/'.join(map(str, dataclasses.astuple(o)))} {times[o] * 1e6:.0f}" for o in ranked[role][:8])
                print(f"  {role:9}", "  ".join(shown), flush=True)


def main(jobs: list[str]) -> None:
    start, cores = time.perf_counter(), os.cpu_count() or 1
    workers = max(1, cores // len(jobs))
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        pool.starmap(compile_share, [(job, worker, workers) for job in jobs for worker in range(workers)], 1)
    print(f"compiled in {time.perf_counter() - start:.0f} s")
    for job in jobs:
        search(job)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main(sys.argv[1:])

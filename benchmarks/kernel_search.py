"""A far wider search of launch settings than `tune` can afford. Options that win here belong in settings.py.

python benchmarks/kernel_search.py phi-3-mini:1 phi-3-mini:1:int8 llama-3.2-1b:8     # shape:batch[:format]
"""

import dataclasses
import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from triton.runtime.errors import OutOfResources

from hotlap.kernels.linear import Tile
from hotlap.kernels.paged import Split
from hotlap.kernels.search import compile_ahead, first_of
from hotlap.kernels.settings import Settings
from hotlap.layers.decoder import decode_shape
from hotlap.llm.kernel_search import CONTEXT, LAYERS, Sample, fused_runner
from hotlap.llm.parts import Parts

VECTOR = [(2, 1024, 4), (4, 512, 2), (4, 1024, 4), (8, 512, 2), (8, 1024, 4), (4, 256, 1)]
MATRIX = [(32, 128, 2, 5), (64, 128, 4, 3), (64, 128, 4, 4), (64, 64, 4, 6), (64, 256, 4, 3), (64, 256, 4, 4)]
SPLITS = [(32, 1, 2), (32, 2, 3), (64, 2, 2), (64, 4, 2), (64, 4, 3)]


def widened(role: str, batch: int) -> list[Tile] | list[Split]:
    if role.endswith("attention"):
        return [Split(count, *shape) for count in ((4, 8, 16) if batch == 1 else (1, 2)) for shape in SPLITS]
    if batch == 1:
        return [Tile(*shape, stages) for shape in VECTOR for stages in (1, 2, 4)]
    return [Tile(*shape, count) for shape in MATRIX for count in ((1, 2, 4) if role in ("out", "down") else (1,))]


def search(job: str) -> None:
    shape, batch, *quantize = job.split(":")
    rows = int(batch)
    config = json.loads((Path(__file__).parent / shape / "config.json").read_text()) | {"num_hidden_layers": LAYERS}
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][-LAYERS:]
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).eval()
    parts = Parts(model, "static", quantize[0] if quantize else None, [rows])
    runner = fused_runner(parts.for_decode.model, parts.spec)
    usual = runner.launch.options(rows)
    ranked = {role: list(dict.fromkeys(usual[role] + widened(role, rows))) for role in usual}
    best = first_of(ranked)
    sample = Sample(runner, parts.spec, own_caches=rows == 1)
    changes = [{role: option} for role in ranked for option in ranked[role]]
    compile_ahead([sample.idle(decode_shape(rows), best | change) for change in changes])
    timer = sample.timer([CONTEXT] * rows)

    def seconds(settings: Settings) -> float:
        try:
            return timer(settings)
        except OutOfResources:
            return float("inf")

    print(f"{job}, {LAYERS} layers: {seconds(best) * 1e6:.0f} us without a search")
    for last in (False, True):  # The kernels overlap, so the best for one depends on its neighbours.
        for role in ranked:
            times = {option: seconds(best | {role: option}) for option in ranked[role]}
            ranked[role] = sorted(times, key=times.__getitem__)[:10]
            best[role] = ranked[role][0]
            if last:
                shown = (f"{'/'.join(map(str, dataclasses.astuple(o)))} {times[o] * 1e6:.0f}" for o in ranked[role][:8])
                print(f"  {role:9}", "  ".join(shown), flush=True)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for job in sys.argv[1:]:
        search(job)

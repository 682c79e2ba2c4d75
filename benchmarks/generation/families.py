"""The speed of one shape beside its limit, after a tuning that starts from empty caches."""

import os
import tempfile
from pathlib import Path
from typing import Any

from limits import SPAWN, USUAL, run_alone, show
from shapes import spec_of

import hotlap
from hotlap.bench.measure import Bench
from hotlap.bench.spec import Lengths, Scenario
from hotlap.bench.workloads import LENGTHS, workload

SHORTER = {"gpt2": Lengths(128, 512)}  # It has 1,024 positions.


def family(shape: str, load: str = "") -> None:
    """`load` is lengths like 128,1024, or a workload's name."""
    with tempfile.TemporaryDirectory() as caches:
        run_alone(SPAWN.Process(target=_measure, args=(shape, load, caches)))


def _measure(shape: str, load: str, caches: str) -> None:
    os.environ |= dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "HOTLAP_CACHE_DIR"], caches)
    if load in LENGTHS:
        scenario = Scenario("aot", "static", [workload(load)], 64, 1, 0)
    else:
        lengths = Lengths(*map(int, load.split(","))) if load else SHORTER.get(Path(shape).name, USUAL)
        scenario = Scenario("aot", "static", [lengths], 1, 3, 1)
    bench = Bench(spec_of(shape), scenario)
    _show_candidates(hotlap.report(bench.model).to_dict())
    show(shape, bench)
    report = hotlap.report(bench.model).to_dict()
    for remark in (*report["notes"], *report["fallback_reasons"]):
        print(f"  {remark}")


def _show_candidates(report: dict[str, Any]) -> None:
    for graph in report["graphs"]:
        for one in graph["candidates"]:
            facts = [one["status"]]
            if one["seconds"]:
                facts.append(f"{one['seconds'] * 1e3:.3f} ms")
            if one["error"] is not None:
                facts.append(f"error {one['error']:.2g} of {one['allowed_error']:.2g}")
            if one["build_seconds"]:
                facts.append(f"built and verified in {one['build_seconds']:.1f} s")
            if one["reason"]:
                facts.append(one["reason"])
            print(f"  {graph['name']}, {one['backend']}: {', '.join(facts)}", flush=True)

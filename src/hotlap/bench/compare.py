"""Runs several scenarios, each in a process of its own, so that none inherits another's memory or compiled code."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hotlap.bench.results import Results
from hotlap.bench.spec import ModelSpec, Scenario


def compare(spec: ModelSpec, scenarios: Sequence[Scenario], output: Path) -> tuple[Results, list[str]]:
    """Return the results, which `output` holds after each scenario, and a line for each scenario that failed."""
    results, failures = Results({}, []), []
    with tempfile.TemporaryDirectory(prefix="hotlap-") as folder:
        for index, scenario in enumerate(scenarios):
            part = Path(folder) / f"{index}.json"
            code = subprocess.run(_command(spec, scenario, part), stdout=subprocess.DEVNULL, check=False).returncode
            if code:
                how = f"was killed by signal {-code}" if code < 0 else "failed, for the cause shown above"
                failures.append(f"{scenario.name} {scenario.cache} {how}")
            if part.exists():
                found = Results.read(part)
                results = Results(results.environment or found.environment, results.rows + found.rows)
                results.write(output)
    return results, failures


def _command(spec: ModelSpec, scenario: Scenario, output: Path) -> list[str]:
    options = {
        "model_id": spec.model_id,
        "device": spec.device,
        "dtype": spec.dtype,
        "adapter": spec.adapter,
        "scenario": scenario.name,
        "cache": scenario.cache,
        "sequence_lengths": " ".join(map(str, scenario.lengths)),
        "batch_size": scenario.batch_size,
        "iterations": scenario.iterations,
        "warmup_iters": scenario.warmup_iters,
        "backends": ",".join(scenario.backends) if scenario.backends else None,
        "output": output,
    }
    words = [f"--{name}={value}" for name, value in options.items() if value is not None]
    # -P keeps a user's files in the current folder from standing in for modules.
    return [sys.executable, "-P", "-m", "hotlap", "benchmark", *words, *["--random_weights"] * spec.random_weights]

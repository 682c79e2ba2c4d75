"""Checks a command's input against the model's config, before anything is loaded or waited for."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hotlap.bench.spec import Lengths, ModelSpec, Scenario, Workload
from hotlap.bench.workloads import padded_length, request_lengths
from hotlap.errors import HotlapError


class Checked(NamedTuple):
    config: Any
    scenario: Scenario  # with the mean length of its prompts, if it has any
    prompts: list[list[int]] | None


def check_model(spec: ModelSpec, backends: Sequence[str] | None, lengths: Sequence[Lengths] = ()) -> Any:
    """Return the model's config."""
    from hotlap.bench.loading import load_config
    from hotlap.llm.backends import step_backends

    step_backends(backends)
    return load_config(spec, lengths)


def checked(spec: ModelSpec, scenario: Scenario) -> Checked:
    from hotlap.bench.loading import tokenize

    pairs = [load for load in scenario.lengths if isinstance(load, Lengths)]
    config = check_model(spec, scenario.backends, () if scenario.prompts else pairs)
    if not scenario.prompts:
        _check_workloads(spec, config, scenario)
        return Checked(config, scenario, None)
    (load,) = scenario.lengths
    prompts = tokenize(spec, config, scenario.prompts, load.osl)
    load = load._replace(isl=round(statistics.mean(map(len, prompts))))
    return Checked(config, replace(scenario, lengths=[load]), prompts)


def _check_workloads(spec: ModelSpec, config: Any, scenario: Scenario) -> None:
    from hotlap.hf.compat import positions_of

    positions = positions_of(config)
    for load in scenario.lengths:
        if isinstance(load, Workload) and (needed := padded_length(request_lengths(load, None))) > positions:
            raise HotlapError(
                f'--workload {load} needs {needed} positions, but "{spec.model_id}" has {positions}: '
                "choose another workload or model"
            )

"""Checks a command's input against the model's config, before anything is loaded or waited for."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hotlap.bench.images import ImageTurn, read_image
from hotlap.bench.spec import Lengths, ModelSpec, Scenario, Workload
from hotlap.bench.workloads import padded_length, request_lengths
from hotlap.errors import HotlapError


class Checked(NamedTuple):
    config: Any
    scenario: Scenario  # with the mean length of its prompts, if it has any
    prompts: list[list[int]] | None
    image: ImageTurn | None = None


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
    if scenario.image is not None:
        image = checked_image(spec, config, Path(scenario.image), "Describe this.", max(map(sum, pairs)))
        return Checked(config, scenario, None, image)
    if not scenario.prompts:
        _check_workloads(spec, config, scenario)
        return Checked(config, scenario, None)
    (load,) = scenario.lengths
    prompts = tokenize(spec, config, scenario.prompts, load.osl)
    load = load._replace(isl=round(statistics.mean(map(len, prompts))))
    return Checked(config, replace(scenario, lengths=[load]), prompts)


def checked_image(spec: ModelSpec, config: Any, path: Path, text: str, further_tokens: int) -> ImageTurn:
    from hotlap.bench.loading import load_processor, takes_images
    from hotlap.hf.compat import positions_of

    if not takes_images(config):
        raise HotlapError(f'"{spec.model_id}" takes only text: leave --image out, or give a vision-language model')
    prompt = ImageTurn(load_processor(spec), read_image(path), text)
    if (needed := prompt.length + further_tokens) > (positions := positions_of(config)):
        raise HotlapError(
            f'with --image "{path}" the call needs {needed} positions, but "{spec.model_id}" has {positions}: '
            "give a smaller image, or less text"
        )
    return prompt


def _check_workloads(spec: ModelSpec, config: Any, scenario: Scenario) -> None:
    from hotlap.hf.compat import positions_of

    positions = positions_of(config)
    for load in scenario.lengths:
        if isinstance(load, Workload) and (needed := padded_length(request_lengths(load, None))) > positions:
            raise HotlapError(
                f'--workload {load} needs {needed} positions, but "{spec.model_id}" has {positions}: '
                "choose another workload or model"
            )

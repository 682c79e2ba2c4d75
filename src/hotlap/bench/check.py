"""Checks a command's input against the model's config, before anything is loaded or waited for."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hotlap.bench.spec import Lengths, ModelSpec, Scenario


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

    config = check_model(spec, scenario.backends, () if scenario.prompts else scenario.lengths)
    if not scenario.prompts:
        return Checked(config, scenario, None)
    new_tokens = scenario.lengths[0].osl
    prompts = tokenize(spec, config, scenario.prompts, new_tokens)
    lengths = Lengths(round(statistics.mean(map(len, prompts))), new_tokens)
    return Checked(config, replace(scenario, lengths=[lengths]), prompts)

"""Checks a command's input against the model's config, before anything is loaded or waited for."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from hotlap.bench.spec import Lengths, ModelSpec, Scenario


def check_model(spec: ModelSpec, backends: Sequence[str] | None, lengths: Sequence[Lengths] = ()) -> None:
    from hotlap.bench.loading import load_config
    from hotlap.llm.backends import step_backends

    step_backends(backends)
    load_config(spec, lengths)


def checked(spec: ModelSpec, scenario: Scenario) -> Scenario:
    """Return the scenario, with the mean length of its prompts if it has any."""
    from hotlap.bench.loading import load_config, tokenize

    check_model(spec, scenario.backends, () if scenario.prompts else scenario.lengths)
    if not scenario.prompts:
        return scenario
    new_tokens = scenario.lengths[0].osl
    mean = statistics.mean(map(len, tokenize(spec, load_config(spec), scenario.prompts, new_tokens)))
    return replace(scenario, lengths=[Lengths(round(mean), new_tokens)])

"""Searches the fused step's launch settings on the user's own card, and keeps them for the next process."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import torch
import triton

from hotlap.backends.capture import capture
from hotlap.kernels.search import compile_all, fastest
from hotlap.kernels.settings import Options, Settings
from hotlap.llm.fused import FusedStep
from hotlap.llm.mode import inference
from hotlap.llm.state import Layout, State
from hotlap.tuning.memo import Memo
from hotlap.tuning.timing import clock, synchronize

log = logging.getLogger("hotlap")

LAYERS = 8  # enough to be far larger than the card's cache
CONTEXT = 640
SMALLEST_LAYER = 2**22  # weights; below this the launches take a step's time, whatever the settings


def recall_settings(step: FusedStep, layout: Layout) -> None:
    keys = _meta_keys(layout)
    for batch, stored in _memo(step, layout).read().items():
        if not batch.isdecimal() or int(batch) < 1 or not isinstance(stored, dict):
            continue
        options = step.options(int(batch), keys)
        found = {role: one for role in options for one in options[role] if _plain(one) == stored.get(role)}
        if found.keys() == options.keys():
            step.searched[int(batch)] = found


def search_settings(step: FusedStep, layout: Layout, batch_sizes: Sequence[int]) -> None:
    block = step.weights.blocks[0]
    if sum(part.weight.numel() for part in (*block.qkv, *block.gate_up)) < SMALLEST_LAYER:
        return
    options = {batch: step.options(batch, _meta_keys(layout)) for batch in batch_sizes if batch not in step.searched}
    if not options:
        return
    log.info("searching the kernels' settings for this card")
    compile_options(step, layout, options)
    memo = _memo(step, layout)
    for batch in options:
        seconds = functools.partial(step_seconds, *shortened(step, layout, batch, LAYERS))
        step.searched[batch] = fastest(options[batch], seconds)
        memo.write(memo.read() | {str(batch): {role: _plain(one) for role, one in step.searched[batch].items()}})


def compile_options(step: FusedStep, layout: Layout, options: dict[int, Options]) -> None:
    def launch(sample: FusedStep, state: State, settings: Settings) -> None:
        with inference(layout.device):
            sample.launch(state, settings)

    launches = [(functools.partial(launch, *shortened(step, layout, batch, 1)), options[batch]) for batch in options]
    synchronize(layout.device)  # The threads may be on another stream.
    compile_all(launches)
    synchronize(layout.device)


def shortened(
    step: FusedStep, layout: Layout, batch: int, layers: int, context: int = CONTEXT
) -> tuple[FusedStep, State]:
    """The step's first layers, and a state in which they all share one cache of random entries."""
    weights = dataclasses.replace(step.weights, blocks=step.weights.blocks[:layers])
    state = State(dataclasses.replace(layout, layers=layout.layers[:1]), batch, context + 1)
    generator = torch.Generator(layout.device).manual_seed(0)
    state.keys = [state.keys[0].normal_(generator=generator)] * len(weights.blocks)
    state.values = [state.values[0].normal_(generator=generator)] * len(weights.blocks)
    state.frequencies = torch.ones(weights.rotary_pairs, device=layout.device, dtype=torch.float32)
    state.seek(context)
    return FusedStep(weights, step.card), state


def step_seconds(step: FusedStep, state: State, settings: Settings) -> float:
    replay = capture(lambda: step.launch(state, settings), share_with=step.first)
    step.first = step.first or replay
    return min(clock(replay, state.slot.device, 3) for _ in range(4))


def _memo(step: FusedStep, layout: Layout) -> Memo:
    block = step.weights.blocks[0]
    parts = [*block.qkv, *block.out, *block.gate_up, *block.down, *step.weights.head]
    shapes = [(part.weight.shape, part.weight.dtype) for part in parts]
    return Memo("kernels", step.card, triton.__version__, layout.layers[0], layout.dtype, shapes)


def _meta_keys(layout: Layout) -> torch.Tensor:
    heads, size, _, _ = layout.layers[0]
    return torch.empty(1, heads, 1, size, dtype=layout.dtype, device="meta")


def _plain(option: object) -> list[int]:
    return list(vars(option).values())

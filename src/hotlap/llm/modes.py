"""Whether training mode and autocast leave a model's results as they are."""

from typing import Any

import torch
from torch import nn

from hotlap.engine.mode import inference
from hotlap.errors import Unsupported, describe
from hotlap.hf.checkpoints import runnable
from hotlap.hf.forward import Forward
from hotlap.hf.trainers import Marks, unmarked
from hotlap.llm.reference_run import random_prompt

PROMPT_TOKENS = 4
_CURE = "call model.eval(), or set every dropout to 0"


def autocast_problem(model_dtype: torch.dtype, device: torch.device, marks: Marks) -> str | None:
    """The runners compute in the model's own dtype, which has to be at least as good."""
    own = [torch.get_autocast_dtype(device.type)] if torch.is_autocast_enabled(device.type) else []
    for dtype in own + marks.autocasts:
        if model_dtype not in (dtype, torch.float32, torch.float64):
            return f"autocast to {dtype} is on for a {model_dtype} model: give both the same dtype"
    return None


def dropout_problem(model: nn.Module, within: str = "") -> str | None:
    """It names the first rate of each kind whose path has `within` in it, and does not run the model."""
    firsts: dict[str, str] = {}
    for path, layer in model.named_modules():
        for name, value in vars(layer).items():
            is_rate = "dropout" in name or "jitter" in name or (name == "p" and isinstance(layer, nn.Dropout))
            if layer.training and is_rate and isinstance(value, float) and value > 0 and within in path:
                kind = "lora_dropout" if ".lora_dropout." in path else f"{path.rpartition('.')[2]}.{name}"
                firsts.setdefault(kind, f"{path}.{name}={value}")
    return f"in training mode dropout is active, with {' and '.join(firsts.values())}: {_CURE}" if firsts else None


def check_adapters_dropout(model: nn.Module) -> None:
    """For rows that choose their adapters. `training_problem` has tried only the active one."""
    if problem := dropout_problem(model, ".lora_dropout."):
        raise Unsupported(problem)


def training_problem(model: Any) -> str | None:
    """It runs the model in both modes, since any code may ask which one it is in."""
    model = runnable(model)
    ids = random_prompt(model, PROMPT_TOKENS, [0])["input_ids"]
    devices = [model.device] if model.device.type == "cuda" else []

    def logits() -> torch.Tensor:
        return Forward(model).span(ids, 0, ids.new_zeros(1), False, None)

    def random_states() -> list[torch.Tensor]:
        return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, devices)]

    with unmarked(model) as marks, inference(model.device), torch.random.fork_rng(devices):
        want, before = logits(), random_states()
        for layer in marks.training:
            layer.training = True
        try:
            got = logits()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"the model fails in training mode ({describe(error)}): call model.eval()"
        is_random = not all(map(torch.equal, before, random_states()))
    if is_random:
        return dropout_problem(model) or f"in training mode the model draws random numbers: {_CURE}"
    # Sums by atomic adds may differ from run to run.
    if not torch.allclose(got, want, rtol=0, atol=torch.finfo(got.dtype).eps * float(want.abs().max())):
        return "in training mode the model computes something else: call model.eval()"
    return None

"""Whether a call with images may take the fast path. The first one is verified, on its own images."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from hotlap.engine.mode import inference
from hotlap.errors import Unsupported, describe
from hotlap.hf import compat
from hotlap.hf.experts import with_experts_by
from hotlap.hf.images import ImagePrompt, Prefilled, can_serve_images
from hotlap.hf.options import Prompt
from hotlap.hf.trainers import unmarked
from hotlap.llm.late_checks import STEPS, LateChecks, problem_of, unless_out_of_memory
from hotlap.llm.mixture_check import ReferenceRuns
from hotlap.llm.plan import Plan
from hotlap.llm.reference_run import DECODE, ReferenceRun, random_prompt
from hotlap.tuning.reference import reference_dtype, upcast

NAME = "decoding after images"


def check_images(plan: Plan, checks: LateChecks, example: Callable[[], tuple[Prompt, ImagePrompt]]) -> None:
    """Raise `Unsupported` if they need the stock code. `example` is asked for one of the call's prompts."""
    parts, model = plan.parts, plan.parts.model
    if not can_serve_images(model):
        raise Unsupported(f"images are not served for the model type {model.config.model_type}")
    if parts.cache != "static":
        raise Unsupported('the call has images, which needs tuning with cache="static"')
    if plan.marks and plan.marks.training:
        raise Unsupported("the call has images, and the model is in training mode: call model.eval()")
    if checks.adapters:
        raise Unsupported("the call has images, and chooses adapters by row: make one adapter the active one")
    if compat.long_rope_switch(model.config):
        raise Unsupported("the call has images, and the model has a long rope")
    if NAME not in checks.problems:
        with unless_out_of_memory(), inference(model.device, keep_autocast=True):
            prompt, images = example()
            prefilled = images.prefill()  # What it raises for bad images is the caller's to see.
            if prefilled.logits.isnan().any():  # They would equal any runner's, and so verify nothing.
                raise Unsupported("the stock model's logits hold NaN for these images")
            checks.problems[NAME] = _verified(checks, replace(prompt, own_prefill=lambda: prefilled), images, prefilled)
    if problem := checks.problems[NAME]:
        raise Unsupported(f"{NAME} failed its verification ({problem})")


def _verified(checks: LateChecks, prompt: Prompt, images: ImagePrompt, prefilled: Prefilled) -> str | None:
    parts = checks.parts
    runs = ReferenceRuns(parts, functools.partial(_continued, parts.for_decode.model, prompt, images, prefilled))
    runs.expected = runs.stock  # A quantised twin has made the steps already.
    try:
        with unmarked(parts.model), inference(parts.model.device):
            return problem_of(checks.runners, runs, DECODE)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return describe(error)
    finally:
        parts.executor.end_call(free_cache=True)


def _continued(model: Any, prompt: Prompt, images: ImagePrompt, prefilled: Prefilled, seed: int) -> ReferenceRun:
    """Stock's loop on random tokens. Both precisions start from one cache, so the prompt's rounding hides no bug."""
    tokens = random_prompt(model, STEPS, [0] * len(images.ids), seed)["input_ids"]

    def logits(reader: Any) -> torch.Tensor:
        cache = copy.deepcopy(prefilled.cache)
        compat.widen_states(cache, model.dtype)
        steps = compat.decode(reader, images.ids, tokens[:, :-1], images.with_cache(cache))
        return torch.stack([prefilled.logits, *steps], 1)

    reference = None
    if (dtype := reference_dtype(model.dtype, model.device)) is not None:
        wide = with_experts_by(model, "eager")
        with upcast(wide, dtype):
            reference = logits(wide)
    return ReferenceRun(prompt, tokens, logits(model), reference)

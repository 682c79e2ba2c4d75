"""Reads a `generate` call, and raises `Unsupported` for whatever the engine does not do exactly as stock does."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import MaxLengthCriteria, StoppingCriteriaList, StopStringCriteria

from hotlap.engine.sequence import Sequence
from hotlap.errors import HotlapError, Unsupported
from hotlap.hf import compat
from hotlap.hf.caches import is_plain
from hotlap.hf.drafts import screen_drafts
from hotlap.hf.images import (
    IMAGE_INPUTS,
    PIXELS,
    Prefilled,
    can_serve_images,
    hand_over,
    has_images,
    may_pass_table,
    next_positions,
)

CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_OWN_ARGUMENTS = ("inputs", "generation_config", "streamer", "tokenizer", "assistant_model", *CALLBACKS)
# `generate` does not pass the labels on.
_MODEL_ARGUMENTS = ("input_ids", "inputs_embeds", "attention_mask", "labels", *compat.CACHE_NAMES)
_NEED_A_CACHE = ("return_dict_in_generate", "cache_implementation", "cache_config", "guidance_scale")
_STOCK_ONLY = ("output_attentions", "output_hidden_states", "token_healing", "prefill_chunk_size", "is_assistant")


class UnknownToken(HotlapError, IndexError):
    """Also an `IndexError`, which is what the stock model raises on a CPU."""


@dataclass(frozen=True)
class Prompt:
    """A rectangle that is padded on the left."""

    inputs: torch.Tensor  # ids [batch, n] or embeddings [batch, n, size], after those that `past` holds
    pads: tuple[int, ...]  # per row
    new_tokens: int  # at most
    past: Any = None  # a caller's cache
    masked: tuple[int, ...] = ()  # per row, padding that is computed all the same
    adapters: tuple[int, ...] = ()  # per row, if they are mixed
    own_prefill: Callable[[], Prefilled] | None = None  # the model's own code, for all that precedes the new tokens

    @property
    def start(self) -> int:
        return 0 if self.past is None else int(self.past.get_seq_length())

    @property
    def end(self) -> int:
        return self.start + self.inputs.shape[1]

    def with_padding_kept(self) -> "Prompt":
        """For a model whose results the padding changes."""
        return replace(self, pads=(0,) * len(self.pads), masked=self.pads)

    def sequences(self) -> list[Sequence]:
        """Its rows without their padding. Tokens that the engine need not know, it gets as zeros."""
        start = self.start
        has_ids = self.inputs.dim() == 2
        ids = (
            self.inputs.cpu().int() if has_ids else torch.zeros(self.inputs.shape[:2], dtype=torch.int32, device="cpu")
        )
        rows = []
        for index, (tokens, pad) in enumerate(zip(nn.functional.pad(ids, (start, 0)).numpy(), self.pads, strict=True)):
            row = Sequence.of(index, tokens[pad:].tobytes(), self.new_tokens)
            row.num_masked = self.masked[index] if self.masked else 0
            row.adapter = self.adapters[index] if self.adapters else 0
            row.shares_prefix = has_ids and not start and not row.num_masked
            if not has_ids:
                row.embeds = nn.functional.pad(self.inputs[index], (0, 0, start, 0))[pad:]
            rows.append(row)
        if self.own_prefill:
            hand_over(rows, self.pads, self.own_prefill)
        return rows


def screen(defaults: compat.Defaults, arguments: dict[str, Any]) -> tuple[Callable[..., Any], bool]:
    """Check the options before `generate` starts. Return it with all arguments but our loop, and their `use_cache`."""
    options = {name: value for name, value in arguments.items() if name not in _OWN_ARGUMENTS}
    if options.get("synced_gpus") is False:
        del options["synced_gpus"]
    config, others = defaults.resolve(arguments.get("generation_config"), options)
    mode = config.get_generation_mode(arguments.get("assistant_model")).value
    if mode == "assisted_generation":
        screen_drafts(defaults.model, config, arguments)
    elif mode not in ("greedy_search", "sample"):
        raise Unsupported(f"the call asks for {mode.replace('_', ' ')}")
    asked = [name for name in _STOCK_ONLY if getattr(config, name, None)]
    asked += _other_inputs(defaults.model, others)
    if config.cache_implementation not in (None, "dynamic", "static"):
        asked.append(f"cache_implementation={config.cache_implementation!r}")
    if asked:
        raise Unsupported(f"the call passes {asked[0]}")
    if (past := compat.cache_in(arguments)) is not None and not is_plain(past):
        raise Unsupported(f"the call passes a {type(past).__name__} that is not a plain dynamic cache")
    if past is not None and not config.use_cache:
        raise Unsupported("the call passes a cache with use_cache=False")

    # With a loop of ours, `generate` would drop the streamer and the tokenizer that stop strings need.
    forwarded = {name: value for name, value in arguments.items() if name not in ("streamer", "tokenizer")}
    if config.stop_strings is not None and arguments.get("tokenizer") is not None:
        stop = StopStringCriteria(arguments["tokenizer"], config.stop_strings)
        theirs = arguments.get("stopping_criteria") or []
        replaced = any(type(criterion) is StopStringCriteria for criterion in theirs)
        forwarded["stopping_criteria"] = StoppingCriteriaList(theirs if replaced else [stop, *theirs])
        forwarded["stop_strings"] = None
    is_text = others.keys() <= {"input_ids", "attention_mask"}
    needs_cache = mode == "assisted_generation" or any(getattr(config, name) for name in _NEED_A_CACHE)
    forwarded = defaults.in_a_config(forwarded, without_cache=is_text and not needs_cache)  # No one would see it.
    return functools.partial(type(defaults.model).generate, defaults.model, **forwarded), config.use_cache


def _other_inputs(model: Any, inputs: dict[str, Any]) -> list[str]:
    names = [name for name, value in inputs.items() if value is not None and name not in _MODEL_ARGUMENTS]
    if can_serve_images(model):
        return [name for name in names if name not in IMAGE_INPUTS]
    if set(names) & set(PIXELS):
        raise Unsupported(f"images are not served for the model type {model.config.model_type}")
    return names


def read_prompt(model: Any, ids: torch.Tensor, prepared: dict[str, Any], given_mask: Any, max_length: int) -> Prompt:
    """From the arguments that `generate` has prepared for its loop."""
    embeddings, mask, past = prepared.get("inputs_embeds"), prepared.get("attention_mask"), compat.cache_in(prepared)
    inputs = ids if embeddings is None else embeddings
    if inputs.device != model.device or ids.device != model.device:
        raise Unsupported("the inputs are not on the model's device")
    if ids.dim() != 2 or ids.is_floating_point() or inputs.shape[1] == 0 or max_length <= ids.shape[1]:
        raise Unsupported("the prompt is empty or malformed, or leaves no room for a new token")
    if mask is None:  # `generate` drops a mask of ones, but its length tells where the prompt starts.
        mask = torch.ones(len(inputs), (inputs if given_mask is None else given_mask).shape[1], device="cpu")
    pads = _left_padding(mask.cpu())

    held = 0 if past is None else int(past.get_seq_length())
    if mask.shape == inputs.shape[:2]:
        inputs = inputs[:, held:]
    elif mask.shape != (len(inputs), held + inputs.shape[1]) or embeddings is not None:
        raise Unsupported("the attention mask has another shape than the prompt")
    layers = compat.storing_layers(past) if held else []
    if held and (not inputs.shape[1] or any(one.keys is None or len(one.keys) != len(inputs) for one in layers)):
        raise Unsupported("the cache that was passed does not hold the start of this prompt")
    return Prompt(inputs, pads, max_length - ids.shape[1], past if held else None)


def follows_images(prompt: Prompt, arguments: dict[str, Any], prepared: dict[str, Any]) -> bool:
    """Whether it has images, or those of an earlier turn have moved its positions."""
    if has_images(arguments):
        return True
    return bool(prompt.start) and next_positions(prepared) not in (None, [prompt.end - pad for pad in prompt.pads])


def _left_padding(mask: torch.Tensor) -> tuple[int, ...]:
    if (mask == 1).all():
        return (0,) * len(mask)
    counts = (mask == 0).sum(1)
    if not (mask == (torch.arange(mask.shape[1], device="cpu") >= counts[:, None])).all() or not mask[:, -1].all():
        raise Unsupported("the batch is not padded on the left only")
    return tuple(counts.tolist())


def check_tokens(model: Any, arguments: dict[str, Any]) -> None:
    """On a GPU, looking up an unknown token would end the CUDA context."""
    ids = arguments.get("input_ids") if arguments.get("inputs") is None else arguments["inputs"]
    table = model.get_input_embeddings()
    if not isinstance(table, nn.Embedding) or may_pass_table(model, table.num_embeddings):
        return
    if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or not ids.numel():
        return
    low, high = torch.stack(ids.aminmax()).tolist()
    if low < 0 or high >= table.num_embeddings:
        raise UnknownToken(
            f"token id {low if low < 0 else high} is outside the model's vocabulary of {table.num_embeddings}: "
            "use the model's own tokenizer, or call resize_token_embeddings"
        )


def length_limit(criteria: Any) -> int:
    limits = [criterion.max_length for criterion in criteria if type(criterion) is MaxLengthCriteria]
    if not limits:
        raise Unsupported("the call has no length limit")
    return int(min(limits))


def read_rope_switch(model: Any, prompt: Prompt) -> int | None:
    """The length past which the call's rows must be computed again, if it may get there."""
    switch = compat.long_rope_switch(model.config)
    if switch is None:
        return None
    last_short = switch + min(prompt.pads)
    if (prompt.start or prompt.end) > last_short or prompt.end + prompt.new_tokens - 1 <= last_short:
        return None
    if prompt.start or prompt.inputs.dim() != 2 or not compat.restarts_at_switch(model.config):
        raise Unsupported("the call may reach the long-rope switch, which is served only for Phi, from token ids")
    return switch

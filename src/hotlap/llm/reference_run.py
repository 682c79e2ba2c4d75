"""Runs the untouched model: to record its graphs, and for the outputs that candidates are held to."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import nn
from transformers import DynamicCache

from hotlap.engine.batch import MAX_TOKENS
from hotlap.engine.engine import Engine
from hotlap.engine.lockstep import Lockstep
from hotlap.engine.runner import Runners
from hotlap.engine.sampler import Draw, Sampler
from hotlap.engine.sequence import Sequence as TokenSequence
from hotlap.engine.speculation import Drafter, Drafts
from hotlap.errors import Unsupported
from hotlap.graphs.graph import Graph
from hotlap.graphs.record import recording
from hotlap.hf import compat
from hotlap.hf.adapters import using_adapters
from hotlap.hf.checkpoints import runnable
from hotlap.hf.experts import with_experts_by
from hotlap.hf.forward import Forward
from hotlap.hf.images import keeping_rope_deltas
from hotlap.hf.options import Prompt
from hotlap.tuning.reference import detached, reference_dtype, upcast
from hotlap.tuning.verify import Expectation, relative_error

# Overrides whatever the model's own generation config asks for.
GREEDY = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": None, "stop_strings": None,
    "max_time": None, "exponential_decay_length_penalty": None,
    "prompt_lookup_num_tokens": None, "max_length": None,
}  # fmt: skip
PREFILL, DECODE = slice(0, 1), slice(1, None)  # a reference run's steps


def random_prompt(model: Any, length: int, pads: Sequence[int], seed: int = 0) -> dict[str, torch.Tensor]:
    """It leaves the global random state alone."""
    generator = torch.Generator().manual_seed(seed)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary, (len(pads), length), generator=generator, device="cpu")
    mask = torch.arange(length, device="cpu") >= torch.tensor(pads, device="cpu")[:, None]
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def _generate(model: Any, prompt: dict[str, torch.Tensor], new_tokens: int, **options: Any) -> Any:
    options |= GREEDY | {"eos_token_id": None, "pad_token_id": 0, "disable_compile": True}
    with keeping_rope_deltas(model):
        return type(model).generate(model, **prompt, max_new_tokens=new_tokens, **options)


def phase_of(arguments: dict[str, Any]) -> str:
    # A reused static cache already holds tensors at prefill, and a prompt can be one token long, so only the
    # position at which the call starts tells the phase.
    if (positions := arguments.get("cache_position")) is not None:
        return "decode" if int(positions[0]) else "prefill"
    cache = compat.cache_in(arguments)
    return "decode" if cache is not None and int(cache.get_seq_length()) else "prefill"


def record_graphs(model: Any, cache: str, batch_sizes: Sequence[int]) -> list[Graph]:
    model = runnable(model)
    options = {"use_cache": cache != "no_cache", "cache_implementation": None if cache == "no_cache" else cache}
    with recording(model, phase_of) as graphs:
        for index, batch in enumerate([*batch_sizes] * (2 if len(batch_sizes) == 1 else 1)):
            compat.forget_static_cache_length(model)
            length = 5 + index
            new_tokens = min(20 if options["use_cache"] else 2, compat.positions_of(model.config) - length)
            _generate(model, random_prompt(model, length, [0] * batch), new_tokens, **options)
    compat.forget_static_cache_length(model)
    return graphs


def ignores_padding(model: Any) -> bool:
    """Whether padding on the left leaves its results as they are. One that counts positions by itself may not."""
    forward = Forward(runnable(model))
    if forward.takes_positions:
        return not compat.reads_cache_length(model.config)
    ids = random_prompt(model, 7, [0])["input_ids"]
    none, three = ids.new_zeros(1), ids.new_full((1,), 3)
    plain = forward.span(ids[:, 3:], 0, none, False, None)
    padded = forward.span(ids, 0, three, True, None)
    # The engine may also pad a row only after its prompt has been read.
    cache, padded_cache = DynamicCache(config=model.config), DynamicCache(config=model.config)
    forward.span(ids[:, 3:-1], 0, none, False, cache)
    for index, layer in enumerate(compat.storing_layers(cache)):
        padded_cache.update(*(nn.functional.pad(one, (0, 0, 3, 0)) for one in (layer.keys, layer.values)), index)
    padded_later = forward.span(ids[:, -1:], 6, three, True, padded_cache)
    allowed = 1e-4 if reference_dtype(model.dtype, model.device) is None else 0.03
    return relative_error([padded, padded_later], [plain, plain]) < allowed


@contextlib.contextmanager
def _in_precision(model: Any, dtype: torch.dtype | None) -> Iterator[nn.Module]:
    """Experts run in their plain loop: `batched_mm` copies them for each token, and `grouped_mm` lacks float64."""
    twin = with_experts_by(model, "eager") if dtype else detached(model)
    with upcast(twin, dtype) if dtype else contextlib.nullcontext():
        yield twin


class MakesEngines(Protocol):
    may_pad: bool

    def engine(self, runners: Runners, sampler: Sampler, drafter: Drafter | None = None, **policy: Any) -> Engine: ...


class Forced(Lockstep, Drafter):
    """Feeds the given tokens [batch, steps] whatever the logits, which it keeps. As a drafter it is always right."""

    def __init__(self, rows: list[TokenSequence], tokens: torch.Tensor) -> None:
        super().__init__(rows)
        self.tokens = tokens.int()
        self.logits: list[torch.Tensor] = []

    def draw(self, logits: torch.Tensor) -> Draw:
        self.logits.append(logits.to(torch.float32, copy=True))
        return Draw(self.rows, self.tokens[:, len(self.logits) - 1].contiguous())

    def propose(self, sequences: list[TokenSequence], rooms: list[int], together: bool) -> Drafts:
        return Drafts([tuple(row[: min(rooms)]) for row in self.tokens[:, len(self.logits) :].tolist()])


def forced(
    parts: MakesEngines, runners: Runners, prompt: Prompt, tokens: torch.Tensor, as_drafts: bool = False, **policy: Any
) -> tuple[Engine, Forced]:
    prompt = prompt if parts.may_pad else prompt.with_padding_kept()
    rows = replace(prompt, new_tokens=tokens.shape[1]).sequences()
    sampler = Forced(rows, tokens)
    engine = parts.engine(runners, sampler, sampler if as_drafts else None, lockstep=True, **policy)
    for row in rows:
        engine.add(row)
    return engine, sampler


@dataclass(frozen=True)
class ReferenceRun:
    """A prompt, the tokens with which the stock model continued it, and its logits before each of them."""

    prompt: Prompt
    tokens: torch.Tensor  # [batch, steps]
    logits: torch.Tensor  # [batch, steps, vocabulary]
    reference: torch.Tensor | None  # the same logits in higher precision
    adapter_names: tuple[str, ...] = ()  # for each row, if they are mixed

    @classmethod
    def take(
        cls,
        model: Any,
        length: int,
        pads: Sequence[int],
        steps: int,
        seed: int = 0,
        use_cache: bool = True,
        adapters: Sequence[str] = (),
    ) -> "ReferenceRun":
        """The rows take the `adapters` in turn."""
        model = runnable(model)
        if adapters:
            choices = tuple(row % len(adapters) for row in range(len(pads)))
            names = tuple(adapters[choice] for choice in choices)
            with using_adapters(model, names):
                run = cls.take(model, length, pads, steps, seed, use_cache)
            return replace(run, prompt=replace(run.prompt, adapters=choices), adapter_names=names)
        inputs = random_prompt(model, length, pads, seed)
        options = {"return_dict_in_generate": True, "output_logits": True, "cache_implementation": None}
        out = _generate(model, inputs, steps, use_cache=use_cache, **options)
        ids, logits = out.sequences, torch.stack(out.logits, 1)
        del out  # It holds the cache.
        if logits.isnan().any():
            raise Unsupported("the stock model's logits hold NaN, so nothing can be verified against them")
        reference = None
        if (dtype := reference_dtype(model.dtype, model.device)) is not None:
            with _in_precision(model, dtype) as wide, torch.no_grad():
                left = torch.tensor(pads, device=model.device)
                reference = Forward(wide).span(ids[:, :-1], 0, left, any(pads), None, keep=steps)
        return cls(Prompt(inputs["input_ids"], tuple(pads), steps), ids[:, length:], logits, reference)

    def continued_by(self, model: Any, twin: Any) -> "ReferenceRun":
        """The logits for the same tokens, where `model` reads the prompt and `twin` everything after it."""
        ids, pads = self.prompt.inputs, torch.tensor(self.prompt.pads, device=model.device)
        pieces = [(model, ids, 0, 1), (twin, self.tokens[:, :-1], ids.shape[1], self.tokens.shape[1] - 1)]

        def logits(dtype: torch.dtype | None) -> torch.Tensor:
            cache, found = DynamicCache(config=model.config), []
            for source, inputs, start, keep in pieces:
                with _in_precision(source, dtype) as reader:
                    found.append(Forward(reader).span(inputs, start, pads, any(self.prompt.pads), cache, keep))
            return torch.cat(found, 1)

        with using_adapters(model, self.adapter_names) if self.adapter_names else contextlib.nullcontext():
            reference = None if self.reference is None else logits(self.reference.dtype)
            return replace(self, logits=logits(None).float(), reference=reference)

    def after(self, steps: int) -> "ReferenceRun":
        """The rest of this run, with its first tokens as part of the prompt."""
        prompt = replace(self.prompt, inputs=torch.cat([self.prompt.inputs, self.tokens[:, :steps]], 1))
        reference = None if self.reference is None else self.reference[:, steps:]
        return ReferenceRun(prompt, self.tokens[:, steps:], self.logits[:, steps:], reference)

    @property
    def best_logits(self) -> torch.Tensor:
        return self.logits if self.reference is None else self.reference

    def expectation(self, steps: slice) -> Expectation:
        if self.reference is None:
            return Expectation.exact(self.logits[:, steps], same_argmax=True)
        return Expectation.like_stock(self.logits[:, steps], self.reference[:, steps])

    def replay(self, parts: MakesEngines, runners: Runners, steps: slice, as_drafts: bool = False) -> torch.Tensor:
        """The runners' logits when they are fed the same tokens. A padded prompt is also cut into chunks."""
        num_tokens = sum(self.prompt.end - pad for pad in self.prompt.pads)
        policy = {"max_tokens": min(MAX_TOKENS, num_tokens // 2 + 1)} if any(self.prompt.pads) else {}
        engine, sampler = forced(parts, runners, self.prompt, self.tokens[:, : steps.stop], as_drafts, **policy)
        engine.run()
        return torch.stack(sampler.logits, 1)[:, steps]

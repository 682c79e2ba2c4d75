"""Runs the untouched model: to record its graphs, and for the outputs that candidates are held to."""

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import DynamicCache

from hotlap.errors import Unsupported
from hotlap.graphs.graph import Graph
from hotlap.graphs.record import recording
from hotlap.llm import compat
from hotlap.llm.decoders import Decoder, Prompt, StaticDecoder
from hotlap.llm.forward import Forward
from hotlap.llm.state import Layout
from hotlap.tuning.reference import detached, reference_dtype, upcast
from hotlap.tuning.verify import Expectation

# Overrides whatever the model's own generation config asks for.
GREEDY = {
    "do_sample": False, "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": None, "stop_strings": None,
    "max_time": None, "exponential_decay_length_penalty": None,
    "prompt_lookup_num_tokens": None, "max_length": None,
}  # fmt: skip
PREFILL, DECODE = slice(0, 1), slice(1, None)  # a transcript's steps


def random_prompt(model: Any, length: int, pads: Sequence[int], seed: int = 0) -> dict[str, torch.Tensor]:
    """It leaves the global random state alone."""
    generator = torch.Generator().manual_seed(seed)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = torch.randint(vocabulary, (len(pads), length), generator=generator, device="cpu")
    mask = torch.arange(length, device="cpu") >= torch.tensor(pads, device="cpu")[:, None]
    return {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}


def _generate(model: Any, prompt: dict[str, torch.Tensor], new_tokens: int, **options: Any) -> Any:
    options |= GREEDY | {"eos_token_id": None, "pad_token_id": 0, "disable_compile": True}
    return type(model).generate(model, **prompt, max_new_tokens=new_tokens, **options)


def phase_of(arguments: dict[str, Any]) -> str:
    # A reused static cache already holds tensors at prefill, and a prompt can be one token long, so only the
    # position at which the call starts tells the phase.
    if (positions := arguments.get("cache_position")) is not None:
        return "decode" if int(positions[0]) else "prefill"
    cache = compat.cache_in(arguments)
    return "decode" if cache is not None and int(cache.get_seq_length()) else "prefill"


def record_graphs(model: Any, cache: str, batch_sizes: Sequence[int]) -> list[Graph]:
    options = {"use_cache": cache != "no_cache", "cache_implementation": None if cache == "no_cache" else cache}
    with recording(model, phase_of) as graphs:
        for index, batch in enumerate([*batch_sizes] * (2 if len(batch_sizes) == 1 else 1)):
            compat.forget_static_cache_length(model)
            length = 5 + index
            new_tokens = min(20 if options["use_cache"] else 2, compat.positions_of(model.config) - length)
            _generate(model, random_prompt(model, length, [0] * batch), new_tokens, **options)
    compat.forget_static_cache_length(model)
    return graphs


def layout_of(model: Any) -> Layout:
    cache = DynamicCache(config=model.config)
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    with torch.no_grad():
        Forward(model).span(ids, 0, ids[:, 0], False, cache)
    layout = Layout.of(cache)
    settings = inspect.signature(type(model.config.get_text_config()).__init__).parameters
    if any(layout.windows) and not {"sliding_window", "attention_chunk_size"} & set(settings):
        raise Unsupported("the config has a sliding window, which this architecture applies only through its cache")
    return layout


@dataclass(frozen=True)
class Transcript:
    """A prompt, the tokens with which the stock model continued it, and its logits before each of them."""

    prompt: Prompt
    tokens: torch.Tensor  # [batch, steps]
    logits: torch.Tensor  # [batch, steps, vocabulary]
    reference: torch.Tensor | None  # the same logits in higher precision

    @classmethod
    def take(cls, model: Any, length: int, pads: Sequence[int], steps: int, seed: int = 0) -> "Transcript":
        inputs = random_prompt(model, length, pads, seed)
        options = {"return_dict_in_generate": True, "output_logits": True, "cache_implementation": None}
        out = _generate(model, inputs, steps, use_cache=True, **options)
        ids, logits = out.sequences, torch.stack(out.logits, 1)
        del out  # It holds the cache.
        reference = None
        if (dtype := reference_dtype(model.dtype, model.device)) is not None:
            with upcast(wide := detached(model), dtype), torch.no_grad():
                left = torch.tensor(pads, device=model.device)
                reference = Forward(wide).span(ids[:, :-1], 0, left, any(pads), None, keep=steps)
        return cls(Prompt(inputs["input_ids"], tuple(pads), steps), ids[:, length:], logits, reference)

    def continued_by(self, model: Any, twin: Any) -> "Transcript":
        """The logits for the same tokens, where `model` reads the prompt and `twin` everything after it."""
        ids, pads = self.prompt.inputs, torch.tensor(self.prompt.pads, device=model.device)
        pieces = [
            (detached(model), ids, 0, 1),
            (detached(twin), self.tokens[:, :-1], ids.shape[1], self.tokens.shape[1] - 1),
        ]

        def logits(dtype: torch.dtype | None) -> torch.Tensor:
            cache, found = DynamicCache(config=model.config), []
            for reader, inputs, start, keep in pieces:
                with upcast(reader, dtype) if dtype else contextlib.nullcontext():
                    found.append(Forward(reader).span(inputs, start, pads, any(self.prompt.pads), cache, keep))
            return torch.cat(found, 1)

        reference = None if self.reference is None else logits(self.reference.dtype)
        return replace(self, logits=logits(None).float(), reference=reference)

    @property
    def best_logits(self) -> torch.Tensor:
        return self.logits if self.reference is None else self.reference

    def expectation(self, steps: slice) -> Expectation:
        if self.reference is None:
            return Expectation.exact(self.logits[:, steps], same_argmax=True)
        return Expectation.like_stock(self.logits[:, steps], self.reference[:, steps])

    def replay(self, decoder: Decoder, steps: slice) -> torch.Tensor:
        """`decoder`'s logits when it is fed the same tokens."""
        logits = [decoder.start(self.prompt).clone()]
        logits += [decoder.advance(tokens).clone() for tokens in self.tokens[:, : steps.stop].T[:-1]]
        return torch.stack(logits, 1)[:, steps]

    def replay_as_span(self, decoder: StaticDecoder, width: int) -> torch.Tensor:
        """A single row's `DECODE` logits, from one step over all of its tokens."""
        decoder.start(self.prompt)
        return decoder.extend(self.tokens[:, :-1], width)[None].clone()

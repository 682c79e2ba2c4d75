"""Reads the requests of `hotlap.generate`, and refuses a bad one before any work starts."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from hotlap.engine.choose import Filters
from hotlap.engine.prompt_lookup import Lookup
from hotlap.engine.request_sampler import SamplingParams
from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.hf import compat
from hotlap.hf.adapters import NO_ADAPTER, adapters_of, check_mixable, is_only_active
from hotlap.hf.image_requests import (
    Images,
    is_multimodal,
    processed_chat,
    take_images,
    text_tokenizer,
    without_batch_axis,
)

USUAL_NEW_TOKENS = 20  # as in generate()
LONG_TEXT = 256  # tokens on which a request's processors are tried
_PROMPTS = ("input_ids", "prompt", "messages")
# The lowest and the highest value of each.
_WHOLE = {
    "max_new_tokens": (1, math.inf), "max_length": (1, math.inf), "min_new_tokens": (0, math.inf),
    "min_length": (0, math.inf), "top_k": (0, math.inf), "no_repeat_ngram_size": (0, math.inf),
    "seed": (-(2**63), 2**64 - 1), "prompt_lookup_num_tokens": (1, math.inf), "max_matching_ngram_size": (1, math.inf),
}  # fmt: skip
_REAL = {
    "temperature": (0, 1e30), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (1e-30, 1e30),
    "typical_p": (0, 1), "epsilon_cutoff": (0, 1), "eta_cutoff": (0, 1), "top_h": (0, 1),
}  # fmt: skip
_FLAGS = ("do_sample", "logprobs", "remove_invalid_values", "renormalize_logits")
# These run as transformers' own processors, one row at a time. Each has a value at which it does nothing.
_PROCESSED = {
    "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "top_h": None, "no_repeat_ngram_size": 0,
    "bad_words_ids": None, "sequence_bias": None, "suppress_tokens": None, "begin_suppress_tokens": None,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "exponential_decay_length_penalty": None,
    "remove_invalid_values": False, "renormalize_logits": False, "watermarking_config": None,
}  # fmt: skip
OPTIONS = frozenset({*_WHOLE, *_REAL, *_FLAGS, *_PROCESSED, "eos_token_id", "adapter"})
# With another value in the model's generation config, generate() would give what no request can.
_NOT_SERVED = {
    "num_beams": 1, "num_return_sequences": 1, "penalty_alpha": 0, "dola_layers": None, "guidance_scale": 1,
    "stop_strings": None, "max_time": None, "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
}  # fmt: skip


@dataclass(frozen=True)
class Request:
    prompt: bytes  # its token ids, as int32
    max_new_tokens: int
    params: SamplingParams
    options: dict[str, Any]  # for stock's generate()
    adapter: str | None = None  # if it is not the active one
    images: Images | None = None

    @property
    def prompt_len(self) -> int:
        return len(self.prompt) // 4


@dataclass(frozen=True)
class Completion:
    """What `hotlap.generate` gives for one request."""

    tokens: list[int]  # the new ids, an EOS included
    finish_reason: str  # "stop" or "length"
    logprobs: list[float] | None = None  # of each token under the model itself, before any penalty or filter
    text: str | None = None


class RequestReader:
    def __init__(
        self, model: Any, defaults: compat.Defaults, tokenizer: Any, options: dict[str, Any], own_config: bool = True
    ) -> None:
        """Without `own_config`, the `options` say everything, and the model's generation config nothing."""
        self.model = model
        self.tokenizer = tokenizer
        self.vocabulary = model.get_input_embeddings().weight.shape[0]
        self.positions = compat.positions_of(model.config)
        self.config = defaults.resolve(None, {})[0]
        for name, neutral in _NOT_SERVED.items():
            if own_config and getattr(self.config, name, None) not in (None, neutral):
                raise HotlapError(f"hotlap.generate does not serve {name}: set model.generation_config.{name} to None")
        own = {name: getattr(self.config, name, None) for name in OPTIONS - {"seed", "logprobs", "adapter"}}
        own["max_length"] = model.generation_config.max_length
        self.defaults = _overridden(own, _checked(options))
        self.tried: set[str] = set()
        self.adapters: dict[str, str | None] = {}

    def read_all(self, requests: object) -> list[Request]:
        if isinstance(requests, str | bytes | Mapping) or not isinstance(requests, Iterable):
            raise HotlapError(f"expected a list of requests, and got a {type(requests).__name__}: put it in a list")
        found = []
        for index, request in enumerate(requests):
            try:
                found.append(self.read(request))
            except HotlapError as error:
                raise HotlapError(f"request {index}: {error}") from None
        return found

    def read(self, request: object) -> Request:
        given = dict(request) if isinstance(request, Mapping) else {"prompt": request}
        prompts = [given.pop(name) for name in _PROMPTS if name in given]
        if len(prompts) != 1:
            raise HotlapError(f"it needs exactly one of {', '.join(_PROMPTS)}")
        ids, images = self._read_prompt(prompts[0], given)
        self._check_tokens(ids)
        options = _overridden(self.defaults, _checked(given))
        adapter = self._adapter(options.pop("adapter", None))
        new_tokens = self._new_tokens(options, len(ids))
        least = options["min_new_tokens"]
        options |= {"max_new_tokens": new_tokens, "max_length": None}
        options |= {"min_length": len(ids) + least if least is not None else options["min_length"] or 0}
        options |= {"min_new_tokens": None, "seed": options.get("seed"), "logprobs": options.get("logprobs")}
        seed, logprobs = options.pop("seed"), options.pop("logprobs")
        num_drafts = options["prompt_lookup_num_tokens"]
        lookup = Lookup.of(num_drafts, options["max_matching_ngram_size"]) if num_drafts else None
        options["prompt_lookup_num_tokens"] = None  # The stock code would draw other tokens with it.
        filters, processor = self._filters(options, ids)
        params = SamplingParams(
            filters,
            _eos(options["eos_token_id"]),
            options["min_length"],
            seed,
            bool(logprobs),
            processor,
            lookup=lookup,
        )
        return Request(ids.astype(np.int32).tobytes(), new_tokens, params, options, adapter, images)

    def _read_prompt(self, prompt: Any, given: dict[str, Any]) -> tuple[np.ndarray, Images | None]:
        """It takes the mask and the images out of `given`."""
        if _is_chat(prompt) and (outputs := processed_chat(self.tokenizer, list(prompt))) is not None:
            given |= outputs
            prompt = given.pop("input_ids")
        mask = given.pop("attention_mask", None)
        if is_multimodal(self.model):
            prompt, mask = map(without_batch_axis, (prompt, mask))
        ids = self._token_ids(prompt)
        kept = np.ones(len(ids), bool) if mask is None else _unmasked(ids, mask)
        return ids[kept], take_images(self.model, given, kept)

    def _adapter(self, name: str | None) -> str | None:
        if name is None:
            return None
        if name not in self.adapters:
            if (known := adapters_of(self.model)) == [NO_ADAPTER]:
                raise HotlapError(f"adapter={name!r}, but the model has no LoRA adapters to choose from: leave it out")
            if name not in known:
                raise HotlapError(f"the model has no LoRA adapter {name!r}: choose from {', '.join(known)}")
            is_active = is_only_active(self.model, name)
            if not is_active:
                try:
                    check_mixable(self.model)
                except Unsupported as reason:
                    raise HotlapError(str(reason)) from None
            self.adapters[name] = None if is_active else name
        return self.adapters[name]

    def _token_ids(self, prompt: Any) -> np.ndarray:
        if _is_chat(prompt) or isinstance(prompt, str):
            prompt = self._tokenized(prompt)
        try:
            ids = np.asarray(prompt.cpu() if isinstance(prompt, torch.Tensor) else prompt)
        except (TypeError, ValueError):
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise HotlapError(f"expected a flat list of token ids, a text or chat messages, and got {prompt!r:.60}")
        return ids

    def _tokenized(self, prompt: Any) -> Any:
        if self.tokenizer is None:
            raise HotlapError("a text or chat messages need a tokenizer: pass tokenizer=")
        try:
            if isinstance(prompt, str):
                return text_tokenizer(self.tokenizer)(prompt, verbose=False)["input_ids"]
            return self.tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, return_dict=True)[
                "input_ids"
            ]
        except Exception as error:
            raise HotlapError(f"the tokenizer refused it ({describe(error)})") from None

    def _check_tokens(self, ids: np.ndarray) -> None:
        if not len(ids):
            raise HotlapError("its prompt is empty: give it at least one token")
        if len(ids) >= self.positions:
            raise HotlapError(f"it has {len(ids)} tokens, and the model has {self.positions} positions: shorten it")
        if (low := ids.min()) < 0 or ids.max() >= self.vocabulary:
            raise HotlapError(
                f"token id {low if low < 0 else ids.max()} is outside the model's vocabulary of {self.vocabulary}: "
                "use the model's own tokenizer"
            )

    def _new_tokens(self, options: dict[str, Any], length: int) -> int:
        count = options["max_new_tokens"]
        if count is None:
            count = USUAL_NEW_TOKENS if options["max_length"] is None else options["max_length"] - length
        if count < 1:
            raise HotlapError(f"it has {length} tokens, and max_length is {options['max_length']}: give max_new_tokens")
        return int(min(count, self.positions - length))

    def _filters(self, options: dict[str, Any], ids: np.ndarray) -> tuple[Filters, Any]:
        do_sample = bool(options["do_sample"])
        temperature = 1.0 if options["temperature"] is None else options["temperature"]
        if do_sample and temperature < 1e-30:
            raise HotlapError("temperature=0 cannot be sampled with: pass do_sample=False for greedy decoding")
        if any(options[name] not in (None, neutral) for name, neutral in _PROCESSED.items()):
            self._try_processors(options)
            prompt = torch.tensor(ids[None], dtype=torch.long, device=self.model.device)
            return Filters(temperature=float(do_sample)), self._processors(options, prompt)
        penalty = options["repetition_penalty"] or 1.0
        if not do_sample:
            return Filters(penalty), None
        top_p = 1.0 if options["top_p"] is None else options["top_p"]
        return Filters(penalty, temperature, options["top_k"] or 0, top_p, options["min_p"] or 0.0), None

    def _processors(self, options: dict[str, Any], prompt: torch.Tensor) -> Any:
        config = copy.copy(self.config)
        vars(config).update(options, max_length=prompt.shape[1] + options["max_new_tokens"], pad_token_id=0)
        return compat.logits_processors(self.model, config, prompt)

    def _try_processors(self, options: dict[str, Any]) -> None:
        """They check little until they run, and on a GPU a token id past the vocabulary would end the CUDA context."""
        options = options | {"max_new_tokens": 1, "min_length": 0}  # Forced first and last tokens then come at once.
        if (key := repr(options)) not in self.tried:
            ids = torch.zeros(1, LONG_TEXT, dtype=torch.long, device="cpu")
            try:
                processors = self._processors(options, ids[:, :1])
                for text in (ids[:, :1], ids):
                    processors(text, torch.zeros(1, self.vocabulary, device="cpu"))
            except Exception as error:
                raise HotlapError(f"transformers refused its options ({describe(error)})") from None
            self.tried.add(key)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


def _checked(options: dict[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in options.items():
        if name not in OPTIONS:
            raise HotlapError(f"unknown option {name!r}: choose from {', '.join(sorted(OPTIONS))}")
        if value is not None and (bounds := _WHOLE.get(name) or _REAL.get(name)):
            kind = Integral if name in _WHOLE else Real
            if isinstance(value, bool) or not isinstance(value, kind) or not bounds[0] <= value <= bounds[1]:  # type: ignore[operator]
                number = "a whole number" if name in _WHOLE else "a number"
                upper = "" if bounds[1] >= 1e30 else f" to {bounds[1]}"
                raise HotlapError(f"{name}={value!r}: expected {number} from {bounds[0]}{upper}")
            value = int(value) if name in _WHOLE else float(value)  # type: ignore[call-overload]
        elif value is not None and name in _FLAGS and not isinstance(value, bool):
            raise HotlapError(f"{name}={value!r}: expected True or False")
        elif name == "adapter" and not isinstance(value, str | None):
            raise HotlapError(f"adapter={value!r}: expected a name")
        elif name == "eos_token_id":
            value = sorted(_eos(value)) or None
        elif name == "exponential_decay_length_penalty" and value is not None:
            value = _decay(value)
        checked[name] = value
    return checked


def _overridden(defaults: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """A length that is given in one way replaces one that the defaults give in the other."""
    pairs = (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens"))
    return defaults | {new: None for total, new in pairs if options.get(total) is not None} | options


def _eos(value: Any) -> frozenset[int]:
    value = value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
    ids = [] if value is None else value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(token, Integral) and not isinstance(token, bool) for token in ids):
        raise HotlapError(f"eos_token_id={value!r}: expected a token id or a list of them")
    return frozenset(map(int, ids))


def _decay(value: Any) -> tuple[int, float]:
    """transformers raises the factor to a power, which for whole numbers can take for ever."""
    match value:
        case [Integral() as start, Real() as factor] if 0 < factor < 1e30:  # type: ignore[operator]
            return int(start), float(factor)
    raise HotlapError(f"exponential_decay_length_penalty={value!r}: expected a start and a factor, like (10, 1.5)")


def _unmasked(ids: np.ndarray, mask: Any) -> np.ndarray:
    kept = np.asarray(mask.cpu() if isinstance(mask, torch.Tensor) else mask, dtype=object)
    if kept.shape != ids.shape:
        raise HotlapError("its attention_mask has another shape than its input_ids")
    return kept != 0  # type: ignore[no-any-return]

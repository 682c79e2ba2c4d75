"""Turns OpenAI's requests into the engine's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import LogitsProcessorList, RepetitionPenaltyLogitsProcessor

from hotlap.errors import HotlapError
from hotlap.hf.adapters import NO_ADAPTER
from hotlap.hf.image_requests import processed
from hotlap.hf.requests import Request
from hotlap.llm.stream import Stream
from hotlap.serve.images import decoded
from hotlap.serve.protocol import ApiError, Body, ChatBody, Message

COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions
# For what neither the request nor the checkpoint sets. transformers alone would keep only the top 50.
UNFILTERED = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Served:
    """A tuned model, and the names that it answers to."""

    model: Any
    tokenizer: Any
    name: str
    adapters: tuple[str, ...] = ()
    max_new_tokens: int = 4096  # for a chat that sets no limit
    processor: Any = None  # for chats with images

    @property
    def names(self) -> list[str]:
        return [self.name, *self.adapters]

    def check_name(self, name: str) -> None:
        if name not in self.names:
            message = f"the model {name!r:.100} is not served: choose from {', '.join(self.names)}"
            raise ApiError(404, message, "model", "model_not_found")


def translate(body: Body, served: Served, stream: Stream) -> list[Request]:
    """One request for each choice, in the order of their indices."""
    is_chat = isinstance(body, ChatBody)
    options = _sampling_options(body, served)
    options["max_new_tokens"] = body.token_limit or (served.max_new_tokens if is_chat else COMPLETION_TOKENS)
    options["logprobs"] = body.num_top_logprobs is not None
    if served.adapters:
        options["adapter"] = body.model if body.model in served.adapters else NO_ADAPTER
    bias = _checked_bias(body, stream.reader.vocabulary)
    adjusts = bool(bias or body.presence_penalty or body.frequency_penalty)
    # The engine and the stock code would put this penalty on different sides of `Adjustments`, so it moves in there.
    repetition_penalty = options["repetition_penalty"]
    if adjusts:
        options["repetition_penalty"] = 1.0

    requests = []
    for prompt in body.prompts:
        try:
            request = stream.read(options | (_read_chat(prompt, served) if is_chat else {"prompt": prompt}))
        except HotlapError as error:
            raise ApiError(400, f"the prompt cannot be served: {error}", "messages" if is_chat else "prompt") from None
        _check_room(body, request)
        if adjusts:
            request = _adjusted(request, Adjustments(body, bias, repetition_penalty, request.prompt_len))
        for index in range(body.n):
            seed = None if body.seed is None else body.seed + index
            params = replace(request.params, seed=seed, top_logprobs=body.num_top_logprobs or 0)
            requests.append(replace(request, params=params))
    return requests


class Adjustments:
    """OpenAI's `logit_bias` and penalties, as a logits processor. The penalties count only the generated tokens."""

    def __init__(self, body: Body, bias: dict[int, float], repetition_penalty: float, prompt_len: int) -> None:
        self.presence = body.presence_penalty
        self.frequency = body.frequency_penalty
        self.biased = torch.tensor(list(bias), dtype=torch.long, device="cpu")
        self.biases = torch.tensor(list(bias.values()), dtype=torch.float32, device="cpu")
        self.repetition = RepetitionPenaltyLogitsProcessor(float(repetition_penalty))
        self.prompt_len = prompt_len

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        row = self.repetition(ids, scores)[0]
        generated = ids[0, self.prompt_len :]
        counts = torch.zeros_like(row).index_add_(0, generated, row.new_ones(len(generated)))
        row = row - self.frequency * counts - self.presence * (counts > 0)
        return row.index_add(0, self.biased.to(row.device), self.biases.to(row))[None]


def _adjusted(request: Request, adjustments: Adjustments) -> Request:
    others = request.params.processor

    def processor(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = adjustments(ids, scores)
        return others(ids, scores) if others else scores

    options = request.options | {"logits_processor": LogitsProcessorList([adjustments])}
    return replace(request, params=replace(request.params, processor=processor), options=options)


def _sampling_options(body: Body, served: Served) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for name, unfiltered in UNFILTERED.items():
        values = (getattr(body, name), getattr(served.model.generation_config, name, None), unfiltered)
        options[name] = next(value for value in values if value is not None)
    if options["temperature"] < 1e-5:  # Dividing by less can overflow the logits.
        return {"do_sample": False, "repetition_penalty": options["repetition_penalty"]}
    return options | {"do_sample": True}


def _checked_bias(body: Body, vocabulary: int) -> dict[int, float]:
    bias = {int(token): value for token, value in body.logit_bias.items()}
    if bias and max(bias) >= vocabulary:
        message = f"token id {max(bias)} is outside the vocabulary of {vocabulary}: use the model's own tokenizer"
        raise ApiError(400, message, "logit_bias", "invalid_value")
    return bias


def _read_chat(messages: list[Message], served: Served) -> dict[str, Any]:
    """The prompt of a request of `hotlap.generate`."""
    files = [file for message in messages for file in message.files]
    if not files:
        return {"prompt": _chat(messages, served.tokenizer, "\n".join)}
    if served.processor is None:
        raise HotlapError("it has images, and the server was started without --images: send only text")
    try:
        images = iter(decoded(files))
    except ValueError as error:
        raise HotlapError(str(error)) from None

    def in_parts(content: list[str | bytes]) -> list[dict[str, Any]]:
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": next(images)}
            for part in content
        ]

    return processed(served.processor, _chat(messages, served.tokenizer, in_parts))


def _chat(messages: list[Message], tokenizer: Any, form: Callable[[Any], Any]) -> list[dict[str, Any]]:
    if not tokenizer.chat_template:
        raise ApiError(400, "the model has no chat template: use /v1/completions, or serve a chat model", "messages")
    chat = [
        message.model_dump(exclude={"content"}, exclude_none=True) | {"content": form(message.content)}
        for message in messages
    ]
    if "developer" not in str(tokenizer.chat_template):  # It is OpenAI's newer name for the system's role.
        return [message | {"role": "system"} if message["role"] == "developer" else message for message in chat]
    return chat


def _check_room(body: Body, request: Request) -> None:
    if body.token_limit and request.max_new_tokens < body.token_limit:
        message = (
            f"the prompt has {request.prompt_len} tokens, which leaves the model room for {request.max_new_tokens} "
            "more: shorten it, or lower max_tokens"
        )
        raise ApiError(400, message, "max_tokens", "context_length_exceeded")

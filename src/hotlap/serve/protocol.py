"""OpenAI's requests and errors. An option that is not served is refused, and never ignored."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from hotlap.serve.images import file_in

MOST_CHOICES = 128
MOST_STOPS = 4
MOST_STOP_CHARACTERS = 1000


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def to_dict(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    # Options that are not served, with the values at which they ask for nothing.
    neutral: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value not in (None, *cls.neutral.get(name, ()))}


class StreamOptions(_Object):
    neutral = {"include_obfuscation": [False]}
    include_usage: bool = False


class Message(_Object):
    neutral = {"tool_calls": [[]], "annotations": [[]]}
    role: Literal["system", "developer", "user", "assistant"]
    content: list[str | bytes]  # texts, and the files of images
    name: str | None = None

    @field_validator("content", mode="plain")
    @classmethod
    def _read_parts(cls, content: Any) -> list[str | bytes]:
        if not isinstance(content, str | list):
            raise ValueError("expected a text, or a list of parts")
        return [content] if isinstance(content, str) else list(map(_read_part, content))

    @property
    def files(self) -> list[bytes]:
        return [part for part in self.content if isinstance(part, bytes)]


def _read_part(part: Any) -> str | bytes:
    match part:
        case {"type": "text", "text": str(text), **others} if not others:
            return text
        case {"type": "image_url", "image_url": {"url": str(url), **options}, **others} if not others:
            if options not in ({}, {"detail": None}, {"detail": "auto"}):
                raise ValueError("an image's detail and other options are not served: give only its url")
            return file_in(url)
    raise ValueError(
        'only text and images are served: each part must be {"type": "text", "text": "..."} or '
        '{"type": "image_url", "image_url": {"url": "data:..."}}'
    )


class Body(_Object):
    """What both endpoints take."""

    model: str
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[Annotated[str, Field(min_length=1, max_length=MOST_STOP_CHARACTERS)]] = Field([], max_length=MOST_STOPS)
    stream: bool = False
    stream_options: StreamOptions | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    user: str | None = Field(None, max_length=256)
    # These are transformers' own.
    top_k: int | None = Field(None, ge=0, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)

    @field_validator("stop", mode="before")
    @classmethod
    def _list_one_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def num_top_logprobs(self) -> int | None:
        """None if it wants no logprobs at all."""
        raise NotImplementedError

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    def check(self) -> None:
        """Refuse options that contradict each other."""
        if self.stream_options is not None and not self.stream:
            raise ApiError(400, "stream_options needs stream: set it to true", "stream_options")


class ChatBody(Body):
    neutral = {
        "tools": [[]], "functions": [[]], "tool_choice": ["none", "auto"], "function_call": ["none", "auto"],
        "parallel_tool_calls": [True, False], "response_format": [{"type": "text"}], "modalities": [["text"]],
        "store": [False], "metadata": [{}], "service_tier": ["auto", "default"], "verbosity": ["medium"],
    }  # fmt: skip
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @property
    def prompts(self) -> list[Any]:
        return [self.messages]

    @property
    def num_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: set it to true", "top_logprobs")
        if self.max_tokens not in (None, self.token_limit):
            raise ApiError(400, "max_tokens and max_completion_tokens differ: give only one", "max_tokens")


class CompletionBody(Body):
    neutral = {"best_of": [1], "echo": [False], "suffix": [""]}
    prompt: list[Any]  # Each is a text or a list of token ids.
    logprobs: int | None = Field(None, ge=0, le=5)

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> Any:
        if isinstance(prompt, str) or _is_token_ids(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(isinstance(one, str) or _is_token_ids(one) for one in prompt):
            return prompt
        raise ValueError("expected a text, a list of token ids, or a list of either")

    @property
    def prompts(self) -> list[Any]:
        return self.prompt

    @property
    def num_top_logprobs(self) -> int | None:
        return self.logprobs


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


AnyBody = TypeVar("AnyBody", bound=Body)


def parse(kind: type[AnyBody], raw: bytes) -> AnyBody:
    try:
        data = from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON ({error}): send a JSON object in UTF-8") from None
    if not isinstance(data, dict):
        raise ApiError(400, "the body is not a JSON object: put the options in one")
    try:
        body = kind.model_validate(data)
    except ValidationError as error:
        raise _first_problem(error) from None
    body.check()
    return body


def _first_problem(error: ValidationError) -> ApiError:
    problem = error.errors(include_url=False, include_input=False)[0]
    param = ".".join(str(part)[:60] for part in problem["loc"] if part != "[key]")
    if problem["type"] == "extra_forbidden":
        return ApiError(400, f"{param} is not served: leave it out", param, "unsupported_parameter")
    if problem["type"] == "missing":
        return ApiError(400, f"{param} is missing: add it", param, "missing_required_parameter")
    return ApiError(400, f"{param}: {problem['msg'].removeprefix('Value error, ')}", param, "invalid_value")

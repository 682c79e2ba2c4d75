"""OpenAI's responses, whole and in chunks."""

import time
import uuid
from typing import Any

from hotlap.serve.job import Job, Logprob, Piece
from hotlap.serve.protocol import ChatBody

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for what JSON cannot hold

Json = dict[str, Any]


class Reply:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.spell = job.vocabulary.spell
        self.is_chat = isinstance(job.body, ChatBody)
        self.id = f"{'chatcmpl' if self.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        chat_kind = "chat.completion.chunk" if job.body.stream else "chat.completion"
        kind = chat_kind if self.is_chat else "text_completion"
        self.head: Json = {"id": self.id, "object": kind, "created": int(time.time()), "model": job.body.model}
        self.streams_usage = bool(job.body.stream_options and job.body.stream_options.include_usage)
        if self.streams_usage:
            self.head["usage"] = None

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [self._choice(piece) for piece in sorted(pieces, key=lambda piece: piece.choice)]
        return self.head | {"choices": choices, "usage": self._usage()}

    def first_chunks(self) -> list[Json]:
        if not self.is_chat:
            return []
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self.head | {"choices": [{"index": choice.index} | opening]} for choice in self.job.choices]

    def chunk(self, piece: Piece) -> Json:
        return self.head | {"choices": [self._choice(piece)]}

    def last_chunks(self) -> list[Json]:
        return [self.head | {"choices": [], "usage": self._usage()}] if self.streams_usage else []

    def _usage(self) -> Json:
        prompt = self.job.prompt_tokens
        completion = self.job.completion_tokens
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}

    def _choice(self, piece: Piece) -> Json:
        choice: Json = {"index": piece.choice, "logprobs": None, "finish_reason": piece.finish_reason}
        if not self.is_chat:
            choice["text"] = piece.text
        elif self.job.body.stream:
            choice["delta"] = {"content": piece.text}
        else:
            choice["message"] = {"role": "assistant", "content": piece.text, "refusal": None}
        if piece.logprobs is not None:
            choice["logprobs"] = (self._chat_logprobs if self.is_chat else self._completion_logprobs)(piece.logprobs)
        return choice

    def _chat_logprobs(self, logprobs: list[Logprob]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            name, raw = self.spell(token)
            return {"token": name, "bytes": list(raw), "logprob": _finite(logprob)}

        content = [
            entry(one.token, one.logprob) | {"top_logprobs": [entry(*pair) for pair in one.top.items()]}
            for one in logprobs
        ]
        return {"content": content, "refusal": None}

    def _completion_logprobs(self, logprobs: list[Logprob]) -> Json:
        def by_name(one: Logprob) -> dict[str, float]:
            listed = one.top | {one.token: one.logprob}
            return {self.spell(token)[0]: _finite(logprob) for token, logprob in listed.items()}

        return {
            "tokens": [self.spell(one.token)[0] for one in logprobs],
            "token_logprobs": [_finite(one.logprob) for one in logprobs],
            "top_logprobs": [by_name(one) for one in logprobs],
            "text_offset": [one.offset for one in logprobs],
        }


def _finite(logprob: float) -> float:
    return logprob if logprob > LEAST_LOGPROB else LEAST_LOGPROB

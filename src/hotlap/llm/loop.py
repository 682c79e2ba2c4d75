"""The generation loop. It picks tokens exactly as the stock one does, but the host stays a step behind the device."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hotlap.llm.decoders import Decoder, Prompt


@dataclass(frozen=True)
class Rules:
    max_length: int
    processors: Any  # transformers' list of logits processors
    criteria: Sequence[Callable[..., Any]]  # those that stop a row before `max_length`
    sample: bool
    pad: int | None  # what a finished row gets, if anything
    vocabulary: int
    run_ahead_until: int  # From this length on, no step starts before the last one is known to need it.
    restart_at: int | None  # The length at which the model's position encoding changes, for the old tokens too.
    streamer: Any = None
    keep_scores: bool = False
    keep_logits: bool = False


@dataclass
class Generated:
    ids: torch.Tensor
    scores: list[torch.Tensor] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)


def decode(decoder: Decoder, prompt: Prompt, ids: torch.Tensor, rules: Rules) -> Generated:
    """Continue `ids` [batch, n], which is empty where the prompt is made of embeddings."""
    batch, first = ids.shape
    out = Generated(ids.long())
    done = torch.zeros(batch, dtype=torch.bool, device=ids.device)
    host = _Host(first, rules.streamer)
    logits = decoder.start(prompt)

    for length in range(first + 1, rules.max_length + 1):
        scores = logits = logits.clone() if rules.processors or rules.keep_scores or rules.keep_logits else logits
        if rules.processors:
            scores = rules.processors(out.ids[:, : length - 1].contiguous(), logits)
        out.scores += [scores] * rules.keep_scores
        out.logits += [logits] * rules.keep_logits
        chosen = torch.multinomial(scores.softmax(-1), 1)[:, 0] if rules.sample else scores.argmax(-1)
        # A single row's tokens after its end are cut off below, so they need no padding.
        tokens = chosen if rules.pad is None or batch == 1 else chosen.masked_fill(done, rules.pad)
        if length > out.ids.shape[1]:
            out.ids = torch.nn.functional.pad(out.ids, (0, 1024))
        out.ids[:, length - 1] = tokens
        for criterion in rules.criteria:
            done = done | criterion(out.ids[:, :length].contiguous(), tuple(out.scores) if rules.keep_scores else None)

        last = length == rules.max_length
        host.send(tokens, None if last else done)
        if host.catch_up(behind=int(length < rules.run_ahead_until and not last)) or last:
            break
        if length == rules.restart_at:
            logits = decoder.start(Prompt(out.ids[:, :length], prompt.pads, rules.max_length - length))
        else:
            logits = decoder.advance(tokens if 0 <= (rules.pad or 0) < rules.vocabulary else chosen)

    count = host.length - first
    return Generated(out.ids[:, : host.length].clone(), out.scores[:count], out.logits[:count])


class _Host:
    """What the host has seen of the steps so far. Copies go over a stream of their own, beside the next step."""

    def __init__(self, length: int, streamer: Any) -> None:
        self.length, self.streamer = length, streamer
        self.pending: deque[tuple[torch.Tensor, torch.Tensor | None, torch.cuda.Event | None]] = deque()
        self.stream: torch.cuda.Stream | None = None

    def send(self, tokens: torch.Tensor, done: torch.Tensor | None) -> None:
        """`done` is None for the last token, which is waited for only to stream it."""
        self.pending.append((tokens, done, torch.cuda.current_stream().record_event() if tokens.is_cuda else None))

    def catch_up(self, behind: int) -> bool:
        """Look at all steps but the last `behind`, and tell whether every row has finished."""
        while len(self.pending) > behind:
            tokens, done, ready = self.pending.popleft()
            if ready is not None:
                self.stream = self.stream or torch.cuda.Stream()
                self.stream.wait_event(ready)
                with self.stream:
                    tokens, done = (
                        tokens if self.streamer is None else tokens.cpu(),
                        done if done is None else done.cpu(),
                    )
            self.length += 1
            if self.streamer is not None:
                self.streamer.put(tokens.cpu())
            if done is None or done.all():
                return True
        return False

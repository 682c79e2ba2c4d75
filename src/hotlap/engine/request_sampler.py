"""Samples for independent requests, each with its own options and its own source of noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from hotlap.engine.batch import to_device
from hotlap.engine.choose import Chooser, Filters
from hotlap.engine.prompt_lookup import Lookup
from hotlap.engine.sampler import Draw
from hotlap.engine.sequence import Sequence


@dataclass(frozen=True)
class SamplingParams:
    filters: Filters
    eos: frozenset[int] = frozenset()
    min_len: int = 0  # No EOS is drawn for a shorter sequence.
    seed: int | None = None
    logprobs: bool = False
    # For what the filters do not cover. It takes ids [1, n] and scores [1, vocabulary], and comes before them.
    processor: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    top_logprobs: int = 0  # how many of the likeliest tokens to list beside each logprob
    lookup: Lookup | None = None


class Drawn(NamedTuple):
    """Tokens that the host has seen. The other lists have an entry for each, if the request asked for them."""

    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]  # the likeliest first


@dataclass
class _State:
    params: SamplingParams
    drawn: Drawn = field(default_factory=lambda: Drawn([], [], []))
    generator: torch.Generator | None = None
    seen_row: int = 0


class RequestSampler:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.choose = Chooser()
        self.states: dict[Sequence, _State] = {}
        self.advanced: dict[Sequence, None] = {}  # those with tokens that nobody has taken
        self.seen: torch.Tensor | None = None  # the tokens of each penalised sequence; row 0 serves the others
        self.free_rows: list[int] = []

    def add(self, sequence: Sequence, params: SamplingParams) -> None:
        self.states[sequence] = _State(params)

    def lookup_of(self, sequence: Sequence) -> Lookup | None:
        return self.states[sequence].params.lookup

    def take_drawn(self) -> list[tuple[Sequence, Drawn]]:
        """What each sequence has drawn since it was last asked."""
        found = []
        for sequence in self.advanced:
            state = self.states[sequence]
            found.append((sequence, state.drawn))
            state.drawn = Drawn([], [], [])
        self.advanced.clear()
        return found

    def pop(self, sequence: Sequence) -> Drawn:
        """What a finished sequence has drawn since it was last asked. It is then forgotten."""
        self.advanced.pop(sequence, None)
        state = self.states.pop(sequence)
        if state.seen_row:
            self.free_rows.append(state.seen_row)
        return state.drawn

    def sample(self, sequences: list[Sequence], logits: torch.Tensor) -> Draw:
        states = [self.states[sequence] for sequence in sequences]
        pairs = list(zip(sequences, states, strict=True))
        scores = self._processed(pairs, logits)
        filters = [state.params.filters for state in states]
        noise = self._noise(states, logits) if any(one.temperature for one in filters) else None
        if all(one.repetition_penalty == 1 for one in filters):
            tokens = self.choose(scores, filters, noise)
        else:
            rows = [self._seen_row(sequence, state, logits.shape[1]) for sequence, state in pairs]
            assert self.seen is not None
            tokens = self.choose(scores, filters, noise, self.seen, rows)
            places = to_device(rows, torch.long, self.device) * logits.shape[1] + tokens.clamp(min=0)
            self.seen.view(-1).index_fill_(0, places, 1)
        extras: tuple[torch.Tensor, ...] = ()
        if any(state.params.logprobs for state in states):
            logprobs = logits.log_softmax(-1, dtype=torch.float32)
            extras = (logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0],)
            if count := max(state.params.top_logprobs for state in states):
                extras += tuple(logprobs.topk(min(count, logits.shape[1])))
        return Draw(sequences, tokens, extras, run_ahead=not any(state.params.processor for state in states))

    def accept(self, sequences: list[Sequence], tokens: list[int], *extras: list) -> list[bool]:
        ended = [True] * len(sequences)
        for row, sequence in enumerate(sequences):
            if not sequence.finished:
                state = self.states[sequence]
                state.drawn.tokens.append(tokens[row])
                if state.params.logprobs:
                    state.drawn.logprobs.append(extras[0][row])
                    if count := state.params.top_logprobs:
                        state.drawn.top_logprobs.append(dict(zip(extras[2][row][:count], extras[1][row], strict=False)))
                self.advanced[sequence] = None
                ended[row] = tokens[row] in state.params.eos
        return ended

    def _processed(self, pairs: list[tuple[Sequence, _State]], logits: torch.Tensor) -> torch.Tensor:
        vocabulary = logits.shape[1]
        banned: list[int] = []
        processors = []
        for row, (sequence, state) in enumerate(pairs):
            if len(sequence.tokens) < state.params.min_len:
                banned += [row * vocabulary + token for token in state.params.eos if 0 <= token < vocabulary]
            if state.params.processor:
                processors.append((row, sequence, state.params.processor))
        if not banned and not processors:
            return logits
        scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        scores.view(-1).index_fill_(0, to_device(banned, torch.long, self.device), -math.inf)
        for row, sequence, processor in processors:
            ids = to_device([sequence.tokens.tolist()], torch.long, self.device)
            scores[row] = processor(ids, scores[row : row + 1].clone())[0]
        return scores

    def _noise(self, states: list[_State], logits: torch.Tensor) -> torch.Tensor:
        """A seeded request draws what it would draw alone in `generate()`, after `torch.manual_seed`."""
        noise = logits.new_empty(logits.shape, dtype=torch.float32)
        if any(state.params.seed is None and state.params.filters.temperature for state in states):
            noise.exponential_()
        for row, state in enumerate(states):
            if state.params.seed is not None and state.params.filters.temperature:
                state.generator = state.generator or torch.Generator(self.device).manual_seed(state.params.seed)
                noise[row].exponential_(generator=state.generator)
        return noise

    def _seen_row(self, sequence: Sequence, state: _State, vocabulary: int) -> int:
        if state.params.filters.repetition_penalty != 1 and not state.seen_row:
            if self.seen is None:
                self.seen = torch.zeros(1, vocabulary, dtype=torch.int8, device=self.device)
            if not self.free_rows:
                self.free_rows = list(range(len(self.seen), 2 * len(self.seen)))
                self.seen = self.seen.repeat(2, 1)
            state.seen_row = self.free_rows.pop()
            prompt = to_device([token for token in sequence.tokens if token < vocabulary], torch.long, self.device)
            self.seen[state.seen_row].zero_().index_fill_(0, prompt, 1)
        return state.seen_row

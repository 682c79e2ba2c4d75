"""Picks `generate()`'s tokens exactly as the stock loop does. Its processors and criteria see the whole rectangle."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    EosTokenCriteria,
    LogitsProcessorList,
    MaxLengthCriteria,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hotlap.engine.batch import to_device
from hotlap.engine.choose import Chooser, Filters
from hotlap.engine.foresight import Foresight, Noise
from hotlap.engine.lockstep import Lockstep
from hotlap.engine.sampler import Draw, Sampler
from hotlap.engine.sequence import Sequence
from hotlap.engine.speculation import MOST_ROWS
from hotlap.engine.staggered import Staggered
from hotlap.hf import compat

# In the order in which both transformers and `Filters` apply them.
_WARPERS = {
    TemperatureLogitsWarper: "temperature",
    TopKLogitsWarper: "top_k",
    TopPLogitsWarper: "top_p",
    MinPLogitsWarper: "min_p",
}


@dataclass(frozen=True)
class Observers:
    """Who sees more of a call than its tokens."""

    streamer: Any
    callbacks: bool  # the user's own processors or criteria
    scores: bool
    logits: bool
    cache: bool


class RectangleSampler(Lockstep):
    def __init__(
        self,
        model: Any,
        rows: list[Sequence],
        ids: torch.Tensor,
        config: Any,
        processors: Any,
        criteria: Any,
        observers: Observers,
    ) -> None:
        """`ids` [batch, n] is the prompt as stock shows it: padded, and empty where it is made of embeddings."""
        super().__init__(rows)
        self.prompt = ids.long()
        self.observers = observers
        self.choose = Chooser()
        do_sample = bool(config.do_sample)
        self.given_processors = processors
        self.processors, filters = split_off_filters(processors, do_sample, fuse=not observers.scores)
        self.filters = [filters] * len(rows)
        self.criteria = [criterion for criterion in criteria if type(criterion) is not MaxLengthCriteria]
        stock_eos = [criterion for criterion in self.criteria if type(criterion) is EosTokenCriteria]
        self.eos = {token for criterion in stock_eos for token in criterion.eos_token_id.view(-1).tolist()}
        pad = compat.pad_token(config) if any(hasattr(one, "eos_token_id") for one in criteria) else None
        self.pad = None if pad is None else int(pad)
        self.vocabulary = model.get_input_embeddings().weight.shape[0]
        self.noise = Noise(len(rows), self.vocabulary) if do_sample else None
        self.positions = compat.positions_of(model.config)
        self.rope_switch = compat.long_rope_switch(model.config)

        # Stock goes on feeding a finished row. That is left out unless someone could tell.
        watched = observers.callbacks or observers.scores or observers.logits or observers.cache
        self.feeds_finished_rows = len(rows) > 1 and (watched or self.pad is None)
        # The rectangle is kept on the device only if something there needs it.
        on_device = self.processors or len(self.criteria) > len(stock_eos) or (self.feeds_finished_rows and self.eos)
        self.ids = self.prompt if on_device else None
        self.done_on_device = ids.new_zeros(len(rows), dtype=torch.bool) if on_device else None
        self.num_drawn = 0
        self.done = [False] * len(rows)
        self.columns: list[list[int]] = []  # the new tokens that the host has seen
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []

    def draw(self, logits: torch.Tensor) -> Draw:
        scores = self._processed(logits)
        noise = None if self.noise is None else self.noise.take(scores)
        tokens = self.choose(scores, self.filters, noise)
        self.num_drawn += 1
        run_ahead = self._may_run_ahead(self.num_drawn)
        if self.done_on_device is None:
            return Draw(self.rows, tokens, run_ahead=run_ahead)
        tokens = self._append(tokens, self.done_on_device)
        return Draw(self.rows, tokens, (self.done_on_device,), run_ahead)

    def ended(self, tokens: list[int], *extras: list) -> list[bool]:
        if self.pad is not None:
            tokens = [self.pad if done else token for token, done in zip(tokens, self.done, strict=True)]
        self.columns.append(tokens)
        if self.observers.streamer is not None:
            self.observers.streamer.put(torch.tensor(tokens, device="cpu"))
        self.done = (
            extras[0] if extras else [done or token in self.eos for token, done in zip(tokens, self.done, strict=True)]
        )
        return [False] * len(tokens) if self.feeds_finished_rows and not all(self.done) else self.done

    def for_drafts(self) -> Sampler:
        is_watched = self.ids is not None or self.observers.scores or self.observers.logits
        if is_watched or len(self.rows) > MOST_ROWS:
            return self
        return Staggered(self, self.foresight(), self.eos, self._may_run_ahead)

    def foresight(self) -> Foresight:
        """It chooses as this sampler would without the processors that come before the filters."""
        _, filters = split_off_filters(self.given_processors, do_sample=self.noise is not None)
        return Foresight(filters, self.noise)

    def sequences(self) -> torch.Tensor:
        return torch.cat([self.prompt, to_device(self.columns, torch.long, self.prompt.device).T], 1)

    def kept(self, steps: list[torch.Tensor]) -> tuple[torch.Tensor, ...] | None:
        """Of `scores` or `logits`, without the step that ran ahead."""
        return tuple(steps[: len(self.columns)]) or None

    def _may_run_ahead(self, num_drawn: int) -> bool:
        # A callback must not see a step that stock would not take, and no step may run past a table of positions.
        longest = self.rows[0].prompt_len + self.rows[0].lead + num_drawn
        if self.observers.callbacks or longest >= self.positions:
            return False
        return longest - 1 != self.rope_switch  # The next step would drop the cache of rows that may have ended.

    def _processed(self, logits: torch.Tensor) -> torch.Tensor:
        if not (self.processors or self.observers.scores or self.observers.logits):
            return logits
        scores = logits = logits.to(torch.float32, copy=True)
        if self.processors:
            assert self.ids is not None
            scores = self.processors(self.ids[:, : self.prompt.shape[1] + self.num_drawn].contiguous(), logits)
        self.scores += [scores] * self.observers.scores
        self.logits += [logits] * self.observers.logits
        return scores

    def _append(self, chosen: torch.Tensor, done: torch.Tensor) -> torch.Tensor:
        """Add a column on the device, and return the tokens to feed."""
        assert self.ids is not None
        length = self.prompt.shape[1] + self.num_drawn
        if length > self.ids.shape[1]:
            self.ids = torch.nn.functional.pad(self.ids, (0, 1024))
        tokens = chosen if self.pad is None or len(chosen) == 1 else chosen.masked_fill(done, self.pad)
        self.ids[:, length - 1] = tokens.clamp(min=0)
        for criterion in self.criteria:
            done = done | criterion(self.ids[:, :length].contiguous(), tuple(self.scores) or None)
        self.done_on_device = done
        return tokens if 0 <= (self.pad or 0) < self.vocabulary else chosen


def split_off_filters(processors: list[Any], do_sample: bool, fuse: bool = True) -> tuple[Any, Filters]:
    """The processors that must run as they are, and the ones after them that the fused sampler stands in for."""
    rest = list(processors)
    options = {"temperature": float(do_sample)}
    for kind, name in reversed(_WARPERS.items()):
        if fuse and do_sample and rest and type(rest[-1]) is kind and _is_plain(rest[-1]):
            options[name] = getattr(rest.pop(), name)
    return LogitsProcessorList(rest), Filters(**options)  # type: ignore[arg-type]


def _is_plain(warper: Any) -> bool:
    if not compat.is_stock(type(warper).__call__):
        return False
    return getattr(warper, "filter_value", -math.inf) == -math.inf and getattr(warper, "min_tokens_to_keep", 1) == 1

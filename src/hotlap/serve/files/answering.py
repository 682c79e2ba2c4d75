"""Keeps the engine full of rows, and gives their answers in the rows' order."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hotlap import api
from hotlap.errors import HotlapError
from hotlap.llm.stream import OUT_OF_MEMORY, Progress, Stream, open_stream
from hotlap.serve.files.progress import Tally
from hotlap.serve.files.requests import default_options, request_of
from hotlap.serve.files.rows import Answer, Fields, Row, has_ids, kept
from hotlap.serve.files.settings import Settings
from hotlap.serve.recipe import check, tuned_model
from hotlap.tuning.verdict import verdict

log = logging.getLogger("hotlap")

MOST_OPEN = 1024  # rows in the engine
# While one long answer is written, the later ones wait in memory.
MOST_HELD = 16 * MOST_OPEN
MOST_HELD_BYTES = 64 * 2**20

Store = Callable[[list[Answer], Tally], None]


def answer_rows(settings: Settings, has_text: bool, rows: Iterator[Row], store: Store) -> None:
    """`store` is called before the first step and after each, with the answers whose turn has come."""
    config, tokenizer = check(settings, has_text)
    if has_text and settings.chat_template and not tokenizer.chat_template:
        log.info("the tokenizer has no chat template, so each text is continued as it is")
    model = tuned_model(settings, config)
    log.info("%s", verdict(api.report(model).to_dict()).plain)
    torch.seed()  # Random weights come from a fixed seed, after which all jobs would draw the same noise.
    with open_stream(model, tokenizer, default_options(settings), finished_only=True) as stream:
        window = Window(stream, settings, tokenizer)
        store([], window.tally)
        while window.fill(rows):
            if stream.num_open:
                window.step()
            store(window.pop_ready(), window.tally)


@dataclass
class _Slot:
    row: Row
    size: int
    prompt_tokens: int = 0
    added: Fields | None = None


class Window:
    """The rows that have been read, and whose answers have not been given."""

    def __init__(self, stream: Stream, settings: Settings, tokenizer: Any) -> None:
        self.stream = stream
        self.settings = settings
        self.tokenizer = tokenizer
        self.slots: OrderedDict[int, _Slot] = OrderedDict()  # by the row's number
        self.open: dict[int, _Slot] = {}  # by the stream's id
        self.held_bytes = 0
        self.tally = Tally()

    def fill(self, rows: Iterator[Row]) -> bool:
        """Return whether anything is left to do."""
        while len(self.open) < MOST_OPEN and len(self.slots) < MOST_HELD and self.held_bytes < MOST_HELD_BYTES:
            if (row := next(rows, None)) is None:
                break
            self._submit(row)
        return bool(self.slots)

    def step(self) -> None:
        for progress in self.stream.step():
            if progress.error == OUT_OF_MEMORY:  # The rows are not at fault, so they must stay open to --resume.
                raise HotlapError("the device ran out of memory: free some, and go on with --resume")
            slot = self.open.pop(progress.id)
            self._finish(slot, {"error": progress.error} if progress.error else self._added(slot, progress))

    def pop_ready(self) -> list[Answer]:
        ready = []
        while self.slots and (added := (slot := next(iter(self.slots.values()))).added):
            del self.slots[slot.row.number]
            self.held_bytes -= slot.size
            ready.append(Answer(slot.row.number, kept(slot.row.record) | added))
        return ready

    def _submit(self, row: Row) -> None:
        slot = self.slots[row.number] = _Slot(row, row.size)
        self.held_bytes += slot.size
        try:
            request = self.stream.read(request_of(row, self.settings, self.tokenizer, self.stream.reader.positions))
        except HotlapError as error:
            self._finish(slot, {"error": str(error)})
        else:
            slot.prompt_tokens = request.prompt_len
            self.open[self.stream.submit(request)] = slot

    def _added(self, slot: _Slot, progress: Progress) -> Fields:
        tokens = progress.tokens
        added = {
            "text": None if self.tokenizer is None else self.tokenizer.decode(tokens, skip_special_tokens=True),
            "finish_reason": progress.finish_reason,
            "prompt_tokens": slot.prompt_tokens,
            "completion_tokens": len(tokens),
        }
        if has_ids(slot.row.record):
            added["output_ids"] = tokens
        if progress.logprobs:
            added["token_logprobs"] = progress.logprobs
        return added

    def _finish(self, slot: _Slot, added: Fields) -> None:
        tokens = added.get("completion_tokens", 0)
        slot.added = added
        slot.size += 8 * tokens
        self.held_bytes += 8 * tokens
        self.tally = Tally(self.tally.rows + 1, self.tally.tokens + tokens)

"""Puts one prompt to a model, to compare its answers before and after tuning."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from rich.text import Text

from hotlap.bench.images import ImageTurn
from hotlap.bench.spec import Form
from hotlap.errors import HotlapError
from hotlap.hf.compat import positions_of
from hotlap.llm.reference_run import GREEDY
from hotlap.tuning.attach import this_thread
from hotlap.tuning.load import watching_load
from hotlap.tuning.timing import clock
from hotlap.tuning.verdict import Turns

TURNS = 7  # Of two equally fast calls, a given one wins all of them once in 128 times.
TURN_SECONDS = 1.0  # for a stock call, unless that leaves fewer tokens than the fewest
FEWEST_TOKENS = 8


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    text: str
    seconds: float


class Question:
    def __init__(self, config: Any, tokenizer: Any, prompt: str | ImageTurn, new_tokens: int) -> None:
        """Without a tokenizer, the prompt's bytes serve as its tokens."""
        self.tokenizer, text = tokenizer, config.get_text_config()
        self.image = prompt if isinstance(prompt, ImageTurn) else None
        if isinstance(prompt, ImageTurn):
            self.ids = prompt.ids
        elif tokenizer is None:
            self.ids = [byte % text.vocab_size for byte in prompt.encode()]
        elif tokenizer.chat_template:
            turn = [{"role": "user", "content": prompt}]
            self.ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"]
        else:
            self.ids = tokenizer(prompt, verbose=False)["input_ids"]
        positions = positions_of(config)
        if not self.ids:
            raise HotlapError("--prompt is empty: give it some text")
        if max(self.ids) >= text.vocab_size:
            raise HotlapError(
                f"the tokenizer gives id {max(self.ids)}, past the model's vocabulary: use the model's own"
            )
        if len(self.ids) >= positions:
            raise HotlapError(f"--prompt has {len(self.ids)} tokens, but the model has {positions} positions: cut it")
        self.new_tokens = min(new_tokens, positions - len(self.ids))

    def ask(self, model: Any) -> Answer:
        self._generate(model, min(2, self.new_tokens))  # a warm-up
        tokens, seconds = self._generate(model, self.new_tokens)
        if self.tokenizer is None:
            return Answer(tokens, " ".join(map(str, tokens)), seconds)
        return Answer(tokens, self.tokenizer.decode(tokens, skip_special_tokens=True), seconds)

    def take_turns(self, model: Any, original: Answer, tuned: Answer) -> Turns:
        """Time a tuned model against its stock code, on the start of the two answers."""
        affordable = int(TURN_SECONDS * len(original.tokens) / original.seconds)
        count = min(len(original.tokens), len(tuned.tokens), max(FEWEST_TOKENS, affordable))

        def seconds(stock: bool) -> float:
            with _unrouted() if stock else contextlib.nullcontext():
                return self._generate(model, count)[1]

        speedups = []
        with watching_load(model.device) as load:
            for turn in range(TURNS):
                order = (True, False) if turn % 2 else (False, True)  # A drift in the load then favours neither.
                times = {stock: seconds(stock) for stock in order}
                speedups.append(times[True] / times[False])
        return Turns(tuple(speedups), count, load.was_busy)

    def _generate(self, model: Any, new_tokens: int) -> tuple[list[int], float]:
        ids = torch.tensor([self.ids], device=model.device)
        inputs = self.image.inputs(model) if self.image else {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        options = GREEDY | {"max_new_tokens": new_tokens, "pad_token_id": 0, "return_dict_in_generate": False}
        outputs = []
        seconds = clock(lambda: outputs.append(model.generate(**inputs, **options)), model.device)
        return outputs[0][0, len(self.ids) :].tolist(), seconds


@contextlib.contextmanager
def _unrouted() -> Iterator[None]:
    """Calls run the stock code, and do not count as fallbacks."""
    this_thread.tuning = True
    try:
        yield
    finally:
        this_thread.tuning = False


def side_by_side(original: Answer, tuned: Answer, form: Form) -> Text:
    """Where the quantised weights replace the originals, the first answer is from them too."""
    text = Text()
    first = f"Stock code, with the same {form.quantize} weights" if form.replaces_weights else "Original model"
    quantize = None if form.replaces_weights else form.quantize
    for name, answer in ((first, original), ("With hotlap", tuned)):
        text.append(f"\n{name}:\n", "bold")
        text.append(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", answer.text) + "\n")
    text.append("\n")
    if original.tokens == tuned.tokens:
        return text.append("The answers are the same.")
    same = next(i for i, (a, b) in enumerate(zip([*original.tokens, -1], [*tuned.tokens, -2], strict=False)) if a != b)
    cause = f"quantisation to {quantize} changes the logits" if quantize else "any change of kernel can flip a near-tie"
    return text.append(f"The answers part after {same} token{'s' * (same != 1)}: {cause}.")

"""Puts one prompt to a model, to compare its answers before and after tuning."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from rich.text import Text

from hotlap.errors import HotlapError
from hotlap.hf.compat import positions_of
from hotlap.llm.reference_run import GREEDY
from hotlap.tuning.timing import clock


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    text: str
    seconds: float


class Question:
    def __init__(self, config: Any, tokenizer: Any, prompt: str, new_tokens: int) -> None:
        """Without a tokenizer, the prompt's bytes serve as its tokens."""
        self.tokenizer, text = tokenizer, config.get_text_config()
        prompt = prompt.encode(errors="replace").decode()
        if tokenizer is None:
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
        ids, outputs = torch.tensor([self.ids], device=model.device), []
        options = GREEDY | {"attention_mask": torch.ones_like(ids), "pad_token_id": 0, "return_dict_in_generate": False}
        model.generate(input_ids=ids, max_new_tokens=min(2, self.new_tokens), **options)  # a warm-up
        options["max_new_tokens"] = self.new_tokens
        seconds = clock(lambda: outputs.append(model.generate(input_ids=ids, **options)), model.device)
        tokens = outputs[0][0, len(self.ids) :].tolist()
        if self.tokenizer is None:
            return Answer(tokens, " ".join(map(str, tokens)), seconds)
        return Answer(tokens, self.tokenizer.decode(tokens, skip_special_tokens=True), seconds)


def side_by_side(original: Answer, tuned: Answer, quantize: str | None = None) -> Text:
    text = Text()
    speeds = [len(answer.tokens) / answer.seconds for answer in (original, tuned)]
    for name, answer, speed in zip(("Original", "Tuned"), (original, tuned), speeds, strict=True):
        text.append(f"\n{name} model, {speed:.1f} tokens/s:\n", "bold")
        text.append(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", answer.text) + "\n")
    text.append(f"\nSpeed-up on this prompt: {speeds[1] / speeds[0]:.2f}x. ", "bold")
    if original.tokens == tuned.tokens:
        return text.append("The answers are the same.")
    same = next(i for i, (a, b) in enumerate(zip([*original.tokens, -1], [*tuned.tokens, -2], strict=False)) if a != b)
    cause = f"quantisation to {quantize} changes the logits" if quantize else "any change of kernel can flip a near-tie"
    return text.append(f"The answers part after {same} token{'s' * (same != 1)}: {cause}.")

"""What only real weights can show. It runs on a CPU, with SmolLM2-135M-Instruct."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hotlap
from hotlap.bench.measure import Bench
from hotlap.bench.spec import Lengths, ModelSpec, Scenario
from hotlap.layers.quantized import FORMATS
from hotlap.llm.quantize import Quantized
from hotlap.tuning.timing import clock

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("alice.txt")  # Lewis Carroll, Alice's Adventures in Wonderland (1865), chapters 1-3
WINDOW = 1024
DRAFTS, NEW_TOKENS = 4, 96
STOCK_BATCH = 50
QUESTIONS = ["Say this in simpler words:", "Who or what is this about?"]
TASKS = {
    "editing": [
        "Correct the spelling in this text, and repeat it in full:",
        "Repeat this text with 'Mary' for 'Alice':",
    ],
    "summarising": ["Summarise this text in a few sentences:"],
}


def _load() -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), AutoTokenizer.from_pretrained(NAME)


def speed() -> None:
    """The contenders take turns, so that a change in the machine's load falls on all alike."""
    lengths, spec = Lengths(128, 128), ModelSpec(NAME, "cpu")
    contenders = [("vanilla", "dynamic", None), ("vanilla", "static", None), ("aot", "static", None)]
    contenders.append(("aot", "static", "int8"))
    benches = [Bench(spec, Scenario(name, cache, [lengths], 1, 1, 0, quantize=q)) for name, cache, q in contenders]
    _, *rounds = ([bench.measure(lengths).rows[0] for bench in benches] for _ in range(4))
    speeds = [len(rows) * lengths.osl / sum(row.mean_time for row in rows) for rows in zip(*rounds, strict=True)]
    for row, speed in zip(rounds[0], speeds, strict=True):
        name = f"{row.scenario} {row.cache} {row.backend} {row.quantize or 'float32'}"
        print(f"{name}: {speed:.1f} tokens/s, {speed / max(speeds[:2]):.2f}x, limit {row.limit_tokens_per_second:.0f}")


def batching() -> None:
    """200 questions about the text, through `hotlap.generate` and through stock, in padded batches."""
    model, tokenizer = _load()
    sentences = [" ".join(part.split()) for part in re.split(r"(?<=[.!?])\W*\s", TEXT.read_text()) if len(part) > 40]
    texts = [f"{question}\n\n{sentence}" for sentence in sentences for question in QUESTIONS][:200]
    chats = [[{"role": "user", "content": text}] for text in texts]
    options = {"max_new_tokens": 32, "do_sample": False}
    want, got = [], []

    def stock() -> None:
        tokenizer.padding_side = "left"
        eos = tokenizer.eos_token_id
        for start in range(0, len(chats), STOCK_BATCH):
            batch = chats[start : start + STOCK_BATCH]
            prompt = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
            for row in model.generate(**prompt, **options)[:, prompt["input_ids"].shape[1] :].tolist():
                want.append(row[: row.index(eos) + 1] if eos in row else row)

    slow = clock(stock, model.device)
    hotlap.tune(model)
    fast = clock(lambda: got.extend(hotlap.generate(model, chats, tokenizer=tokenizer, **options)), model.device)
    assert hotlap.report(model).to_dict()["calls"] == {"tuned": 1, "fallback": 0}
    same = sum(result.tokens == tokens for result, tokens in zip(got, want, strict=True))
    count = sum(map(len, want))
    print(f"{same} of {len(chats)} answers are stock's; {count / fast:.1f} tokens/s against {count / slow:.1f}")


@torch.no_grad()
def perplexity() -> None:
    """Every token goes through the quantised weights. In `generate` the prompt does not, so this is the worse case."""
    model, tokenizer = _load()
    windows = tokenizer(TEXT.read_text(), return_tensors="pt", verbose=False)["input_ids"].split(WINDOW, 1)
    predicted = sum(ids.shape[1] - 1 for ids in windows)

    def of(model: Any) -> float:
        return math.exp(sum(model(ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in windows) / predicted)

    print(f"float32: {(plain := of(model)):.3f} on {predicted} tokens")
    for name in FORMATS:
        found = of(Quantized(model, name).twin)
        change = hotlap.report(hotlap.tune(model, quantize=name, backends=["eager"])).to_dict()["quantization"]
        print(f"{name}: {found:.3f}, {found / plain - 1:+.2%}; the report gives {change}", flush=True)


def acceptance() -> None:
    model, tokenizer = _load()
    passages = [part for part in TEXT.read_text().split("\n\n") if 400 < len(part) < 900][:4]
    hotlap.tune(model, backends=["eager"], batch_sizes=[1])
    for task, requests in TASKS.items():
        before, tokens, times = hotlap.report(model).to_dict()["prompt_lookup"] or {}, 0, [0.0, 0.0]
        for text in (f"{request}\n\n{passage}" for request in requests for passage in passages):
            chat = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
            (plain, slow), (drafted, fast) = (_answer(model, prompt, drafts) for drafts in (None, DRAFTS))
            assert torch.equal(plain, drafted)
            tokens += plain.shape[1] - prompt["input_ids"].shape[1] - 1
            times = [times[0] + slow, times[1] + fast]
        report = hotlap.report(model).to_dict()
        assert not report["calls"]["fallback"]
        found = {key: count - before.get(key, 0) for key, count in report["prompt_lookup"].items()}
        print(
            f"{task}: {found['accepted'] / found['drafted']:.0%} of {found['drafted']} drafts accepted, "
            f"{tokens / found['steps']:.2f} tokens a step, {times[0] / times[1]:.2f}x the speed without drafts",
            flush=True,
        )


def _answer(model: Any, prompt: Any, drafts: int | None) -> tuple[torch.Tensor, float]:
    outputs, options = [], {"max_new_tokens": NEW_TOKENS, "do_sample": False, "prompt_lookup_num_tokens": drafts}
    seconds = clock(lambda: outputs.append(model.generate(**prompt, **options)), model.device)
    return outputs[0], seconds

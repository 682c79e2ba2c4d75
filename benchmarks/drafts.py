"""What drafts cost and how often they are right: python benchmarks/drafts.py {rounds,batches,acceptance}

`rounds` and `batches` take real shapes with random weights, on a GPU. `acceptance` takes real models, on a CPU.
"""

import argparse
import contextlib
import statistics
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hotlap
from hotlap.bench.loading import load_config, load_model
from hotlap.bench.spec import ModelSpec
from hotlap.engine.pace import Costs
from hotlap.llm.reference_run import random_prompt
from hotlap.tuning.timing import clock

HERE = Path(__file__).parent
DRAFTS = 4
PROMPT_TOKENS = 128
MODES = {"greedy": {"do_sample": False}, "sampling": {"do_sample": True, "temperature": 0.7, "top_k": 50}}
TEXTS = [
    "The capital of France is",
    "Once upon a time, in a village by the sea,",
    "Scientists have discovered that",
    "To make a good cup of tea, you first",
    "The committee met on Tuesday to discuss",
    "In the second half of the match,",
]


@contextlib.contextmanager
def always_drafting() -> Iterator[None]:
    with mock.patch.object(Costs, "best_depth", lambda costs, rates, rooms, together=False: min(DRAFTS, max(rooms))):
        yield


def tally(model: Any) -> Counter[str]:
    report = hotlap.report(model).to_dict()
    assert not report["fallback_reasons"], report["fallback_reasons"]
    return Counter(report["assistant_model"]) + Counter(report["prompt_lookup"])


def shaped(folder: str, device: str) -> Any:
    spec = ModelSpec(folder, device, random_weights=True)
    return load_model(spec, load_config(spec))


def decoding(model: Any, new_tokens: int, **options: Any) -> tuple[float, Counter[str]]:
    """The seconds of a call after its prompt, and its counts of drafts."""
    options = random_prompt(model, PROMPT_TOKENS, [0]) | options
    options |= {"eos_token_id": model.config.vocab_size, "pad_token_id": 0}

    def seconds(count: int) -> float:
        torch.manual_seed(0)
        return clock(lambda: model.generate(**options, max_new_tokens=count), model.device)

    seconds(new_tokens)
    prefill = statistics.median(seconds(1) for _ in range(3))
    before = tally(model)
    whole = statistics.median(seconds(new_tokens) for _ in range(3))
    return whole - prefill, Counter({key: count // 3 for key, count in (tally(model) - before).items()})


def rounds(args: argparse.Namespace) -> None:
    """The time of a round includes its share of the assistant's prefill, and all that the host does."""
    model = hotlap.tune(shaped(args.target, args.device), batch_sizes=[1], backends=args.backends)
    assistant = shaped(args.assistant, args.device)

    def measure(name: str, mode: dict[str, Any]) -> None:
        plain, _ = decoding(model, args.new_tokens, **mode)
        step = plain / (args.new_tokens - 1)
        with always_drafting():
            seconds, found = decoding(model, args.new_tokens, **mode, assistant_model=assistant)
        paced, _ = decoding(model, args.new_tokens, **mode, assistant_model=assistant)
        print(
            f"{name}: a plain step takes {step * 1e3:.2f} ms, and a round of {DRAFTS} drafts "
            f"{seconds / found['steps'] / step:.2f} of them, with {found['accepted']} of {found['drafted']} right. "
            f"At its own pace the call has {plain / paced:.1%} of the plain speed.",
            flush=True,
        )

    for name, mode in MODES.items():
        measure(name, mode)
    hotlap.tune(assistant, batch_sizes=[1], backends=args.backends)
    model.generate.drafting.close()  # The next runner takes the settings that were just searched.
    measure("greedy, with a tuned assistant", MODES["greedy"])
    for one in (model, assistant):
        one.get_decoder().norm.weight.data.zero_()
    measure("greedy, where both have zero logits and so agree", MODES["greedy"])
    print(hotlap.report(model).to_dict()["notes"])


def batches(args: argparse.Namespace) -> None:
    """With zero logits every row repeats one token, so all drafts of prompt lookup are right."""
    model = hotlap.tune(shaped(args.target, args.device), backends=args.backends)
    model.get_decoder().norm.weight.data.zero_()
    for rows in (1, 2, 8, 16):
        prompt = random_prompt(model, PROMPT_TOKENS, [0] * rows)
        plain, _ = decoding(model, args.new_tokens, **prompt)
        with always_drafting():
            options = {"prompt_lookup_num_tokens": DRAFTS}
            seconds, found = decoding(model, args.new_tokens, **prompt, **options)
        cost = seconds / (found["steps"] / rows) / (plain / (args.new_tokens - 1))
        print(
            f"{rows} rows: {found['drafted'] / found['steps']:.1f} drafts each cost {cost:.2f} plain steps", flush=True
        )


def acceptance(args: argparse.Namespace) -> None:
    name = "openai-community/gpt2"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    assistant = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    hotlap.tune(model, backends=["eager"], batch_sizes=[1])

    def answer(seed: int, **options: Any) -> torch.Tensor:
        torch.manual_seed(seed)
        prompt = tokenizer(TEXTS[seed], return_tensors="pt")
        return model.generate(**prompt, **options, max_new_tokens=48, eos_token_id=None, pad_token_id=0)

    for name, mode in MODES.items():
        before = tally(model)
        plain = [answer(seed, **mode) for seed in range(len(TEXTS))]
        with always_drafting():
            drafted = [answer(seed, **mode, assistant_model=assistant) for seed in range(len(TEXTS))]
        found = tally(model) - before
        print(
            f"{name}: {found['accepted'] / found['drafted']:.0%} of {found['drafted']} drafts accepted, "
            f"{1 + found['accepted'] / found['steps']:.2f} tokens a step; "
            f"{sum(map(torch.equal, plain, drafted))} of {len(TEXTS)} texts are those without drafts",
            flush=True,
        )
        if mode["do_sample"]:
            print_chances(model, assistant, [ids[0] for ids in plain], mode)


@torch.no_grad()
def print_chances(model: Any, assistant: Any, texts: list[torch.Tensor], mode: dict[str, Any]) -> None:
    """That a draft is right: with shared noise, and with rejection sampling, which is the most that any rule has."""

    def probabilities(one: Any) -> torch.Tensor:
        scores = torch.cat([one(ids[None]).logits[0, -49:-1] for ids in texts]) / mode["temperature"]
        return scores.masked_fill(scores < scores.topk(mode["top_k"]).values[:, -1:], -torch.inf).softmax(-1)

    p, q = probabilities(model), probabilities(assistant)
    noises = (torch.empty_like(p).exponential_() for _ in range(16))
    shared = statistics.mean(
        float(((p / noise).argmax(-1) == (q / noise).argmax(-1)).float().mean()) for noise in noises
    )
    print(f"  a first draft: {shared:.1%} with shared noise, {torch.minimum(p, q).sum(-1).mean():.1%} at most")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rounds, batches, acceptance)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--target", default=str(HERE / "llama-3.1-8b"), help="a folder with a config.json")
    parser.add_argument("--assistant", default=str(HERE / "llama-3.2-1b"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--backends", nargs="+")
    parser.add_argument("--new_tokens", type=int, default=128)
    arguments = parser.parse_args()
    parts[arguments.part](arguments)

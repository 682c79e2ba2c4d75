"""Times TRL's GRPOTrainer with a LoRA on all linear layers, first stock and then tuned. It needs no network.

Usage: python benchmarks/training.py [SHAPE] [--steps 3] [--tokens 256] [--output FILE.json]

Each runs in a process of its own, on the same random weights. Times are medians, without a first step that warms up.
Peak memory is that of all steps, so it holds what tuning keeps; tuning's own peak is given beside it.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import hotlap
from hotlap.bench.loading import load_config, load_model
from hotlap.bench.spec import ModelSpec

ON_GPU = torch.cuda.is_available()
SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def take_peak_memory() -> dict[str, int] | None:
    """CUDA graphs' pools show only in what is reserved."""
    if not ON_GPU:
        return None
    peak = {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[float] = []
        self.rollouts: list[float] = []
        self.shapes: list[tuple[int, ...]] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append(now() - self.start)

    def timed(self, generate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def call(**arguments: Any) -> torch.Tensor:
            start = now()
            tokens = generate(**arguments)
            self.rollouts.append(now() - start)
            self.shapes.append(tuple(tokens[:, arguments["input_ids"].shape[1] :].shape))
            return tokens

        return call


def make_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    words = [*SPECIAL_TOKENS, *(f"w{number}" for number in range(len(SPECIAL_TOKENS), vocab_size))]
    inner = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<pad>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", bos_token="<s>", eos_token="</s>", padding_side="left"
    )


def reward(completions: list[str], **_: Any) -> list[float]:
    return [float(text.count("7")) for text in completions]


def make_trainer(options: argparse.Namespace, folder: str) -> GRPOTrainer:
    spec = ModelSpec(options.shape, random_weights=True)
    config = load_config(spec)
    num_steps = 1 + options.steps
    ids = torch.randint(
        len(SPECIAL_TOKENS),
        config.vocab_size,
        (num_steps * options.prompts, options.prompt_tokens),
        generator=torch.Generator().manual_seed(0),
    )
    dataset = Dataset.from_dict({"prompt": [" ".join(f"w{one}" for one in row) for row in ids.tolist()]})
    arguments = GRPOConfig(
        output_dir=folder,
        max_steps=num_steps,
        num_generations=options.completions,
        per_device_train_batch_size=options.completions,
        gradient_accumulation_steps=options.prompts,
        max_completion_length=options.tokens,
        use_cpu=not ON_GPU,
        bf16=ON_GPU,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    tokenizer = make_tokenizer(config.vocab_size)
    return GRPOTrainer(
        load_model(spec, config), reward, arguments, dataset, processing_class=tokenizer, peft_config=lora
    )


def measure(options: argparse.Namespace, is_tuned: bool) -> dict[str, Any]:
    result: dict[str, Any] = {"device": torch.cuda.get_device_name() if ON_GPU else "cpu"}
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(options, folder)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        model = trainer.model
        if is_tuned:
            hotlap.tune(model, backends=options.backends)
        result["peak_before_training"] = take_peak_memory()
        model.generate = clock.timed(model.generate)  # PEFT's method, around the one that is tuned
        trainer.train()

    shape = options.prompts * options.completions, options.tokens
    if clock.shapes != [shape] * len(clock.steps):
        raise SystemExit(f"expected one rollout of {shape} in each step, and got {clock.shapes}")
    if is_tuned:
        report = result["report"] = hotlap.report(model).to_dict()
        if report["calls"] != {"tuned": len(clock.steps), "fallback": 0}:
            raise SystemExit(f"a rollout ran the stock code: {report['fallback_reasons']}")
    return result | {"rollout_seconds": clock.rollouts, "step_seconds": clock.steps, "peak": take_peak_memory()}


def show(stock: dict[str, Any], tuned: dict[str, Any]) -> None:
    report = tuned["report"]
    winners = ", ".join(f"{graph['name']}: {graph['winner']}" for graph in report["graphs"])
    print(f"{tuned['device']}; {winners}; tuned in {report['tuning_seconds']:.1f} s", *report["notes"], sep="\n")
    print(f"{'':28}{'stock':>10}{'tuned':>10}")
    for name in ("rollout", "step"):
        before, after = (statistics.median(one[f"{name}_seconds"][1:]) for one in (stock, tuned))
        print(f"{f'{name}, s':28}{before:10.3f}{after:10.3f}{before / after:9.1f}x")
    if ON_GPU:
        for kind in ("allocated", "reserved"):
            before, after = (one["peak"][kind] / 1e9 for one in (stock, tuned))
            print(f"{f'peak {kind}, GB':28}{before:10.2f}{after:10.2f}{after - before:+10.2f}")
            print(f"{'  while tuning':38}{tuned['peak_before_training'][kind] / 1e9:10.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", nargs="?", default=str(Path(__file__).parent / "llama-3.2-1b"))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--completions", type=int, default=8, help="of each prompt")
    parser.add_argument("--prompt_tokens", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256, help="of each completion")
    parser.add_argument("--backends", nargs="+")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    results = {}
    for name in ("stock", "tuned"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(measure, options, name == "tuned").result()
    show(**results)
    if options.output:
        options.output.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

"""Compares `hotlap generate` with `hotlap.generate` on the "ragged" workload, with random weights.

python benchmarks/generate_command.py [MODEL_FOLDER] [--rounds 3]

They take turns on one tuned model. The command's time is all of it but loading and tuning: reading the file, the
engine, and writing the answers to disk.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import GenerationConfig

import hotlap
from hotlap.bench import calls
from hotlap.bench.loading import load_config, load_model
from hotlap.bench.session import working_on
from hotlap.bench.spec import ModelSpec
from hotlap.bench.workloads import LENGTHS
from hotlap.cli import app
from hotlap.tuning.timing import clock

SAMPLING = [f"--{name}={value}" for name, value in calls.SAMPLING.items() if name != "do_sample"]


def time_command(model: Any, folder: str, requests: list[calls.Request], flags: list[str]) -> float:
    never = model.get_input_embeddings().weight.shape[0]  # As an EOS, it is checked for and cannot occur.
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "in.jsonl")
        output = Path(scratch, "out.jsonl")
        source.write_text("".join(json.dumps(request | {"eos_token_id": never}) + "\n" for request in requests))
        words = ["generate", str(source), f"--output={output}", f"--model_id={folder}", "--random_weights", *flags]
        with mock.patch("hotlap.serve.files.answering.tuned_model", return_value=model):
            seconds = clock(lambda: app(words, standalone_mode=False), model.device)
        counts = [json.loads(line)["completion_tokens"] for line in output.read_text().splitlines()]
    assert counts == [request["max_new_tokens"] for request in requests]
    return seconds


def compare(model: Any, folder: str, rounds: int, size: int) -> None:
    lengths = LENGTHS["ragged"][:size]
    tokens = sum(pair.osl for pair in lengths)
    flags = [*SAMPLING, *["--device=cpu"] * (model.device.type == "cpu")]
    shares = []
    for turn in range(rounds + 1):
        requests = calls.random_requests(model, lengths, seed=turn)
        library = calls.time_continuous(model, requests, calls.SAMPLING)
        command = time_command(model, folder, requests, flags)
        name = f"round {turn}" if turn else "warm-up"
        print(f"{name}: hotlap.generate {tokens / library:,.0f} tokens/s, the command {tokens / command:,.0f}")
        shares += [library / command] if turn else []
    assert hotlap.report(model).to_dict()["calls"]["fallback"] == 0
    print(f"the command reaches {statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", default=str(Path(__file__).with_name("llama-3.1-8b")))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=len(LENGTHS["ragged"]), help="fewer, for a trial")
    parser.add_argument("--backends", default="eager,fused")
    arguments = parser.parse_args()
    spec = ModelSpec(arguments.folder, random_weights=True)
    with working_on(None):
        model = load_model(spec, load_config(spec))
        model.generation_config = GenerationConfig()
        hotlap.tune(model, backends=arguments.backends.split(","))
        compare(model, arguments.folder, arguments.rounds, arguments.requests)


if __name__ == "__main__":
    main()

"""Tunes and saves a model with empty compiler caches, and then times loading it in a new process.

Usage: python benchmarks/saving.py MODEL [--random_weights] [--strategy NAME]

MODEL is a Hub name or a folder: a causal language model, or a text encoder. A time is that of `hotlap.load` and of
the first call after it, without the imports of torch and transformers or the loading of the weights.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def step(options: argparse.Namespace) -> None:
    import torch
    from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM

    import hotlap

    config, gpu = AutoConfig.from_pretrained(options.model), torch.cuda.is_available()
    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING
    kind, dtype = AutoModel if encoder else AutoModelForCausalLM, torch.bfloat16 if gpu else torch.float32
    torch.manual_seed(0)
    with torch.device("cuda" if gpu else "cpu"):
        if options.random_weights:
            model = kind.from_config(config, dtype=dtype).eval()
        else:
            model = kind.from_pretrained(options.model, dtype=dtype)
        ids = torch.randint(1000, (1, 32))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    start = time.perf_counter()
    if options.step == "tune":
        hotlap.tune(model, [inputs], batch_sizes=[1, 8] if encoder else None, strategy=options.strategy)
    else:
        hotlap.load(model, options.file)
    with torch.no_grad():
        (model(**inputs)[0] if encoder else model.generate(**inputs, max_new_tokens=4)).cpu()
    seconds, report = time.perf_counter() - start, hotlap.report(model).to_dict()
    if options.step == "tune":
        hotlap.save(model, options.file)
    winners, size = [graph["winner"] for graph in report["graphs"]], options.file.stat().st_size
    print(
        f"{options.model} {options.step}: {seconds:.1f} s", winners, report["calls"], report["notes"], f"{size} bytes"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--random_weights", action="store_true")
    parser.add_argument("--strategy", default="latency")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        step(options)
        return
    with tempfile.TemporaryDirectory() as folder:
        caches = {f"{name}_CACHE_DIR": f"{folder}/{name}" for name in ("TORCHINDUCTOR", "TRITON", "HOTLAP")}
        for name in ("tune", "load"):
            command = [sys.executable, *sys.argv, "--step", name, "--file", f"{folder}/tuned.hotlap"]
            subprocess.run(command, env=os.environ | caches, check=True)


if __name__ == "__main__":
    main()

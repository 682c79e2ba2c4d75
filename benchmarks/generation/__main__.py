"""Measures everything in docs/performance.md, in parts of under 8 minutes each.

python benchmarks/generation PART...

The part `family` takes a shape in benchmarks/, or any folder, and perhaps a load:
family:gemma-3-4b, family:gpt2:128,512 or family:gpt-oss-20b:ragged.
Three more may take one: first-token:qwen3.5-9b, int4-batch:phi-3-mini or without-originals:llama-3.1-8b:fp8.
"""

import sys

import families
import features
import limits
import real_weights
import shapes
import step_account

PARTS = {
    # On a GPU, with random weights.
    "tuning": limits.tuning,
    "speed": limits.speed,
    "family": families.family,
    "workloads": limits.workloads,
    "against-stock": limits.against_stock,
    "quantized": limits.quantized,
    "without-originals": limits.without_originals,
    "int4-batch": limits.int4_batch,
    "small-models": limits.small_models,
    "first-token": limits.first_token,
    "long-context": limits.long_context,
    "drafts": limits.drafts,
    "kernels": step_account.kernels,
    "features": features.phi3,
    "sampling": features.sampling,
    "lora": features.lora,
    "mixed-adapters": features.mixed_adapters,
    # On a CPU, with real weights.
    "cpu": real_weights.speed,
    "batching": real_weights.batching,
    "perplexity": real_weights.perplexity,
    "acceptance": real_weights.acceptance,
}

if __name__ == "__main__":
    if not sys.argv[1:] or not {part.split(":")[0] for part in sys.argv[1:]} <= set(PARTS):
        sys.exit(f"name one or more parts: {' '.join(PARTS)}")
    for part in sys.argv[1:]:
        print(f"== {part}", flush=True)
        name, *arguments = part.split(":")
        PARTS[name](*arguments)
        shapes.free_memory()

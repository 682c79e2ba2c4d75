"""Compiles the fused step of real shapes for a card that need not be there, and prints what each kernel needs.

python -m tests.kernels.compile_for_card CAPABILITY PROCESSORS SHARED_MEMORY SHAPE:BATCH:DTYPE[:FORMAT]...
"""

import json
import sys
from pathlib import Path

import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM
from triton.backends.compiler import GPUTarget

from hotlap.kernels.settings import Card
from hotlap.llm.architectures import read_weights
from hotlap.llm.fused import FusedStep
from hotlap.llm.fused_prefill import FusedPrefill
from hotlap.llm.quantize import Quantized
from hotlap.llm.state import Layout, State


class AbsentCard:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


@torch.no_grad()
def compile_step(card, shape, batch, dtype, quantize=None):
    config = AutoConfig.from_pretrained(Path(__file__).parents[2] / "benchmarks" / shape)
    config.num_hidden_layers = 1
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    heads, size = config.num_key_value_heads, model.model.layers[0].self_attn.head_dim
    state = State(Layout(((heads, size, heads, size),), (None,), dtype, torch.device("meta")), batch, 512)
    state.frequencies = model.model.rotary_emb.inv_freq.float()

    kernels, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, **kwargs: kernels.append(run(self, *args, **kwargs | {"warmup": True}))
    try:
        step = FusedStep(read_weights(Quantized(model, quantize).twin if quantize else model), card)
        step.launch(state)
        if batch == 1:
            step.launch_span(state, state.stage(state.tokens, 5))
        if not quantize:
            FusedPrefill(read_weights(model), card, model.model.rotary_emb).launch(state, state.tokens)
    finally:
        triton.JITFunction.run = run
    return kernels


if __name__ == "__main__":
    card = Card(*map(int, sys.argv[1:4]))
    Quantized._look = lambda self: None  # Weights on the meta device have no values to sum.
    triton.runtime.driver.set_active(AbsentCard(card.capability))
    for job in sys.argv[4:]:
        shape, batch, dtype, *quantize = job.split(":")
        for kernel in compile_step(card, shape, int(batch), getattr(torch, dtype), *quantize):
            overlaps = "griddepcontrol" in kernel.asm["ptx"]
            print(json.dumps({"job": job, "name": kernel.name, "shared": kernel.metadata.shared, "overlaps": overlaps}))

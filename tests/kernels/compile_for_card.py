"""Compiles the fused step of real shapes for a card that need not be there, and prints what each kernel needs.

python -m tests.kernels.compile_for_card CAPABILITY PROCESSORS SHARED_MEMORY SHAPE:BATCH:DTYPE[:FORMAT]... [others]

A shape is a folder in benchmarks/, or "tiny-" and a name in tests/models.py.
A format is one of `quantize`, or "packed-" and a name in tests/kernels/packings.py.
With a batch of "last", a lone row gets the last of each role's options, and not the first.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from hotlap.engine.batch import InputBuffers
from hotlap.engine.kv_cache import CacheSpec, KVCache, Paged, Recurrent
from hotlap.kernels.experts import Experts, Stack
from hotlap.kernels.gather import append_and_gather
from hotlap.kernels.low_rank import LowRank, expand
from hotlap.kernels.mixed_low_rank import MixedLowRank, mixed_low_rank
from hotlap.kernels.norm import Norm, normalize_qk
from hotlap.kernels.sampling import sample
from hotlap.kernels.search import each_option
from hotlap.kernels.settings import Card
from hotlap.kernels.unpack import unpack_rows
from hotlap.layers.attention import Attention
from hotlap.layers.base import pieces_of
from hotlap.layers.decoder import DRAFTS, FusedRunner, decode_shape
from hotlap.layers.delta_net import DeltaNet
from hotlap.layers.packed import PackedLinear
from hotlap.layers.quantized_experts import PackedExperts
from hotlap.llm.quantize import Quantized
from hotlap.models.experts import is_experts, read_experts
from hotlap.models.registry import read_model
from tests.kernels.packings import random_packed
from tests.models import tiny, two_layers

META = torch.device("meta")
META_ROWS = torch.empty(128, 4096, device=META)


class AbsentCard:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def pack(model, name):
    """A mixture's experts, or else the layers' projections."""
    experts = [path for path, layer in model.named_modules() if is_experts(layer)]
    for path in experts:
        dense = read_experts(model.get_submodule(path))
        stacks = [Stack(random_packed(name, *one.weight.shape, device=META), one.bias) for one in dense[:2]]
        model.set_submodule(path, PackedExperts(Experts(*stacks, *dense[2:])))
    for path, layer in list(model.model.named_modules()):
        if type(layer) is torch.nn.Linear and not experts:
            packed = random_packed(name, *layer.weight.shape, device=META)
            model.model.set_submodule(path, PackedLinear(packed, layer.bias, model.dtype))


@torch.no_grad()
def compile_step(card, shape, batch, dtype, quantize=None):
    model = tiny(shape[5:], dtype) if shape.startswith("tiny-") else two_layers(shape, dtype, "meta")
    if is_packed := bool(quantize and quantize.startswith("packed-")):
        pack(model, quantize.removeprefix("packed-"))
    decoder = read_model(Quantized(model, quantize).twin if quantize and not is_packed else model)
    heads = {one.layer: one.heads for one in pieces_of(decoder) if isinstance(one, Attention)}.values()
    paged = tuple(Paged(*(one.kv_heads, one.head_dim) * 2) for one in heads)
    recurrent = tuple(Recurrent(0, *one.heads.shapes) for one in pieces_of(decoder) if isinstance(one, DeltaNet))
    cache = KVCache(CacheSpec(paged, dtype, model.device, recurrent))
    runner = FusedRunner(decoder, card)
    if batch == "last":
        settings = each_option(runner.launch.options(1))[-1]
        runner(InputBuffers(cache.num_groups, model.device).load([], decode_shape(1)), cache, settings)
        return
    batch = int(batch)
    shapes = [decode_shape(batch), *[DRAFTS] * (batch == 1), *runner.prefill_buckets()[-1:] * (not quantize)]
    if is_packed:
        shapes = [decode_shape(batch)]
        unpack_rows(random_packed(quantize.removeprefix("packed-"), 256, 4096, device=META), 0, META_ROWS.to(dtype))
    for one in shapes:
        runner.logits(runner(InputBuffers(cache.num_groups, model.device).load([], one), cache)[:batch])


def compile_others(card):
    logits, entries = torch.empty(2, 151936, device=META), torch.empty(2, 4, 1, 96, device=META, dtype=torch.half)
    sample(logits.bfloat16(), logits[:, :6], logits, logits.char())
    append_and_gather._init_fn(entries, entries, logits.long()[0], logits.long()[:, :256], 16)
    x, norm = torch.empty(2, 4096, device=META, dtype=torch.half), Norm(torch.empty(1024, device=META), 1e-6)
    normalize_qk(x, norm, norm, pdl=card.pdl)
    adapter = LowRank(torch.empty(16, 4096, device=META), torch.empty(1024, 16, device=META), 1.0)
    mixed_low_rank(x, MixedLowRank.of(logits.int()[0], [[adapter, None]], [1024, 512]), pdl=card.pdl)
    for tokens in (1, 2):
        expand(torch.empty(tokens, tokens, 16, device=META), [(0, adapter)], 1024, pdl=card.pdl)


def compiled_by(function, *arguments):
    kernels, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, **kwargs: kernels.append(run(self, *args, **kwargs | {"warmup": True}))
    try:
        function(*arguments)
    finally:
        triton.JITFunction.run = run
    return kernels


if __name__ == "__main__":
    card = Card(*map(int, sys.argv[1:4]))
    Quantized._look = lambda self: None  # Weights on the meta device have no values to sum.
    triton.runtime.driver.set_active(AbsentCard(card.capability))
    for job in sys.argv[4:]:
        if job == "others":
            kernels = compiled_by(compile_others, card)
        else:
            shape, batch, dtype, *quantize = job.split(":")
            kernels = compiled_by(compile_step, card, shape, batch, getattr(torch, dtype), *quantize)
        for kernel in kernels:
            facts = {"shared": kernel.metadata.shared, "pdl": "griddepcontrol" in kernel.asm["ptx"]}
            facts["flushes"] = "fma.rn.ftz" in kernel.asm["ptx"]
            print(json.dumps({"job": job, "name": kernel.name, **facts}))

"""What sampling, streaming and an adapter cost, and the accuracy past a sliding window."""

import functools
import itertools
import statistics
import threading
from typing import Any

import torch
from shapes import LLAMA_1B, PHI3, generate, load, tuned
from tokenizers import Tokenizer, models
from transformers import DynamicCache, PreTrainedTokenizerFast, TextIteratorStreamer

import hotlap
from hotlap.engine.mode import inference
from hotlap.hf.forward import Forward
from hotlap.tuning.reference import upcast
from hotlap.tuning.timing import clock
from hotlap.tuning.verify import relative_error


@functools.cache
def tokenizer(size: int) -> PreTrainedTokenizerFast:
    words = models.WordLevel({f"w{index}": index for index in range(size)}, "w0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words))


def stream(model: Any, isl: int, osl: int, seed: int) -> None:
    """As a chat server does: one thread generates, and another reads the text."""
    streamer = TextIteratorStreamer(tokenizer(model.config.vocab_size), skip_prompt=True, timeout=60)
    thread = threading.Thread(target=generate, args=(model, isl, osl, seed), kwargs={"streamer": streamer})
    thread.start()
    assert len("".join(streamer).split()) == osl
    thread.join()


def speed(name: str, model: Any, call: Any = generate, base: float | None = None, **options: Any) -> float:
    call(model, 128, 8, 0, **options)
    times = [clock(lambda seed=seed: call(model, 128, 1024, seed, **options), model.device) for seed in (1, 2)]
    assert hotlap.report(model).to_dict()["calls"]["fallback"] == 0
    result = 1024 / statistics.mean(times)
    print(f"{name}: {result:.1f} tokens/s" + (f", {result / base:.1%}" if base else ""), flush=True)
    return result


def check_past_the_window(model: Any) -> None:
    out = generate(model, 2000, 512, return_dict_in_generate=True, output_logits=True)
    ids, logits = out.sequences, torch.stack(out.logits, 1)
    forward, pads = Forward(model), ids.new_zeros(1)
    del out
    with inference(model.device):
        cache = DynamicCache(config=model.config)
        spans = itertools.pairwise([0, *range(2000, ids.shape[1])])
        stock = torch.cat([forward.span(ids[:, start:end], start, pads, False, cache) for start, end in spans], 1)
        with upcast(model, torch.float32):
            reference = forward.span(ids[:, :-1], 0, pads, False, None, keep=512)
    past = slice(model.config.sliding_window - 2000 + 1, None)
    ours, theirs = (relative_error([one[:, past]], [reference[:, past]]) for one in (logits, stock))
    print(f"2000,512, logits past the window against float32: tuned {ours:.2%}, stock {theirs:.2%}")
    assert ours <= 1.5 * theirs


def phi3() -> None:
    model = tuned(PHI3)
    greedy = speed("greedy", model)
    speed("sampling", model, base=greedy, do_sample=True, temperature=0.7, top_p=0.9, top_k=50)
    speed("streaming", model, stream, base=greedy)
    check_past_the_window(model)


def sampling() -> None:
    """On a small model with a large vocabulary, where it costs most."""
    model = tuned(LLAMA_1B)
    greedy = speed("greedy", model)
    for top_k in (50, 0):
        options = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": top_k}
        speed(f"temperature 0.6, top-p 0.9, top-k {top_k}", model, base=greedy, **options)


def lora() -> None:
    from peft import LoraConfig, get_peft_model

    model = hotlap.tune(load("llama-2-7b"), batch_sizes=[1])
    plain = speed("Llama-2-7B", model)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapter = LoraConfig(r=16, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    model = hotlap.tune(get_peft_model(hotlap.untune(model), adapter).eval(), batch_sizes=[1])
    speed("with an unmerged rank-16 LoRA", model, base=plain)


def mixed_adapters(rows: int = 32, new_tokens: int = 256) -> None:
    """Four adapters on all linear layers against one, through PEFT's own `generate`."""
    from peft import LoraConfig, get_peft_model

    def adapter() -> LoraConfig:
        return LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")

    names = ["a", "b", "c", "d"]
    model = get_peft_model(load(LLAMA_1B), adapter(), names[0])
    for name in names[1:]:
        model.add_adapter(name, adapter())
    hotlap.tune(model.eval(), batch_sizes=[rows])

    def seconds(seed: int, **options: Any) -> float:
        return clock(lambda: generate(model, 128, new_tokens, seed, rows, **options), model.device)

    _, *rounds = ((seconds(seed), seconds(seed, adapter_names=names * (rows // 4))) for seed in range(4))
    one, four = (rows * new_tokens / statistics.median(times) for times in zip(*rounds, strict=True))
    found = hotlap.report(model).to_dict()
    print(f"one adapter: {one:,.0f} tokens/s; four: {four:,.0f}, {four / one:.0%}; {found['calls']} {found['notes']}")

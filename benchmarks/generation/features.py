"""What sampling, streaming and an adapter cost, and the accuracy past a sliding window."""

import functools
import statistics
import threading
from typing import Any

import torch
from shapes import PHI3, generate, load, tuned
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, TextIteratorStreamer

import hotlap
from hotlap.llm.decoders import PlainDecoder, Prompt
from hotlap.llm.forward import Forward
from hotlap.engine.mode import inference
from hotlap.llm.reference_run import ReferenceRun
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
    ids, logits, forward = out.sequences, torch.stack(out.logits, 1), Forward(model)
    del out
    with inference(model.device):
        transcript = ReferenceRun(Prompt(ids[:, :2000], (0,), 512), ids[:, 2000:], logits, None)
        stock = transcript.replay(PlainDecoder(forward, use_cache=True), slice(None))
        with upcast(model, torch.float32):
            reference = forward.span(ids[:, :-1], 0, ids.new_zeros(1), False, None, keep=512)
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


def lora() -> None:
    from peft import LoraConfig, get_peft_model

    model = hotlap.tune(load("llama-2-7b"), batch_sizes=[1])
    plain = speed("Llama-2-7B", model)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapter = LoraConfig(r=16, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    model = hotlap.tune(get_peft_model(hotlap.untune(model), adapter).eval(), batch_sizes=[1])
    speed("with an unmerged rank-16 LoRA", model, base=plain)

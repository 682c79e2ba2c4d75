"""Loads the model that a command names, and refuses early what could not work."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)

from hotlap.bench.limits import MOST_CHARACTERS_PER_POSITION, MOST_LAYERS
from hotlap.bench.prompts import characters
from hotlap.bench.random_weights import random_model
from hotlap.bench.spec import Lengths, ModelSpec, Prompt
from hotlap.errors import HotlapError, describe
from hotlap.gpus.text import parse_device
from hotlap.hf.compat import layer_configs, positions_of

log = logging.getLogger("hotlap")


def load_config(spec: ModelSpec, lengths: Sequence[Lengths] = ()) -> Any:
    name, path = spec.model_id, Path(spec.model_id).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise HotlapError(f'--model_id "{name}": this folder has no config.json')
    if not path.is_dir() and (path.is_file() or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise HotlapError(f'--model_id "{name}" is not a folder: give the folder with config.json, or a Hub name')
    with _explained(name):
        config = AutoConfig.from_pretrained(_location(name), trust_remote_code=False)

    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if encoder or config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        kind = "an encoder-decoder" if config.is_encoder_decoder else "an encoder-only" if encoder else "a"
        raise HotlapError(f'"{name}" is {kind} {config.model_type} model: give a causal language model')
    layers = getattr(config.get_text_config(), "num_hidden_layers", None)
    if isinstance(layers, int) and layers > MOST_LAYERS:
        raise HotlapError(f'"{name}" has {layers:,} layers, over the limit of {MOST_LAYERS:,}: correct its config.json')
    for layer in layer_configs(config):
        heads = [getattr(layer, name, None) for name in ("num_attention_heads", "num_key_value_heads")]
        if isinstance(heads[0], int) and isinstance(heads[1], int) and heads[0] % max(heads[1], 1):
            raise HotlapError(
                f'"{name}": num_key_value_heads must divide num_attention_heads, so correct its config.json'
            )
    positions = positions_of(config)
    for pair in lengths:
        if sum(pair) > positions:
            raise HotlapError(f'"{pair}" makes {sum(pair)} tokens, but "{name}" has {positions} positions: shorten it')
    return config


def load_model(spec: ModelSpec, config: Any, cached_tokens: int = 0) -> Any:
    device = choose_device(spec.device)
    # Most CPUs are far slower in half precision.
    saved = config.dtype if device.type != "cpu" and config.dtype else torch.float32
    dtype = saved if spec.dtype == "auto" else getattr(torch, spec.dtype)
    with _explained(spec.model_id):
        _check_memory(config, dtype, device, cached_tokens)
    log.info("loading %s in %s on %s", spec.model_id, str(dtype).removeprefix("torch."), device)
    if spec.random_weights:
        model = random_model(config, dtype, device)
    else:
        with _explained(spec.model_id):
            model = AutoModelForCausalLM.from_pretrained(_location(spec.model_id), config=config, dtype=dtype)
    if spec.adapter is not None:
        model = _with_adapter(model, spec.adapter)
    return model.to(device).eval()


def load_tokenizer(spec: ModelSpec) -> Any:
    folder = Path(_location(spec.model_id))
    if folder.is_dir() and not any(file.name.startswith(("tokenizer", "vocab", "spiece")) for file in folder.iterdir()):
        raise HotlapError(f'"{spec.model_id}" has no tokenizer files: add them, or use --random_weights and no text')
    with _explained(spec.model_id):
        return AutoTokenizer.from_pretrained(_location(spec.model_id), trust_remote_code=False)


def tokenize(spec: ModelSpec, config: Any, prompts: Sequence[Prompt], new_tokens: int) -> list[list[int]]:
    tokenizer = load_tokenizer(spec)
    positions = positions_of(config)
    vocabulary = config.get_text_config().vocab_size

    def misfit(number: int, length: str) -> HotlapError:
        return HotlapError(
            f'prompt {number} has {length}, and "{spec.model_id}" has {positions} positions for them '
            f"and {new_tokens} new tokens: change it, or lower --max_new_tokens"
        )

    encoded = []
    for number, prompt in enumerate(prompts, 1):
        if characters(prompt) > positions * MOST_CHARACTERS_PER_POSITION:  # Tokenizing it would take long.
            raise misfit(number, f"{characters(prompt):,} characters")
        ids = _encode(tokenizer, prompt, number)
        if not ids or len(ids) + new_tokens > positions:
            raise misfit(number, f"{len(ids)} tokens")
        if max(ids) >= vocabulary:
            raise HotlapError(f"prompt {number} has id {max(ids)}, past the model's vocabulary: use its own tokenizer")
        encoded.append(ids)
    return encoded


def _encode(tokenizer: Any, prompt: Prompt, number: int) -> list[int]:
    if isinstance(prompt, str):
        return tokenizer(prompt, verbose=False)["input_ids"]
    if not tokenizer.chat_template:
        raise HotlapError(f'prompt {number} is a chat, but the tokenizer has no chat template: give it as a "prompt"')
    try:
        return tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=True)["input_ids"]
    except Exception as error:  # A template may raise anything.
        raise HotlapError(f"the chat template refuses prompt {number} ({describe(error)}): correct it") from None


def _location(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


def choose_device(text: str | None) -> torch.device:
    if text == "cpu" or (text is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = parse_device(text) or 0
    if not torch.cuda.is_available() or index >= torch.cuda.device_count():
        raise HotlapError(f"--device {text}: PyTorch sees {torch.cuda.device_count()} GPUs here, so try --device cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _check_memory(config: Any, dtype: torch.dtype, device: torch.device, cached_tokens: int) -> None:
    if getattr(config, "quantization_config", None):
        return
    with torch.device("meta"):
        weights = sum(weight.nbytes for weight in AutoModelForCausalLM.from_config(config, dtype=dtype).parameters())
    cache = 0
    for layer in layer_configs(config):
        if heads := getattr(layer, "num_attention_heads", None):
            size = getattr(layer, "head_dim", None) or layer.hidden_size // heads
            kv_heads = getattr(layer, "num_key_value_heads", None) or heads
            cache += 2 * kv_heads * size * dtype.itemsize * cached_tokens
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if weights + cache > free:
        raise HotlapError(
            f"too little memory on {device}: the weights need {weights / 1e9:.1f} GB and the KV cache "
            f"{cache / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free. Use a smaller model, --dtype or --batch_size"
        )


def _with_adapter(model: Any, adapter: str) -> Any:
    try:
        from peft import PeftModel
    except ImportError:
        raise HotlapError("--adapter needs PEFT: pip install peft") from None
    try:
        return PeftModel.from_pretrained(model, _location(adapter))
    except Exception as error:
        raise HotlapError(
            f'--adapter "{adapter}" did not load ({describe(error)}): give the folder of an adapter for this model'
        ) from None


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    """transformers raises many kinds of error for a model that it cannot load, most of them very long."""
    try:
        yield
    except (HotlapError, MemoryError):
        raise
    except Exception as error:
        text = f"{error} {error.__cause__!r}".lower()
        if Path(_location(name)).is_dir():
            hint = ". To run it from its config alone, pass --random_weights" if "no file named" in text else ""
            cause = f"{describe(error).rstrip('.')}{hint}"
        elif "gated" in text:
            cause = "it is gated: accept its terms on the Hugging Face Hub, and log in with `hf auth login`"
        elif any(sign in text for sign in ("couldn't connect", "offline", "connecterror", "client has been closed")):
            cause = "the Hugging Face Hub cannot be reached, and it is not cached: check the network, or give a folder"
        elif "valid model identifier" in text or "repo id must" in text:
            cause = "it is neither a folder nor a model on the Hugging Face Hub: check the name"
        else:
            cause = describe(error)
        raise HotlapError(f'cannot load "{name}": {cause}') from None

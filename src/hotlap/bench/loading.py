"""Loads the model that a command names, and refuses early what could not work."""

import contextlib
import functools
import importlib.util
import json
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    ProcessorMixin,
)

from hotlap.bench.adapters import inject_adapter, is_for_the_whole_model, with_adapter
from hotlap.bench.chat_template import for_plain_text
from hotlap.bench.limits import MOST_CHARACTERS_PER_POSITION, MOST_LAYERS
from hotlap.bench.memory import check_memory
from hotlap.bench.prompts import characters
from hotlap.bench.random_weights import random_model
from hotlap.bench.spec import Form, Lengths, ModelSpec, Prompt
from hotlap.errors import HotlapError, describe
from hotlap.gpus.text import parse_device
from hotlap.hf.compat import layer_configs, positions_of
from hotlap.llm.in_place import quantize_in_place
from hotlap.llm.quantize import check_format
from hotlap.tuning.memory import release_memory
from hotlap.tuning.saved import Archive

log = logging.getLogger("hotlap")

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def load_config(spec: ModelSpec, lengths: Sequence[Lengths] = ()) -> Any:
    name = spec.model_id
    if (base := _base_of(spec)) is None:
        config = _read_config(name, "--model_id")
    else:
        try:
            config = _read_config(base, "its base model")
        except HotlapError as error:
            raise HotlapError(
                f'"{name}" is an adapter, and {error}. Correct base_model_name_or_path in its {ADAPTER_CONFIG}, '
                f"or pass --model_id BASE --adapter {name}"
            ) from None

    encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    generates = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or takes_images(config)
    if encoder or config.is_encoder_decoder or not generates:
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


def takes_images(config: Any) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def saved_form(path: Path, config: Any) -> Form:
    """That of the model from which `tune --save` wrote this file."""
    data = Archive.read(path).data
    choices, target = data.get("language_model", {}), data.get("report", {}).get("target")
    check_format(choices.get("quantize"))
    with_images = takes_images(config) and MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__ == target
    return Form(choices.get("quantize"), choices.get("keep_original", True), with_images, is_saved=True)


def _read_config(name: str, role: str) -> Any:
    path = Path(name).expanduser()
    if path.is_dir() and not (path / "config.json").is_file():
        raise HotlapError(f'{role} "{name}": this folder has no config.json')
    if not path.is_dir() and (path.is_file() or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise HotlapError(f'{role} "{name}" is not a folder: give the folder with config.json, or a Hub name')
    with _explained(name):
        return AutoConfig.from_pretrained(_location(name), trust_remote_code=False)


def _base_of(spec: ModelSpec) -> str | None:
    """The base model's name, if --model_id is a folder that holds only an adapter."""
    name = spec.model_id
    folder = Path(name).expanduser()
    if not (folder / ADAPTER_CONFIG).is_file() or (folder / "config.json").is_file():
        return None
    try:
        settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except (OSError, ValueError) as error:
        raise HotlapError(
            f"cannot read {folder / ADAPTER_CONFIG} ({describe(error)}): save the adapter again"
        ) from None
    if not isinstance(settings, dict) or "peft_type" not in settings:
        raise HotlapError(f"{folder / ADAPTER_CONFIG} has no peft_type: save the adapter again")
    base = settings.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise HotlapError(f'the adapter "{name}" names no base model: pass --model_id BASE --adapter {name}')
    if spec.random_weights:
        raise HotlapError(
            f'"{name}" is an adapter, which has no config for --random_weights: pass --model_id {base} --adapter {name}'
        )
    if spec.adapter is not None:
        raise HotlapError(f'"{name}" is an adapter already: leave --adapter out, or pass --model_id {base}')
    if settings.get("num_virtual_tokens") or settings.get("alora_invocation_tokens"):
        raise HotlapError(f'"{name}" works on the prompt: pass --model_id {base} --adapter {name}')
    if not any((folder / file).is_file() for file in ADAPTER_WEIGHTS):
        raise HotlapError(f'the adapter "{name}" has no {ADAPTER_WEIGHTS[0]}: save it again')
    if importlib.util.find_spec("peft") is None:
        raise HotlapError(f'"{name}" is an adapter, which needs PEFT: pip install peft')
    return base


def load_model(
    spec: ModelSpec,
    config: Any,
    cached_tokens: int = 0,
    form: Form | None = None,
    adapt: Callable[[Any], Any] = lambda model: model,
    further: Iterable[Path] = (),
) -> Any:
    """`adapt` adds the `further` adapters, which has to happen while the original layers are there."""
    form, device = form or Form(), choose_device(spec.device)
    if form.replaces_weights and getattr(config, "quantization_config", None):
        raise HotlapError(f'"{spec.model_id}" is quantised already: leave out --quantize and --no_keep_original')
    # Most CPUs are far slower in half precision.
    saved = config.dtype if device.type != "cpu" and config.dtype else torch.float32
    dtype = saved if spec.dtype == "auto" else getattr(torch, spec.dtype)
    base = _base_of(spec)
    adapters = [_location(str(one)) for one in (base and spec.model_id, spec.adapter, *further) if one]
    auto_class = AutoModelForImageTextToText if _loads_whole(config, form, adapters) else AutoModelForCausalLM
    with _explained(spec.model_id):
        originals_fit = check_memory(auto_class, config, dtype, device, cached_tokens, form)
    log.info("loading %s in %s on %s", spec.model_id, str(dtype).removeprefix("torch."), device)
    if spec.random_weights:
        model = random_model(config, dtype, device if originals_fit else torch.device("cpu"), auto_class)
    else:
        with _explained(base or spec.model_id):
            load = auto_class.from_pretrained
            if not form.is_stock and _stays_packed(config, device):
                from hotlap.hf.checkpoints.loading import from_pretrained

                load = functools.partial(from_pretrained, auto_class)
            model, info = load(_location(base or spec.model_id), config=config, dtype=dtype, output_loading_info=True)
        if missing := sorted(info["missing_keys"]):
            problem = f'"{base or spec.model_id}" has no weights for {missing[0]}, so its answers would be random'
            if form.gives_answers:
                raise HotlapError(f"{problem}: give a whole checkpoint of a causal language model")
            log.warning("hotlap: %s.", problem)
    bare = model
    if base is not None:
        inject_adapter(model, _location(spec.model_id), base)
    if spec.adapter is not None:
        model = with_adapter(model, _location(spec.adapter))
    if form.quantize is None or form.keep_original:
        return adapt(model.to(device).eval())
    model = adapt(model.eval())
    log.info("quantising it to %s, one layer at a time", form.quantize)
    try:
        quantize_in_place(bare, form.quantize, device)
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        raise HotlapError(f'"{spec.model_id}" cannot be quantised ({describe(error)}): leave --quantize out') from None
    release_memory()  # The commands go on to freeze the collector.
    return model.to(device)


def _loads_whole(config: Any, form: Form, adapters: list[str]) -> bool:
    """With its encoder of images. Adapters and a quantised checkpoint's config name layers by their whole paths."""
    if not takes_images(config):
        return False
    if form.takes_images or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return True
    if form.is_saved:
        return False
    return bool(getattr(config, "quantization_config", None)) or any(map(is_for_the_whole_model, adapters))


def _stays_packed(config: Any, device: torch.device) -> bool:
    """Only `fused` is fast on packed weights."""
    if not (getattr(config, "quantization_config", None) and _has_fused(device)):
        return False
    from hotlap.models.registry import is_known

    return is_known(config)


def _has_fused(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None


def load_tokenizer(spec: ModelSpec, config: Any = None) -> Any:
    """With the config of a vision-language model, its chat template is made to take plain text."""
    name = spec.model_id
    base = _base_of(spec)
    if base is not None and _lacks_tokenizer(name):
        name = base
    if _lacks_tokenizer(name):
        other = "use --random_weights and no text" if base is None else f"save the tokenizer in {spec.model_id}"
        raise HotlapError(f'"{name}" has no tokenizer files: add them, or {other}')
    with _explained(name):
        tokenizer = AutoTokenizer.from_pretrained(_location(name), trust_remote_code=False)
        if takes_images(config):
            # The processor itself may need packages that text does not.
            processors = ProcessorMixin.get_processor_dict(_location(name))[0].get("chat_template")
            tokenizer.chat_template = for_plain_text(tokenizer, tokenizer.chat_template or processors)
    return tokenizer


def load_processor(spec: ModelSpec) -> Any:
    name = spec.model_id
    if _lacks_processor(name):
        name = _base_of(spec) or name
    if _lacks_processor(name):
        raise HotlapError(f'"{name}" has no processor files, which images need: save its processor in that folder')
    with _explained(name):
        return AutoProcessor.from_pretrained(_location(name), trust_remote_code=False)


def _lacks_processor(name: str) -> bool:
    folder = Path(_location(name))
    return folder.is_dir() and not any(folder.glob("*processor_config.json"))


def _lacks_tokenizer(name: str) -> bool:
    folder = Path(_location(name))
    starts = ("tokenizer", "vocab", "spiece")
    return folder.is_dir() and not any(file.name.startswith(starts) for file in folder.iterdir())


def tokenize(spec: ModelSpec, config: Any, prompts: Sequence[Prompt], new_tokens: int) -> list[list[int]]:
    tokenizer = load_tokenizer(spec, config)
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

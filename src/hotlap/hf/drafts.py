"""Reads which drafts a `generate` call asks for, and raises `Unsupported` for the kinds that are not served."""

from typing import Any, NamedTuple

from hotlap.engine.prompt_lookup import Lookup
from hotlap.engine.speculation import MOST_DRAFTS
from hotlap.errors import Unsupported
from hotlap.hf.compat import without_peft

_NOT_SERVED = {
    "assistant_early_exit": "drafts from an early exit",
    "use_mtp": "drafts by multi-token prediction",
    "speculation_type": "another kind of drafts",
    "assistant_ensemble_weight": "a mixture of both models' distributions",
}
_READ_THE_TARGET = ("Gemma4Assistant", "Gemma4UnifiedAssistant")  # the names by which `generate` tells them


class Assistance(NamedTuple):
    model: Any
    num_drafts: int


def screen_drafts(model: Any, config: Any, arguments: dict[str, Any]) -> None:
    """For a call in the mode of assisted generation."""
    for name, what in _NOT_SERVED.items():
        if (value := getattr(config, name, None)) is not None and value is not False:
            raise Unsupported(f"the call asks for {what}: leave {name} out")
    assistant = arguments.get("assistant_model")
    if assistant is None and config.prompt_lookup_num_tokens is None:
        raise Unsupported("the call asks for assisted generation, with neither an assistant_model nor prompt lookup")
    if not config.use_cache:
        raise Unsupported("the call asks for drafts with use_cache=False")
    if assistant is None:
        sizes = (config.prompt_lookup_num_tokens, config.max_matching_ngram_size or 1)
        if any(type(size) is not int or size < 1 for size in sizes):
            raise Unsupported("the call asks for prompt lookup with sizes that are not positive")
    elif config.prompt_lookup_num_tokens is not None:
        raise Unsupported("the call has both an assistant_model and prompt lookup: leave one out")
    else:
        _screen_assistant(model, assistant, arguments)


def read_drafts(config: Any, arguments: dict[str, Any]) -> Lookup | Assistance | None:
    if config.prompt_lookup_num_tokens is not None:
        return Lookup.of(config.prompt_lookup_num_tokens, config.max_matching_ngram_size)
    if (assistant := arguments.get("assistant_model")) is None:
        return None
    limits = [one.num_assistant_tokens for one in (config, assistant.generation_config)]
    most = min([MOST_DRAFTS, *(int(limit) for limit in limits if limit is not None)])
    if most < 1:
        raise Unsupported("the call asks for an assistant_model with num_assistant_tokens below 1")
    return Assistance(without_peft(assistant), most)


def _screen_assistant(model: Any, assistant: Any, arguments: dict[str, Any]) -> None:
    name = type(assistant).__name__
    if name.startswith(_READ_THE_TARGET):
        raise Unsupported(
            f"the assistant_model, a {name}, reads the target's own states: use a model that stands alone"
        )
    if not hasattr(assistant, "generation_config") or assistant.config.is_encoder_decoder:
        raise Unsupported(f"the assistant_model, a {name}, is not a causal language model")
    sizes = {one.config.get_text_config().vocab_size for one in (model, assistant)}
    if len(sizes) > 1 or arguments.get("assistant_tokenizer") is not None:
        raise Unsupported("the assistant_model has another tokenizer: use one with the model's own vocabulary")
    if assistant.device != model.device:
        raise Unsupported(f"the assistant_model is on {assistant.device}: move it to {model.device}")

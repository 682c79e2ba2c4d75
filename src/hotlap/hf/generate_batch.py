"""Reads a call of transformers' `generate_batch` as requests, and gives its results.

That method has rules of its own. It takes the generation config as it is, without `generate()`'s defaults, and of the
logits processors it applies only temperature, top-k and top-p.
"""

import time
from typing import Any

import torch
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from hotlap.errors import HotlapError, Unsupported
from hotlap.hf import compat
from hotlap.hf.requests import OPTIONS, Completion, Request, RequestReader

_SERVED = ("do_sample", "temperature", "top_k", "top_p")
_ARGUMENTS = (
    "inputs", "generation_config", "continuous_batching_config", "progress_bar", "warmup", "max_new_tokens",
)  # fmt: skip


class BatchCall:
    def __init__(self, model: Any, defaults: compat.Defaults, arguments: dict[str, Any]) -> None:
        """Raise `Unsupported` for a call that only transformers serves as it would."""
        if asked := [name for name, value in arguments.items() if value and name not in _ARGUMENTS]:
            raise Unsupported(f"the call of generate_batch passes {asked[0]}")
        config = arguments.get("generation_config") or model.generation_config
        batching = arguments.get("continuous_batching_config") or getattr(config, "continuous_batching_config", None)
        self.created = time.perf_counter()
        self.samples = config.num_return_sequences or 1
        self.logprobs = bool(getattr(batching, "return_logprobs", False))
        if self.logprobs and config.do_sample:
            raise Unsupported("the call of generate_batch asks for log-probabilities after its sampling filters")
        _check_processors(model, config, getattr(batching, "drop_unsupported_processors", True))

        limit = next((one for one in (arguments.get("max_new_tokens"), config.max_new_tokens) if one is not None), None)
        self.is_open_ended = limit is None
        options = dict.fromkeys(OPTIONS) | {name: getattr(config, name) for name in _SERVED}
        options |= {"eos_token_id": config.eos_token_id, "logprobs": self.logprobs}
        options["max_new_tokens"] = compat.positions_of(model.config) if limit is None else limit
        self.inputs = [list(prompt) for prompt in arguments["inputs"]]
        seed = getattr(batching, "seed", None)
        seeds = None if seed is None else torch.Generator().manual_seed(seed)
        try:
            reader = RequestReader(model, defaults, None, options, own_config=False)
            self.requests: list[Request] = [
                reader.read(
                    {
                        "input_ids": prompt,
                        "seed": seeds and int(torch.randint(2**62, (), generator=seeds, device="cpu")),
                    }
                )
                for prompt in self.inputs
                for _ in range(self.samples)
            ]
        except HotlapError as error:
            raise Unsupported(f"a request of generate_batch is unusual ({error})") from None
        if limit is not None and any(request.max_new_tokens < limit for request in self.requests):
            raise Unsupported("the call of generate_batch may run past the model's last position")

    def results(self, completions: list[Completion]) -> dict[str, GenerationOutput]:
        lifespan = self.created, time.perf_counter()
        found = {}
        for index, completion in enumerate(completions):
            prompt, sample = divmod(index, self.samples)
            name = f"req_{prompt}" if sample == self.samples - 1 else f"req_{prompt}__child#{sample}"
            found[name] = GenerationOutput(
                request_id=name,
                prompt_ids=list(self.inputs[prompt]),
                generated_tokens=completion.tokens,
                logprobs=completion.logprobs or [],
                status=RequestStatus.FINISHED,
                created_time=self.created,
                lifespan=lifespan,
            )
        return found


def _check_processors(model: Any, config: Any, drops_unsupported: bool) -> None:
    served = ("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper")
    for processor in compat.batching_processors(model, config):
        is_dropped = drops_unsupported and getattr(processor, "supports_continuous_batching", None) is False
        if type(processor).__name__ not in served and not is_dropped:
            raise Unsupported(f"the call of generate_batch needs a {type(processor).__name__}")

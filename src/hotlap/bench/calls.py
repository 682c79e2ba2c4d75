"""The calls that a benchmark times. Each must give exactly the tokens that were asked for."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch.nn.utils.rnn import pad_sequence

from hotlap import api
from hotlap.bench.spec import Lengths
from hotlap.errors import HotlapError
from hotlap.llm.reference_run import GREEDY
from hotlap.tuning.timing import clock

SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 0, "top_p": 1.0}


class Request(TypedDict):
    input_ids: list[int]
    max_new_tokens: int


def random_requests(model: Any, lengths: Sequence[Lengths], seed: int) -> list[Request]:
    generator = torch.Generator().manual_seed(seed)
    prompts = (torch.randint(_vocabulary(model), (isl,), generator=generator, device="cpu") for isl, _ in lengths)
    return [
        Request(input_ids=ids.tolist(), max_new_tokens=pair.osl) for ids, pair in zip(prompts, lengths, strict=True)
    ]


def left_padded(prompts: Sequence[Sequence[int]], device: torch.device) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(ids) for ids in prompts]
    parts = {"input_ids": rows, "attention_mask": [torch.ones_like(row) for row in rows]}
    return {name: pad_sequence(part, True, padding_side="left").to(device) for name, part in parts.items()}


def time_batch(model: Any, prompt: Mapping[str, torch.Tensor], new_tokens: int, options: Mapping[str, Any]) -> float:
    """Seconds for one call of the model's `generate`, which is greedy unless `options` say otherwise."""
    settings = GREEDY | {
        "max_new_tokens": new_tokens,
        "eos_token_id": _vocabulary(model),
        "pad_token_id": 0,
        "return_dict_in_generate": False,
        **options,
    }
    outputs = []
    seconds = clock(lambda: outputs.append(model.generate(**prompt, **settings)), model.device)
    if (count := outputs[0].shape[1] - prompt["input_ids"].shape[1]) != new_tokens:
        raise HotlapError(f"generate() gave {count} tokens, not {new_tokens}")
    return seconds


def time_padded(model: Any, requests: Sequence[Request], batch_size: int, options: Mapping[str, Any]) -> float:
    """Seconds for all requests, in their order. A batch runs until its longest answer is complete."""
    seconds = 0.0
    for start in range(0, len(requests), batch_size):
        batch = requests[start : start + batch_size]
        prompt = left_padded([request["input_ids"] for request in batch], model.device)
        seconds += time_batch(model, prompt, max(request["max_new_tokens"] for request in batch), options)
    return seconds


def time_continuous(model: Any, requests: Sequence[Request], options: Mapping[str, Any]) -> float:
    """Seconds for one call of `hotlap.generate`."""
    settings: dict[str, Any] = {"eos_token_id": _vocabulary(model), "progress": False, **options}
    results: list[Any] = []
    seconds = clock(lambda: results.extend(api.generate(model, requests, **settings)), model.device)
    for index, (request, result) in enumerate(zip(requests, results, strict=True)):
        if (count := len(result.tokens)) != request["max_new_tokens"]:
            raise HotlapError(f"hotlap.generate gave request {index} {count} tokens, not {request['max_new_tokens']}")
    return seconds


def _vocabulary(model: Any) -> int:
    """Its size. As an EOS token, that is checked for and cannot occur."""
    return model.get_input_embeddings().weight.shape[0]

"""What to benchmark, as plain data. It needs no torch, so bad input is refused at once."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hotlap.bench.limits import MOST_BATCH_SIZE, MOST_TOKENS
from hotlap.errors import HotlapError

FORMATS = ("int8", "fp8", "int4")  # those of layers/quantized.py, which imports torch
FORMAT_CHOICE = f"{', '.join(FORMATS[:-1])} or {FORMATS[-1]}"

Chat = list[dict[str, Any]]  # messages, each with a role and content
Prompt = str | Chat


class Lengths(NamedTuple):
    isl: int  # input tokens
    osl: int  # output tokens

    def __str__(self) -> str:
        return f"{self.isl},{self.osl}"


class Workload(NamedTuple):
    """Requests that hotlap gets all at once, and stock in padded batches. The lengths are their means."""

    name: str
    requests: int
    isl: int
    osl: int

    def __str__(self) -> str:
        return self.name


Load = Lengths | Workload  # what one row measures


class Kind(NamedTuple):
    """What tells apart the rows that are compared with each other."""

    scenario: str
    cache: str
    quantize: str | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, self))


@dataclass(frozen=True)
class ModelSpec:
    model_id: str
    device: str | None = None
    dtype: str = "auto"
    random_weights: bool = False
    adapter: str | None = None


@dataclass(frozen=True)
class Form:
    """What a model is loaded as."""

    quantize: str | None = None
    keep_original: bool = True
    takes_images: bool = False  # Of some checkpoints, transformers otherwise loads only the text model.
    is_stock: bool = False  # Otherwise a quantised checkpoint stays packed, where `fused` can read it.
    is_saved: bool = False  # Then `takes_images` alone chooses the class, because a saved file fits only one.
    gives_answers: bool = False  # Otherwise only its speed counts, and it may lack weights.

    @property
    def replaces_weights(self) -> bool:
        return self.quantize is not None and not self.keep_original


@dataclass(frozen=True)
class Scenario:
    name: str  # "vanilla" or "aot"
    cache: str
    lengths: Sequence[Load]
    batch_size: int  # For a workload, that of stock.
    iterations: int
    warmup_iters: int
    backends: Sequence[str] | None = None
    prompts: Sequence[Prompt] | None = None  # With these, the one pair's input length is their mean.
    quantize: str | None = None
    keep_original: bool = True  # The same for all scenarios of a sweep. It matters only with `quantize`.
    image: str | None = None  # a file, which goes before each prompt

    def __post_init__(self) -> None:
        if self.quantize and (self.name, self.cache) != ("aot", "static"):
            raise HotlapError("--quantize is for hotlap's static cache: use --scenario aot and --cache static")
        if self.has_workload and self.name == "aot" and self.cache != "static":
            raise HotlapError("hotlap runs a --workload on its static cache: leave --cache out")

    @property
    def has_workload(self) -> bool:
        return any(isinstance(load, Workload) for load in self.lengths)

    @property
    def kind(self) -> Kind:
        return Kind(self.name, self.cache, self.quantize)

    @property
    def form(self) -> Form:
        keep_original = self.keep_original or not self.quantize
        return Form(self.quantize, keep_original, self.image is not None, is_stock=self.name == "vanilla")

    def of_kind(self, kind: Kind) -> "Scenario":
        return replace(self, name=kind.scenario, cache=kind.cache, quantize=kind.quantize)

    def setup(self, spec: ModelSpec) -> str:
        """What all rows of a sweep have in common."""
        digest = hashlib.sha256(json.dumps(self.prompts).encode()).hexdigest()[:8]
        parts = [
            f"{self.iterations} iterations after {self.warmup_iters} warm-up",
            f"dtype {spec.dtype}",
            "on the CPU" if spec.device == "cpu" else None,
            "random weights" if spec.random_weights else None,
            spec.adapter and f"adapter {spec.adapter}",
            self.backends and f"backends {' '.join(self.backends)}",
            self.prompts and f"{len(self.prompts)} prompts ({digest})",
            None if self.keep_original else "no original weights",
            self.image and f"image {self.image}",
        ]
        return ", ".join(str(part) for part in parts if part)


def parse_lengths(texts: Sequence[str]) -> list[Lengths]:
    pairs = []
    for text in texts:
        words = re.sub(r"\s*,\s*", ",", text).replace(";", " ").split()
        if not words or not all(re.fullmatch(r"[0-9]{1,99},[0-9]{1,99}", word) for word in words):
            raise HotlapError(f'--sequence_lengths "{text}": expected pairs like "128,1024" or "128,512 256,1024"')
        pairs += [Lengths(*map(int, word.split(","))) for word in words]
        if any(0 in pair for pair in pairs):
            raise HotlapError(f'--sequence_lengths "{text}": input and output lengths must be at least 1')
        if any(max(pair) > MOST_TOKENS for pair in pairs):
            raise HotlapError(f'--sequence_lengths "{text}": a length must be at most {MOST_TOKENS:,}')
    return list(dict.fromkeys(pairs))


def parse_batch_sizes(texts: Sequence[str]) -> list[int]:
    sizes: list[int] = []
    for text in texts:
        words = words_of(text)
        if not all(re.fullmatch(r"[1-9][0-9]{0,98}", word) for word in words):
            raise HotlapError(f'--batch_size "{text}": expected positive whole numbers, like 8 or "1 8 32"')
        sizes += map(int, words)
        if max(sizes) > MOST_BATCH_SIZE:
            raise HotlapError(f'--batch_size "{text}": a size must be at most {MOST_BATCH_SIZE:,}')
    return list(dict.fromkeys(sizes))


def parse_formats(texts: Sequence[str]) -> list[str | None]:
    formats: list[str | None] = []
    for text in texts:
        words = words_of(text.lower())
        if not all(word in ("none", *FORMATS) for word in words):
            raise HotlapError(f'--quantize "{text}": expected none, {FORMAT_CHOICE}, or several like "none int8"')
        formats += [None if word == "none" else word for word in words]
    return list(dict.fromkeys(formats))


def words_of(text: str) -> list[str]:
    """One empty word if there are none."""
    return re.findall(r"[^\s,;]+", text) or [""]

"""Times one scenario: the user's own `generate` call, on a fresh prompt each time."""

import itertools
import logging
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from hotlap import api
from hotlap.bench import meters
from hotlap.bench.check import checked
from hotlap.bench.loading import load_model
from hotlap.bench.results import Results, Row
from hotlap.bench.spec import Lengths, ModelSpec, Scenario
from hotlap.errors import HotlapError, Unsupported
from hotlap.llm import compat
from hotlap.llm.limit import fastest_step
from hotlap.llm.stock import GREEDY, layout_of, random_prompt
from hotlap.tuning.timing import clock, read_bandwidth

log = logging.getLogger("hotlap")


class Bench:
    """A model that is loaded and, for `aot`, tuned."""

    def __init__(self, spec: ModelSpec, scenario: Scenario, all_must_fit: bool = True) -> None:
        config, scenario, self.prompts = checked(spec, scenario)
        self.spec, self.scenario, self.seeds = spec, scenario, itertools.count(1)
        tokens = (max if all_must_fit else min)(map(sum, scenario.lengths))
        cached = 0 if scenario.cache == "no_cache" else scenario.batch_size * tokens
        self.model = load_model(spec, config, cached)
        self.bare = self.model.get_base_model() if spec.adapter else self.model
        self.device = self.model.device
        self.environment = meters.environment(self.device) | {
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "random_weights": spec.random_weights,
            "adapter": spec.adapter,
            "read_bandwidth": read_bandwidth(self.device),
        }
        meters.take_peak_memory(self.device)
        if scenario.name == "aot":
            api.tune(
                self.model,
                cache=scenario.cache,
                batch_sizes=[scenario.batch_size],
                backends=scenario.backends,
                quantize=scenario.quantize,
            )
        self.tuning_peak = meters.take_peak_memory(self.device)

    def measure(self, lengths: Lengths) -> Results:
        scenario = self.scenario
        log.info("%s, batch %d, %s: %s", self.spec.model_id, scenario.batch_size, scenario.kind, lengths)
        compat.forget_static_cache_length(self.bare)
        warmup = sum(self._time(lengths) for _ in range(scenario.warmup_iters))
        with meters.other_users(self.device) as watch, meters.compilations() as compiled:
            times = [self._time(lengths) for _ in range(scenario.iterations)]
        first_token = statistics.median(self._time(Lengths(lengths.isl, 1)) for _ in range(3))
        peak = max(self.tuning_peak, meters.take_peak_memory(self.device))
        report = api.report(self.model).to_dict() if scenario.name == "aot" else None
        backend = _backend(report)
        quantization = report["quantization"] or {} if report and backend != "stock" else {}
        speed = scenario.batch_size * lengths.osl / statistics.mean(times)
        limit = self._limit(lengths, quantization.get("weight_bytes"))
        row = Row.of(
            self.spec,
            scenario,
            lengths,
            card=meters.card_name(self.device),
            device=self.environment["device"],
            dtype=self.environment["dtype"],
            backend=backend,
            mean_time=statistics.mean(times),
            min_time=min(times),
            max_time=max(times),
            std_time=statistics.stdev(times) if len(times) > 1 else 0.0,
            tokens_per_second=speed,
            time_to_first_token=first_token,
            peak_memory=peak,
            tuning_time=report and report["tuning_seconds"],
            warmup_time=warmup,
            recompiles=len(compiled),
            limit_tokens_per_second=limit,
            share_of_limit=limit and speed / limit,
            shared_gpu=watch.shared,
            logit_change=quantization.get("logit_change"),
            same_top_token=quantization.get("same_top_token"),
        )
        entry = {"model": row.model, "batch_size": row.batch_size, "quantize": row.quantize, "report": report}
        return Results(self.environment, [row], [entry] if report else [])

    def _time(self, lengths: Lengths) -> float:
        """Seconds per call, over one random batch or over all of the user's prompts."""
        return statistics.mean(self._call(prompt, lengths.osl) for prompt in self._batches(lengths.isl))

    def _batches(self, length: int) -> Iterator[dict[str, torch.Tensor]]:
        batch = self.scenario.batch_size
        if not self.prompts:
            yield random_prompt(self.model, length, [0] * batch, next(self.seeds))
            return
        for start in range(0, len(self.prompts), batch):
            rows = [torch.tensor(self.prompts[(start + row) % len(self.prompts)]) for row in range(batch)]
            parts = {"input_ids": rows, "attention_mask": [torch.ones_like(row) for row in rows]}
            yield {name: pad_sequence(part, True, padding_side="left").to(self.device) for name, part in parts.items()}

    def _call(self, prompt: dict[str, torch.Tensor], new_tokens: int) -> float:
        cache = self.scenario.cache
        options = GREEDY | {
            "max_new_tokens": new_tokens,
            "eos_token_id": self.model.get_input_embeddings().weight.shape[0],  # It is checked for, and cannot occur.
            "pad_token_id": 0,
            "use_cache": cache != "no_cache",
            "cache_implementation": cache if self.scenario.name == "vanilla" and cache != "no_cache" else None,
            "return_dict_in_generate": False,
        }
        outputs = []
        seconds = clock(lambda: outputs.append(self.model.generate(**prompt, **options)), self.device)
        if (count := outputs[0].shape[1] - prompt["input_ids"].shape[1]) != new_tokens:
            raise HotlapError(f"generate() gave {count} tokens, not {new_tokens}")
        return seconds

    def _limit(self, lengths: Lengths, weights: int | None) -> float | None:
        try:
            layout = layout_of(self.bare)
        except Unsupported:
            return None
        batch = self.scenario.batch_size
        return batch / fastest_step(self.bare, layout, batch, lengths.isl + lengths.osl // 2, weights)


def _backend(report: dict[str, Any] | None) -> str:
    if report is None or report["calls"]["fallback"]:
        return "stock"
    return str(next(graph["winner"] for graph in report["graphs"] if graph["name"] == "decode"))

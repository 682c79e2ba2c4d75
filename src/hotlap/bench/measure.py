"""Times one scenario: the user's own `generate` call, on a fresh prompt each time."""

import itertools
import logging
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GenerationConfig

from hotlap import api
from hotlap.bench import calls, meters
from hotlap.bench.ceiling import ceiling
from hotlap.bench.check import checked
from hotlap.bench.loading import load_model
from hotlap.bench.results import Results, Row
from hotlap.bench.spec import Lengths, Load, ModelSpec, Scenario, Workload
from hotlap.bench.workloads import padded_length, request_lengths
from hotlap.errors import Unsupported
from hotlap.hf import compat
from hotlap.hf.caches import cache_spec_of
from hotlap.llm.reference_run import random_prompt
from hotlap.llm.roofline import Weights, as_read, fastest_step
from hotlap.tuning.bandwidth import read_bandwidth

log = logging.getLogger("hotlap")


class Bench:
    """A model that is loaded and, for `aot`, tuned once. `measure` takes each of the scenario's `lengths` in turn."""

    def __init__(self, spec: ModelSpec, scenario: Scenario, all_must_fit: bool = True) -> None:
        config, scenario, self.prompts, self.image = checked(spec, scenario)
        self.spec = spec
        self.scenario = scenario
        self.image_tokens = self.image.length if self.image else 0  # with the chat template's
        self.seeds = itertools.count(1)
        cached = (max if all_must_fit else min)(map(self._cached_tokens, scenario.lengths))
        self.model = load_model(spec, config, cached, scenario.form)
        self.bare = self.model.get_base_model() if spec.adapter else self.model
        self.device = self.model.device
        self.environment = meters.environment(self.device) | {
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "random_weights": spec.random_weights,
            "adapter": spec.adapter,
            "read_bandwidth": read_bandwidth(self.device),
        }
        if scenario.has_workload:
            self.environment["matrix_rate"] = meters.matrix_rate(self.device, self.model.dtype)
            self.bare.generation_config = GenerationConfig()  # A checkpoint's own settings would change the work.
        meters.take_peak_memory(self.device)
        if scenario.name == "aot":
            api.tune(
                self.model,
                cache=scenario.cache,
                batch_sizes=None if scenario.has_workload else [scenario.batch_size],
                backends=scenario.backends,
                quantize=scenario.quantize,
                keep_original=scenario.form.keep_original,
            )
        self.tuning_peak = meters.take_peak_memory(self.device)

    def measure(self, load: Load) -> Results:
        scenario = self.scenario
        log.info("%s, batch %d, %s: %s", self.spec.model_id, scenario.batch_size, scenario.kind, load)
        compat.forget_static_cache_length(self.bare)
        warmup = sum(self._time(load) for _ in range(scenario.warmup_iters))
        with meters.other_users(self.device) as was_shared, meters.compilations() as compiled:
            times = [self._time(load) for _ in range(scenario.iterations)]
        first_token = None if isinstance(load, Workload) else self._first_token(load)
        peak = max(self.tuning_peak, meters.take_peak_memory(self.device))
        report = api.report(self.model).to_dict() if scenario.name == "aot" else None
        backend = _backend(report)
        quantization = report["quantization"] or {} if report and backend != "stock" else {}
        speed = self._new_tokens(load) / statistics.mean(times)
        limit = self._limit(load, self.bare.generate.plan.parts.for_decode.model if quantization else None)
        row = Row.of(
            self.spec,
            scenario,
            load,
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
            shared_gpu=was_shared(),
            logit_change=quantization.get("logit_change"),
            same_top_token=quantization.get("same_top_token"),
        )
        entry = {"model": row.model, "batch_size": row.batch_size, "quantize": row.quantize, "report": report}
        if row.workload:
            entry["continuous"] = True
        return Results(self.environment, [row], [entry] if report else [])

    def _cached_tokens(self, load: Load) -> int:
        """The fewest that the KV cache must hold at once."""
        scenario = self.scenario
        if scenario.cache == "no_cache":
            return 0
        if isinstance(load, Lengths):
            return scenario.batch_size * (self.image_tokens + sum(load))
        requests = request_lengths(load, self.prompts)
        size = 1 if scenario.name == "aot" else scenario.batch_size
        batches = [requests[start : start + size] for start in range(0, len(requests), size)]
        return max(len(batch) * padded_length(batch) for batch in batches)

    def _new_tokens(self, load: Load) -> int:
        """In the time that `_time` gives. What a padded batch generates past a request's end does not count."""
        if isinstance(load, Lengths):
            return self.scenario.batch_size * load.osl
        return sum(request.osl for request in request_lengths(load, self.prompts))

    def _first_token(self, lengths: Lengths) -> float:
        return statistics.median(self._time(Lengths(lengths.isl, 1)) for _ in range(3))

    def _time(self, load: Load) -> float:
        """Seconds for a whole workload. For a pair, per call: over one random batch or all of the user's prompts."""
        if isinstance(load, Workload):
            return self._time_workload(load)
        options = self._cache_options()
        return statistics.mean(
            calls.time_batch(self.model, prompt, load.osl, options) for prompt in self._batches(load.isl)
        )

    def _time_workload(self, load: Workload) -> float:
        options: dict[str, Any]
        if self.prompts:
            requests = [calls.Request(input_ids=ids, max_new_tokens=load.osl) for ids in self.prompts]
            options = {"do_sample": False}
        else:
            requests = calls.random_requests(self.model, request_lengths(load, None), next(self.seeds))
            options = calls.SAMPLING
        if self.scenario.name == "aot":
            return calls.time_continuous(self.model, requests, options)
        return calls.time_padded(self.model, requests, self.scenario.batch_size, options | self._cache_options())

    def _batches(self, length: int) -> Iterator[dict[str, torch.Tensor]]:
        batch = self.scenario.batch_size
        if not self.prompts:
            text = random_prompt(self.model, length, [0] * batch, next(self.seeds))
            yield self.image.followed_by(text["input_ids"], self.model) if self.image else text
            return
        for start in range(0, len(self.prompts), batch):
            rows = [self.prompts[(start + row) % len(self.prompts)] for row in range(batch)]
            yield calls.left_padded(rows, self.device)

    def _cache_options(self) -> dict[str, Any]:
        cache = self.scenario.cache
        return {
            "use_cache": cache != "no_cache",
            "cache_implementation": cache if self.scenario.name == "vanilla" and cache != "no_cache" else None,
        }

    def _limit(self, load: Load, twin: Any) -> float | None:
        """`twin` is the quantised model that decodes, if any."""
        try:
            cache_spec = cache_spec_of(self.bare)
        except Unsupported:
            return None
        if isinstance(load, Workload):
            return ceiling(
                request_lengths(load, self.prompts),
                Weights.of(self.bare, twin),
                as_read(self.bare, cache_spec).bytes_read,
                read_bandwidth(self.device),
                meters.matrix_rate(self.device, self.model.dtype),
            )
        batch = self.scenario.batch_size
        return batch / fastest_step(self.bare, cache_spec, batch, self.image_tokens + load.isl + load.osl // 2, twin)


def _backend(report: dict[str, Any] | None) -> str:
    if report is None or report["calls"]["fallback"]:
        return "stock"
    return str(next(graph["winner"] for graph in report["graphs"] if graph["name"] == "decode"))

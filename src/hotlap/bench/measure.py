"""Times one scenario: the user's own `generate` call, on a fresh prompt each time."""

import itertools
import logging
import statistics
from collections.abc import Iterator
from typing import Any

from hotlap import api
from hotlap.bench import meters
from hotlap.bench.results import Row
from hotlap.bench.spec import Lengths, ModelSpec, Scenario
from hotlap.errors import HotlapError, Unsupported
from hotlap.llm import compat
from hotlap.llm.limit import fastest_step
from hotlap.llm.stock import GREEDY, layout_of, random_prompt
from hotlap.tuning.timing import clock, read_bandwidth

log = logging.getLogger("hotlap")


class Bench:
    def __init__(self, model: Any, spec: ModelSpec, scenario: Scenario) -> None:
        self.model, self.spec, self.scenario = model, spec, scenario
        self.bare = api.language_model(model)
        self.seeds = itertools.count(1)

    def environment(self) -> dict[str, Any]:
        return meters.environment(self.model.device) | {
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "random_weights": self.spec.random_weights,
            "adapter": self.spec.adapter,
            "read_bandwidth": read_bandwidth(self.model.device),
        }

    def rows(self) -> Iterator[Row]:
        scenario, device = self.scenario, self.model.device
        meters.take_peak_memory(device)
        if scenario.name == "aot":
            api.tune(self.model, cache=scenario.cache, batch_sizes=[scenario.batch_size], backends=scenario.backends)
        tuning_peak = meters.take_peak_memory(device)
        for lengths in scenario.lengths:
            log.info("%s %s: %s", scenario.name, scenario.cache, lengths)
            yield self._row(lengths, tuning_peak)

    def _row(self, lengths: Lengths, tuning_peak: int) -> Row:
        scenario, device = self.scenario, self.model.device
        compat.forget_static_cache_length(self.bare)
        warmup = sum(self._time(lengths) for _ in range(scenario.warmup_iters))
        with meters.other_users(device) as watch, meters.compilations() as compiled:
            times = [self._time(lengths) for _ in range(scenario.iterations)]
        first_token = statistics.median(self._time(Lengths(lengths.isl, 1)) for _ in range(3))
        peak = max(tuning_peak, meters.take_peak_memory(device))
        speed, limit = scenario.batch_size * lengths.osl / statistics.mean(times), self._limit(lengths)
        backend, tuning_time = self._tuning()
        return Row(
            model=self.spec.model_id,
            scenario=scenario.name,
            cache=scenario.cache,
            batch_size=scenario.batch_size,
            isl=lengths.isl,
            osl=lengths.osl,
            backend=backend,
            iterations=scenario.iterations,
            mean_time=statistics.mean(times),
            min_time=min(times),
            max_time=max(times),
            std_time=statistics.stdev(times) if len(times) > 1 else 0.0,
            tokens_per_second=speed,
            time_to_first_token=first_token,
            peak_memory=peak,
            tuning_time=tuning_time,
            warmup_time=warmup,
            recompiles=len(compiled),
            limit_tokens_per_second=limit,
            share_of_limit=limit and speed / limit,
            shared_gpu=watch.shared,
        )

    def _time(self, lengths: Lengths) -> float:
        cache, batch = self.scenario.cache, self.scenario.batch_size
        prompt = random_prompt(self.model, lengths.isl, [0] * batch, next(self.seeds))
        options = GREEDY | {
            "max_new_tokens": lengths.osl,
            "eos_token_id": self.model.get_input_embeddings().weight.shape[0],  # It is checked for, and cannot occur.
            "pad_token_id": 0,
            "use_cache": cache != "no_cache",
            "cache_implementation": cache if self.scenario.name == "vanilla" and cache != "no_cache" else None,
            "return_dict_in_generate": False,
        }
        outputs = []
        seconds = clock(lambda: outputs.append(self.model.generate(**prompt, **options)), self.model.device)
        if outputs[0].shape != (batch, sum(lengths)):
            raise HotlapError(f"generate() gave {outputs[0].shape[1] - lengths.isl} tokens, not {lengths.osl}")
        return seconds

    def _limit(self, lengths: Lengths) -> float | None:
        try:
            layout = layout_of(self.bare)
        except Unsupported:
            return None
        batch = self.scenario.batch_size
        return batch / fastest_step(self.bare, layout, batch, lengths.isl + lengths.osl // 2)

    def _tuning(self) -> tuple[str, float | None]:
        if self.scenario.name == "vanilla":
            return "stock", None
        report = api.report(self.model).to_dict()
        winners = {graph["name"]: graph["winner"] for graph in report["graphs"]}
        return "stock" if report["calls"]["fallback"] else winners["decode"], report["tuning_seconds"]

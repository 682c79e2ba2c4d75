"""The server's counters, in Prometheus's text format. Only the event loop writes them."""

import bisect
import itertools
from collections import Counter

from hotlap.serve.worker import Worker

CONTENT_TYPE = "text/plain; version=0.0.4"
FIRST_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


class Metrics:
    def __init__(self) -> None:
        self.statuses: Counter[int] = Counter()
        self.prompt_tokens = 0
        self.completion_tokens = 0
        self.first_tokens = [0] * (len(FIRST_TOKEN_SECONDS) + 1)
        self.first_token_seconds = 0.0

    def note_first_token(self, seconds: float) -> None:
        self.first_tokens[bisect.bisect_left(FIRST_TOKEN_SECONDS, seconds)] += 1
        self.first_token_seconds += seconds

    def render(self, worker: Worker, num_seated: int) -> str:
        findings = worker.stream.findings
        with findings.lock:
            paths = {'{path="fast"}': findings.tuned_calls, '{path="stock"}': findings.fallbacks.total()}
        statuses = {f'{{status="{status}"}}': count for status, count in sorted(self.statuses.items())}
        bounds = zip([*FIRST_TOKEN_SECONDS, "+Inf"], itertools.accumulate(self.first_tokens), strict=True)
        first_tokens: dict[str, float] = {f'_bucket{{le="{bound}"}}': count for bound, count in bounds}
        first_tokens |= {"_sum": self.first_token_seconds, "_count": sum(self.first_tokens)}
        families = [
            ("responses_total", "counter", "Completions and errors, by status. 499: the client left.", statuses),
            ("sequences_total", "counter", "Sequences, by the code that generated them.", paths),
            ("prompt_tokens_total", "counter", "Tokens of prompts.", {"": self.prompt_tokens}),
            ("completion_tokens_total", "counter", "Generated tokens.", {"": self.completion_tokens}),
            ("open_sequences", "gauge", "Sequences that count against --max_requests.", {"": num_seated}),
            ("engine_sequences", "gauge", "Sequences that run or wait in the engine.", {"": worker.num_open}),
            ("kv_pages_in_use", "gauge", "Pages of the KV cache that sequences hold.", {"": worker.pages_in_use}),
            ("time_to_first_token_seconds", "histogram", "From a request's admission.", first_tokens),
        ]
        lines = []
        for name, kind, meaning, samples in families:
            lines += [f"# HELP hotlap_{name} {meaning}", f"# TYPE hotlap_{name} {kind}"]
            lines += [f"hotlap_{name}{suffix} {value}" for suffix, value in samples.items()]  # type: ignore[attr-defined]
        return "\n".join(lines) + "\n"

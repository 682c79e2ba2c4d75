"""Continuous batching for independent requests: `hotlap.generate`, and transformers' `generate_batch`."""

import contextlib
import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tqdm.auto import tqdm

from hotlap.engine.request_sampler import Drawn, RequestSampler
from hotlap.engine.sequence import Sequence
from hotlap.errors import HotlapError, Unsupported, describe
from hotlap.graphs.record import named_arguments
from hotlap.hf import compat
from hotlap.hf.adapters import using_adapters
from hotlap.hf.generate_batch import BatchCall
from hotlap.hf.images import ImagePrompt, Prefilled, check_ending, hand_over
from hotlap.hf.options import Prompt
from hotlap.hf.requests import Completion, Request, RequestReader
from hotlap.llm.drafts import check_lookups, lookup_for_requests
from hotlap.llm.image_check import check_images
from hotlap.llm.late_checks import LateChecks
from hotlap.llm.plan import Plan
from hotlap.llm.routing import TunedGenerate
from hotlap.tuning.attach import Override, this_thread

ONE_AT_A_TIME = "Requests ran one at a time, because batch_sizes has no size above 1."


class RefusedImages(HotlapError):
    def __init__(self, index: int, cause: str) -> None:
        self.index = index
        self.problem = f"the model refused its images ({cause})"
        super().__init__(f"request {index}: {self.problem}: pass all that its processor gives for this one prompt")


def generate(
    target: Any, tuned: TunedGenerate, requests: object, tokenizer: Any, progress: bool | None, options: dict[str, Any]
) -> list[Completion]:
    """`target` is the tuned model, or a PEFT model around it."""
    read = RequestReader(tuned.owner, tuned.defaults, tokenizer, options).read_all(requests)

    def prepare(plan: Plan) -> Callable[[], list[Completion]]:
        checks = check_requests(target, plan, read)
        return functools.partial(_batched, tuned, checks, read, progress)

    def stock() -> list[Completion]:
        return [_completion(request, run_stock(target, request)) for request in _bar(progress, read)]

    completions: list[Completion] = tuned.route(prepare, stock)
    if tokenizer is None:
        return completions
    decode = functools.partial(tokenizer.decode, skip_special_tokens=True)
    return [dataclasses.replace(completion, text=decode(completion.tokens)) for completion in completions]


class TunedGenerateBatch(Override):
    def __init__(self, tuned: TunedGenerate) -> None:
        super().__init__(tuned.owner, "generate_batch", tuned.findings)
        self.tuned = tuned
        self.signature = inspect.signature(self.original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(self.signature, args, kwargs)
        if any(layer.training for layer in self.owner.modules()):
            self.owner.eval()  # as the stock method does

        def prepare(plan: Plan) -> Callable[[], Any]:
            call = BatchCall(self.owner, self.tuned.defaults, arguments)
            _check_lengths(plan.checks, call.requests)
            progress = arguments.get("progress_bar", self.signature.parameters["progress_bar"].default)
            return lambda: call.results(
                _batched(self.tuned, plan.checks, call.requests, bool(progress), call.is_open_ended)
            )

        return self.tuned.route(prepare, lambda: self.original(*args, **kwargs))


def overrides(tuned: TunedGenerate) -> list[Override]:
    """A model's own `generate_batch` is left alone."""
    is_stock = type(tuned.owner).generate_batch.__module__.startswith("transformers.")
    return [tuned, TunedGenerateBatch(tuned)] if is_stock else [tuned]


class Batcher:
    """Requests in the engine."""

    def __init__(self, tuned: TunedGenerate, checks: LateChecks, isolates_failures: bool = False) -> None:
        """It runs the runners that `checks` vouch for."""
        parts = checks.parts
        self.checks = checks
        switch = compat.long_rope_switch(parts.model.config)
        self.findings = tuned.findings
        self.notes = tuned.findings.notes
        self.sampler = RequestSampler(parts.spec.device)
        self.engine = parts.engine(
            checks.runners, self.sampler, rope_switch=switch, isolates_failures=isolates_failures
        )
        self.scheduler = self.engine.scheduler
        self.with_lookup: deque[Sequence] = deque()

    def go_on_with(self, checks: LateChecks) -> None:
        """Those that mix adapters can take over between any two steps."""
        if checks is not self.checks:
            self.engine.drafter = None  # until a request has had the new runners' check of drafts verified
        self.checks = checks
        self.engine.runners = checks.runners

    def add(self, index: int, request: Request) -> Sequence:
        if self.scheduler.policy.max_rows == 1 and self.engine.has_work and ONE_AT_A_TIME not in self.notes:
            self.notes.append(ONE_AT_A_TIME)
        sequence = sequence_of(index, request)
        sequence.adapter = 0 if request.adapter is None else self.checks.adapters.index(request.adapter)
        self._choose_drafter(sequence, request)
        if request.images:
            hand_over(
                [sequence], (0,), functools.partial(_prefill, self.checks.parts.for_prefill.model, index, request)
            )
        self.sampler.add(sequence, request.params)
        self.engine.add(sequence)
        return sequence

    def _choose_drafter(self, sequence: Sequence, request: Request) -> None:
        """Once the requests with prompt lookup have ended, later ones pay nothing for it."""
        while self.with_lookup and self.with_lookup[0].finished:
            self.with_lookup.popleft()
        if request.params.lookup:
            self.with_lookup.append(sequence)
            self.engine.drafter = self.engine.drafter or lookup_for_requests(self.checks, self.findings, self.sampler)
        elif not self.with_lookup:
            self.engine.drafter = None


def sequence_of(index: int, request: Request) -> Sequence:
    return Sequence.of(index, request.prompt, request.max_new_tokens)


def check_requests(target: Any, plan: Plan, requests: list[Request], mixes: bool = False) -> LateChecks:
    """Raise `Unsupported` if they need the stock code. A check may run steps, and then frees the cache."""
    if compat.adapter_changes_prompts(target):
        raise Unsupported("the adapter works on each call's prompt, as prompt tuning does")
    checks = plan.mixing_adapters() if mixes or any(request.adapter for request in requests) else plan.checks
    _check_lengths(checks, requests)
    check_lookups(checks, requests)
    _check_images(plan, checks, requests)
    return checks


def _check_images(plan: Plan, checks: LateChecks, requests: list[Request]) -> None:
    model = plan.parts.for_prefill.model
    with_images = [(index, request) for index, request in enumerate(requests) if request.images]
    if not with_images:
        return
    for _, request in with_images:
        check_ending(model, request.images.inputs if request.images else {})
    index, first = with_images[0]

    def example() -> tuple[Prompt, ImagePrompt]:
        images = _image_prompt(model, first)
        return Prompt(images.ids, (0,), 1), images

    with _blaming(index):
        check_images(plan, checks, example)


def _image_prompt(model: Any, request: Request) -> ImagePrompt:
    return ImagePrompt.of(model, *_inputs(model, request))


def _prefill(model: Any, index: int, request: Request) -> Prefilled:
    with _blaming(index):
        return _image_prompt(model, request).prefill()


@contextlib.contextmanager
def _blaming(index: int) -> Iterator[None]:
    """Only the model can tell whether a request's images fit its tokens."""
    try:
        yield
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise RefusedImages(index, describe(error)) from error


def _inputs(model: Any, request: Request) -> tuple[torch.Tensor, dict[str, Any]]:
    ids = torch.frombuffer(bytearray(request.prompt), dtype=torch.int32).long()[None].to(model.device)
    return ids, request.images.on(model) if request.images else {}


def _check_lengths(checks: LateChecks, requests: list[Request]) -> None:
    config = checks.parts.model.config
    switch = None if compat.restarts_at_switch(config) else compat.long_rope_switch(config)
    if switch and any(one.prompt_len <= switch < one.prompt_len + one.max_new_tokens - 1 for one in requests):
        raise Unsupported("a request may reach the long-rope switch, which is served only for Phi")
    checks.check_up_to(max((one.prompt_len + one.max_new_tokens for one in requests), default=0))


def _batched(
    tuned: TunedGenerate,
    checks: LateChecks,
    requests: list[Request],
    progress: bool | None,
    is_open_ended: bool = False,
) -> list[Completion]:
    """Requests that were given no limit are expected to end long before the model's positions do."""
    batcher = Batcher(tuned, checks)
    for index, request in enumerate(requests):
        sequence = batcher.add(index, request)
        if not is_open_ended:
            batcher.scheduler.check_fits(sequence)

    completions: dict[int, Completion] = {}
    num_tokens = 0
    with _bar(progress, total=len(requests)) as bar:
        while batcher.engine.has_work:
            for sequence in batcher.engine.step():
                completions[sequence.index] = _completion(requests[sequence.index], batcher.sampler.pop(sequence))
                num_tokens += len(sequence.tokens) - sequence.prompt_len
                bar.set_postfix_str(f"{num_tokens:,} tokens", refresh=False)
                bar.update()
    return [completions[index] for index in range(len(requests))]


def run_stock(model: Any, request: Request, stops_after: Callable[[int], bool] | None = None) -> Drawn:
    """`stops_after` sees each token as it is drawn."""
    ids, images = _inputs(model, request)
    options = request.options | images | {"output_logits": request.params.logprobs, "return_dict_in_generate": True}
    if stops_after:
        options["stopping_criteria"] = [lambda ids, *_, **__: ids.new_full([1], stops_after(int(ids[0, -1]))).bool()]
    adapter = contextlib.nullcontext() if request.adapter is None else using_adapters(model, [request.adapter])
    with _seeded(request.params.seed, model.device), _unrouted(), adapter:
        out = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
    drawn = Drawn(out.sequences[0, ids.shape[1] :].tolist(), [], [])
    for logits, token in zip(out.logits or (), drawn.tokens, strict=False):
        logprobs = logits[0].log_softmax(-1)
        drawn.logprobs.append(float(logprobs[token]))
        if count := request.params.top_logprobs:
            values, likeliest = logprobs.topk(min(count, len(logprobs)))
            drawn.top_logprobs.append(dict(zip(likeliest.tolist(), values.tolist(), strict=True)))
    return drawn


def finish_reason(request: Request, last_token: int) -> str:
    return "stop" if last_token in request.params.eos else "length"


def _completion(request: Request, drawn: Drawn) -> Completion:
    reason = finish_reason(request, drawn.tokens[-1])
    return Completion(drawn.tokens, reason, drawn.logprobs if request.params.logprobs else None)


def _bar(progress: bool | None, items: Any = None, total: int | None = None) -> Any:
    return tqdm(items, "Generating", total, unit="request", disable=None if progress is None else not progress)


@contextlib.contextmanager
def _seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else [], enabled=seed is not None):
        if seed is not None:
            (torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator).manual_seed(seed)
        yield


@contextlib.contextmanager
def _unrouted() -> Iterator[None]:
    """The call has been counted once already."""
    before = this_thread.tuning
    this_thread.tuning = True
    try:
        yield
    finally:
        this_thread.tuning = before

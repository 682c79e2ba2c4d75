"""Stands in for a tuned model's `generate`, and sends each call down the fast path or to the stock code."""

import contextlib
import dataclasses
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hotlap.engine.mode import inference
from hotlap.errors import Unsupported
from hotlap.graphs.record import named_arguments
from hotlap.hf import compat
from hotlap.hf.caches import copy_in, copy_out
from hotlap.hf.images import ImagePrompt, check_ending
from hotlap.hf.options import (
    CALLBACKS,
    check_tokens,
    follows_images,
    length_limit,
    read_prompt,
    read_rope_switch,
    screen,
)
from hotlap.hf.rectangle import Observers, RectangleSampler
from hotlap.llm.drafts import Drafting, without_drafts_if_recurrent
from hotlap.llm.image_check import check_images
from hotlap.llm.plan import Plan
from hotlap.torch_compat import is_intercepted
from hotlap.tuning.attach import Override, this_thread
from hotlap.tuning.report import Findings

STALL_SECONDS = 5.0


class TunedGenerate(Override):
    def __init__(self, model: Any, findings: Findings, plan: Plan | str) -> None:
        """`plan` is the reason if there is no fast path at all."""
        super().__init__(model, "generate", findings)
        self.plan = plan
        self.signature = inspect.signature(self.original)
        self.defaults = compat.Defaults(model)
        self.loop_signature = inspect.signature(functools.partial(self._accept, None, None, True))  # type: ignore[arg-type]
        self.drafting = Drafting(findings)
        self.lock = threading.RLock()
        self.running = False
        if isinstance(plan, Plan):
            plan.parts.executor.report_to(findings.notes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if this_thread.tuning:
            return self.original(*args, **kwargs)
        arguments = named_arguments(self.signature, args, kwargs)
        check_tokens(self.owner, arguments)
        return self.route(functools.partial(self._prepare, arguments), lambda: self.original(*args, **kwargs))

    def close(self) -> None:
        with self.lock:
            self.plan = "the model was untuned"
            self.drafting.close()

    def route(self, prepare: Callable[[Plan], Callable[[], Any]], stock: Callable[[], Any]) -> Any:
        """Make one call. `prepare` does whatever may rule the fast path out, none of which the caller can notice."""
        with contextlib.ExitStack() as turn:
            try:
                plan = self.take_turn(turn)
                finish = prepare(plan)
            except Unsupported as reason:
                self.findings.count_fallback(str(reason))
            else:
                self.findings.count_tuned()
                with self.using(plan):
                    return finish()
        return stock()

    def take_turn(self, turn: contextlib.ExitStack) -> Plan:
        """The caller has the model to itself until `turn` ends."""
        if isinstance(plan := self.plan, str):
            raise Unsupported(plan)
        if is_intercepted():
            raise Unsupported("the call is being traced or transformed")
        while True:  # The call in front may have a callback that is waiting for this one.
            before = self.findings.tuned_calls, plan.parts.executor.num_steps
            if self.lock.acquire(timeout=STALL_SECONDS):
                break
            if before == (self.findings.tuned_calls, plan.parts.executor.num_steps):
                raise Unsupported("another thread's call had stalled")
        turn.callback(self.lock.release)
        if self.running:
            raise Unsupported("generate() was called from inside another call of it")
        plan.check()
        return plan

    @contextlib.contextmanager
    def using(self, plan: Plan) -> Iterator[None]:
        self.running = True
        failed = True
        try:
            with inference(self.owner.device, keep_autocast=True), plan.for_runners():
                try:
                    yield
                    failed = False
                finally:  # After an error the cache may be halfway through growing.
                    plan.parts.executor.end_call(free_cache=failed or plan.may_be_trained)
        finally:
            self.running = False

    def _prepare(self, arguments: dict[str, Any], plan: Plan) -> Callable[[], Any]:
        arguments = without_drafts_if_recurrent(plan.checks, arguments)
        # The stock code checks and completes the arguments, and then hands them to `_accept` for its loop.
        generate, uses_cache = screen(self.defaults, arguments)
        loop = functools.partial(self._accept, plan, arguments, uses_cache)
        vars(loop)["__signature__"] = self.loop_signature  # `generate` would work it out three times.
        return generate(custom_generate=loop)  # type: ignore[no-any-return]

    def _accept(
        self,
        plan: Plan,
        arguments: dict[str, Any],
        uses_cache: bool,
        _: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **prepared: Any,
    ) -> Callable[[], Any]:
        model, parts, config = self.owner, plan.parts, generation_config
        max_length = length_limit(stopping_criteria)
        prompt = read_prompt(model, input_ids, prepared, arguments.get("attention_mask"), max_length)
        has_images = follows_images(prompt, arguments, prepared)
        if len(input_ids) > 1 and max(parts.batch_sizes) == 1:
            raise Unsupported("it was not tuned for batches: see batch_sizes")
        checks = plan.checks
        if plan.marks and (names := plan.marks.adapter_names) is not None:
            checks = plan.mixing_adapters()
            if len(names) != len(input_ids) or not set(names) <= set(checks.adapters):
                raise Unsupported("adapter_names does not name one of the model's adapters for each row")
            prompt = dataclasses.replace(prompt, adapters=tuple(map(checks.adapters.index, names)))
        runners = checks.runners
        if not parts.may_pad:
            prompt = prompt.with_padding_kept()
        wants_cache = config.return_dict_in_generate or compat.cache_in(arguments) is not None
        if parts.cache != "static" and (wants_cache or prompt.inputs.dim() != 2):
            raise Unsupported('the call uses a cache or embeddings, which needs tuning with cache="static"')
        if prompt.inputs.dim() != 2 and not runners.prefill.takes_embeds:
            raise Unsupported("the model's per-layer embeddings need the tokens: pass input_ids")
        rope_switch = read_rope_switch(model, prompt)
        make_drafter = self.drafting.prepare(checks, config, arguments, input_ids, prompt.pads)
        if not (uses_cache or config.use_cache):  # `generate` switches it on for embeddings.
            checks.check_without_cache()
        checks.check_up_to(prompt.end + prompt.new_tokens)
        cache = compat.cache_in(prepared) if wants_cache else None
        if has_images:
            if not config.use_cache:
                raise Unsupported("the call has images, and passes use_cache=False")
            check_ending(model, prepared)
            images = ImagePrompt(parts.for_prefill.model, input_ids, config, prepared, cache)
            check_images(plan, checks, lambda: (prompt, images))
            prompt = dataclasses.replace(prompt, own_prefill=images.prefill)
        observers = Observers(
            streamer=arguments.get("streamer"),
            callbacks=any(arguments.get(name) for name in CALLBACKS),
            scores=bool(config.return_dict_in_generate and config.output_scores),
            logits=bool(config.return_dict_in_generate and config.output_logits),
            cache=cache is not None,
        )

        def finish() -> Any:
            if observers.streamer is not None:
                observers.streamer.put(input_ids.cpu())
            rows, start, end = prompt.sequences(), prompt.start, prompt.end
            sampler = RectangleSampler(model, rows, input_ids, config, logits_processor, stopping_criteria, observers)
            engine = parts.engine(runners, sampler, make_drafter(sampler), lockstep=True, rope_switch=rope_switch)
            for row in rows:
                row.keeps_cache = observers.cache
                engine.add(row)
            if start and not prompt.own_prefill:
                for row, pad in zip(rows, prompt.pads, strict=True):
                    engine.scheduler.start_at(row, max(0, start - pad))
                copy_in(prompt.past, parts.executor.cache, rows, prompt.pads)
            engine.run()
            if cache is not None:
                copy_out(parts.executor.cache, rows, prompt.pads, start, end + len(sampler.columns) - 1, cache)
            if observers.streamer is not None:
                observers.streamer.end()
            if not config.return_dict_in_generate:
                return sampler.sequences()
            scores, logits = sampler.kept(sampler.scores), sampler.kept(sampler.logits)
            return compat.generation_output(cache, sequences=sampler.sequences(), scores=scores, logits=logits)

        return finish

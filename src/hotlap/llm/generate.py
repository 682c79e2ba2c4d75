"""Stands in for a tuned model's `generate`, and sends each call down the fast path or to the stock code."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hotlap.errors import Unsupported
from hotlap.graphs.record import named_arguments
from hotlap.llm import compat
from hotlap.llm.cache import copy_out
from hotlap.llm.decoders import Decoder, StaticDecoder
from hotlap.llm.lookup import LookupDecoder
from hotlap.llm.loop import decode
from hotlap.llm.mode import inference
from hotlap.llm.plan import Plan
from hotlap.llm.request import CALLBACKS, check_tokens, length_limit, read_lookup, read_prompt, read_rules, screen
from hotlap.tuning.attach import Override
from hotlap.tuning.report import Findings

RUNS_AHEAD_ON = ("cuda",)
STALL_SECONDS = 5.0
NO_DRAFTS = "Prompt lookup drafts nothing: compiled steps are faster than checking drafts in eager."


class TunedGenerate(Override):
    def __init__(self, model: Any, findings: Findings, plan: Plan | str) -> None:
        """`plan` is the reason if there is no fast path at all."""
        super().__init__(model, "generate", findings)
        self.plan = plan
        self.signature = inspect.signature(self.original)
        self.preparer = compat.Preparer(model)
        self.loop_signature = inspect.signature(functools.partial(self._accept, None, None))  # type: ignore[arg-type]
        self.lock = threading.RLock()
        self.running = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = named_arguments(self.signature, args, kwargs)
        check_tokens(self.owner, arguments)
        with contextlib.ExitStack() as turn:
            try:
                finish = self._prepare(arguments, turn)
            except Unsupported as reason:
                self.findings.count_fallback(str(reason))
            else:
                self.findings.count_tuned()
                return finish()
        return self.original(*args, **kwargs)

    def close(self) -> None:
        with self.lock:
            self.plan = "the model was untuned"

    def _prepare(self, arguments: dict[str, Any], turn: contextlib.ExitStack) -> Callable[[], Any]:
        """Do everything that may rule the fast path out, none of which the caller can notice."""
        if isinstance(plan := self.plan, str):
            raise Unsupported(plan)
        stock = screen(self.preparer, arguments)
        if torch.is_autocast_enabled(self.owner.device.type):
            raise Unsupported("autocast is on")
        self._wait_for_turn(plan)
        turn.callback(self.lock.release)
        if self.running:
            raise Unsupported("generate() was called from inside another call of it")
        plan.follow_changes()
        # The stock code checks and completes the arguments, and then hands them to `_accept` for its loop.
        loop = compat.with_signature(functools.partial(self._accept, plan, arguments), self.loop_signature)
        return stock(custom_generate=loop)  # type: ignore[no-any-return]

    def _wait_for_turn(self, plan: Plan) -> None:
        """The call in front may have a callback that is waiting for this one."""
        while True:
            before = self.findings.tuned_calls, plan.decoder.length
            if self.lock.acquire(timeout=STALL_SECONDS):
                return
            if before == (self.findings.tuned_calls, plan.decoder.length):
                raise Unsupported("another thread's call had stalled")

    def _accept(
        self,
        plan: Plan,
        arguments: dict[str, Any],
        _: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **prepared: Any,
    ) -> Callable[[], Any]:
        model, decoder, streamer = self.owner, plan.decoder, arguments.get("streamer")
        static = isinstance(decoder, StaticDecoder)
        prompt = read_prompt(
            model, input_ids, prepared, arguments.get("attention_mask"), length_limit(stopping_criteria)
        )
        if not any((size == 1) == (len(input_ids) == 1) for size in plan.batch_sizes):
            kind = "single prompts" if len(input_ids) == 1 else "batches"
            raise Unsupported(f"it was not tuned for {kind}: see batch_sizes")
        wants_cache = generation_config.return_dict_in_generate or compat.cache_in(arguments) is not None
        if not static and (wants_cache or prompt.inputs.dim() != 2):
            raise Unsupported('the call uses a cache or embeddings, which needs tuning with cache="static"')
        drafting = None
        if lookup := read_lookup(model, prompt, generation_config):
            if not isinstance(decoder, StaticDecoder):
                raise Unsupported('the call asks for prompt lookup, which needs tuning with cache="static"')
            if plan.step.backend.name != "inductor":
                plan.verify_drafts(1 + lookup.drafts)
                drafting = LookupDecoder(decoder, input_ids, lookup)
            elif NO_DRAFTS not in self.findings.notes:
                self.findings.notes.append(NO_DRAFTS)
        # A callback must not see a step that the stock loop would not have taken.
        run_ahead = input_ids.device.type in RUNS_AHEAD_ON and not any(arguments.get(name) for name in CALLBACKS)
        run_ahead &= drafting is None
        rules = read_rules(model, prompt, generation_config, logits_processor, stopping_criteria, streamer, run_ahead)
        cache = compat.cache_in(prepared) if wants_cache else None

        def finish() -> Any:
            with self._using(decoder):
                if streamer is not None:
                    streamer.put(input_ids.cpu())
                start, end = prompt.start, prompt.end
                out = decode(drafting or decoder, prompt, input_ids, rules)
                if drafting:
                    self.findings.count_drafts(drafting.tally)
                if cache is not None and isinstance(decoder, StaticDecoder) and decoder.state is not None:
                    copy_out(decoder.state, cache, start, end + out.ids.shape[1] - input_ids.shape[1] - 1)
                if streamer is not None:
                    streamer.end()
            if not generation_config.return_dict_in_generate:
                return out.ids
            scores, logits = tuple(out.scores) or None, tuple(out.logits) or None
            return compat.generation_output(cache, sequences=out.ids, scores=scores, logits=logits)

        return finish

    @contextlib.contextmanager
    def _using(self, decoder: Decoder) -> Iterator[None]:
        self.running = True
        try:
            with inference(self.owner.device):
                yield
        except BaseException:
            decoder.release(everything=True)  # It may have been stopped halfway through growing or capturing.
            raise
        finally:
            self.running = False
        decoder.release(everything=False)

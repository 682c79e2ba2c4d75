"""Stands in for a tuned model's `generate`, and sends each call down the fast path or to the stock code."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotlap.errors import Unsupported
from hotlap.graphs.record import named_arguments
from hotlap.llm import compat
from hotlap.llm.cache import copy_out
from hotlap.llm.condition import Condition, examine
from hotlap.llm.decoders import Decoder, StaticDecoder
from hotlap.llm.loop import decode
from hotlap.llm.request import CALLBACKS, length_limit, read_prompt, read_rules, screen
from hotlap.tuning.attach import Override
from hotlap.tuning.report import Findings


@contextlib.contextmanager
def inference(device: torch.device) -> Iterator[None]:
    """The one mode in which steps are built and run, whatever mode the caller is in."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            # cuDNN's attention builds a plan for every new length, which takes longer than a prefill.
            stack.enter_context(
                sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
            )
        yield


@dataclass
class Plan:
    """The winner of tuning."""

    decoder: Decoder
    rebuild: Callable[[], Decoder]
    condition: Condition
    batch_sizes: tuple[int, ...]


class TunedGenerate(Override):
    def __init__(self, model: Any, findings: Findings, plan: Plan | str) -> None:
        """`plan` is the reason if there is no fast path at all."""
        super().__init__(model, "generate", findings)
        self.plan = plan
        self.signature = inspect.signature(self.original)
        self.lock = threading.RLock()
        self.running = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            arguments = named_arguments(self.signature, args, kwargs)
            with self.lock:
                finish = self._prepare(arguments)
                self.findings.count_tuned()
                return finish()
        except _Declined as declined:
            self.findings.count_fallback(str(declined))
        return self.original(*args, **kwargs)

    def close(self) -> None:
        with self.lock:
            self.plan = "the model was untuned"

    def _prepare(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        """Do everything that may rule the fast path out, none of which the caller can notice."""
        try:
            plan = self._current_plan()
            # The stock code checks and completes the arguments, and then hands them to `_accept` for its loop.
            accept = functools.partial(self._accept, plan, arguments)
            return self.original(**screen(self.owner, arguments), custom_generate=accept)  # type: ignore[no-any-return]
        except Unsupported as reason:
            raise _Declined(reason) from None

    def _current_plan(self) -> Plan:
        plan, model = self.plan, self.owner
        if isinstance(plan, str):
            raise Unsupported(plan)
        if self.running:
            raise Unsupported("generate() was called from inside another call of it")
        condition = examine(model)
        if condition.verified != plan.condition.verified:
            raise Unsupported("the model's device, dtype or layers have changed: call hotlap.tune again")
        if torch.is_autocast_enabled(model.device.type):
            raise Unsupported("autocast is on")
        if condition != plan.condition:
            plan.decoder, plan.condition = plan.rebuild(), condition
        return plan

    def _accept(
        self,
        plan: Plan,
        arguments: dict[str, Any],
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **prepared: Any,
    ) -> Callable[[], Any]:
        decoder, streamer = plan.decoder, arguments.get("streamer")
        static = isinstance(decoder, StaticDecoder)
        prompt = read_prompt(model, input_ids, prepared, length_limit(stopping_criteria))
        if not any((size == 1) == (len(input_ids) == 1) for size in plan.batch_sizes):
            kind = "single prompts" if len(input_ids) == 1 else "batches"
            raise Unsupported(f"it was not tuned for {kind}: see batch_sizes")
        wants_cache = generation_config.return_dict_in_generate or compat.cache_in(arguments) is not None
        if not static and (wants_cache or prompt.inputs.dim() != 2):
            raise Unsupported('the call uses a cache or embeddings, which needs tuning with cache="static"')
        # A callback must not see a step that the stock loop would not have taken.
        run_ahead = input_ids.is_cuda and not any(arguments.get(name) for name in CALLBACKS)
        rules = read_rules(model, prompt, generation_config, logits_processor, stopping_criteria, streamer, run_ahead)
        cache = compat.cache_in(prepared) if wants_cache else None

        def finish() -> Any:
            with self._using(decoder):
                if streamer is not None:
                    streamer.put(input_ids.cpu())
                start, end = prompt.start, prompt.end
                out = decode(decoder, prompt, input_ids, rules)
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


class _Declined(Exception):
    """Keeps a reason to run the stock code apart from an `Unsupported` that a caller's callback raises."""

"""What a tuned model generates with, and how that follows the model when it changes."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from hotlap.engine.choose import sampler_launches
from hotlap.engine.mode import inference
from hotlap.engine.runner import ModelRunner, Runners
from hotlap.errors import Unsupported, describe
from hotlap.guard.digest import settings_digest
from hotlap.guard.guard import Guard
from hotlap.hf.caches import cache_spec_of
from hotlap.hf.trainers import Marks, unmarked
from hotlap.llm.backends import Eager, LanguageBackend
from hotlap.llm.changes import changes, guard_of, needs_verifying, reasons_to_tune_again
from hotlap.llm.late_checks import LateChecks, ShortOfMemory, unless_out_of_memory
from hotlap.llm.mixed_adapters import mixed_checks
from hotlap.llm.modes import autocast_problem, check_adapters_dropout, dropout_problem, training_problem
from hotlap.llm.obstacles import check_loop, check_model
from hotlap.llm.parts import Parts
from hotlap.llm.reference_run import ignores_padding


@dataclass(frozen=True)
class Winner:
    backend: LanguageBackend
    runner: ModelRunner


class Refusal(NamedTuple):
    guard: Guard  # of the model that the winners could not follow
    reason: str


class Plan:
    def __init__(self, parts: Parts, prefill: Winner, decode: Winner) -> None:
        self.parts = parts
        self.backends = prefill.backend, decode.backend
        self.runners = Runners(prefill.runner, decode.runner)
        self.guard = guard_of(parts.model)  # of the model for which the runners were last built
        self.built = True  # whether they still are
        self.format = parts.model.dtype, parts.model.device
        self.marks: Marks | None = None  # as of the guard
        self.mixed: LateChecks | str | None = None  # or why there are none
        self.was_touched = False  # between the last call and this one
        self.training_problems: dict[tuple[nn.Module, ...], str | None] = {}  # by the layers in that mode
        self.refusal: Refusal | None = None
        self.own_state: str | None = None  # a setting that the model's own code keeps changing
        self.checks = LateChecks(parts, self.runners, bool(self.guard.code.foreign))
        self.settings = settings_digest(parts.model)  # as they were searched with, for a saved file
        # Such a runner takes the weights as they are at each call, so it outlasts a change, and is not compiled again.
        self.lasting = None if decode.runner.holds_weights else decode.runner
        for source in (parts.for_prefill, parts.for_decode):
            source.runners.clear()

    def warm_up(self) -> None:
        """Compile and capture now what calls would otherwise wait for, or could not capture beside other threads."""
        for launch in sampler_launches(self.parts.model.config.get_text_config().vocab_size, self.parts.spec):
            launch()
        self._capture_ahead(self.runners)

    def _capture_ahead(self, runners: Runners) -> None:
        executor, (prefill, decode) = self.parts.executor, runners
        executor.capture_ahead(decode, decode.decode_buckets(self.parts.policy.max_rows))
        executor.capture_ahead(prefill, prefill.prefill_buckets())
        executor.end_call(free_cache=True)

    def check(self) -> None:
        """Raise `Unsupported` if the winners cannot run the model as it is now, with all that stands in the way."""
        try:
            self._follow_changes()
        except ShortOfMemory:
            raise
        except Unsupported as reason:
            model = self.parts.model
            autocast = autocast_problem(model.dtype, model.device, Marks.on(model))
            raise Unsupported(_listed(str(reason), autocast, dropout_problem(model))) from None
        self._check_modes()

    def _follow_changes(self) -> None:
        model, quantized = self.parts.model, self.parts.quantized
        check_loop(model)
        if self.own_state:
            raise Unsupported(f"the model changes {self.own_state} in each call")
        is_current = self.built and not (quantized and quantized.is_stale)
        holds = is_current and self.guard.holds()
        self.was_touched = not holds and self.marks is not None  # Before the first call, tuning itself has touched it.
        if holds:
            return
        self.marks = None
        if self.refusal and self.refusal.guard.holds():
            raise Unsupported(self.refusal.reason)
        check_model(model, tuned=True)
        now = guard_of(model)
        if is_current and _is_alike(now, self.guard):
            self.guard = now
        else:
            self._rebuild(now, changes(now, self.guard))

    def _check_modes(self) -> None:
        """Raise `Unsupported` if training mode or autocast would give other results than the runners do."""
        model = self.parts.model
        marks = self.marks = self.marks or Marks.on(model)
        if problem := autocast_problem(*self.format, marks):
            raise Unsupported(_listed(problem, dropout_problem(model)))
        if marks.training and marks.training not in self.training_problems:
            with unless_out_of_memory():
                self.training_problems[marks.training] = training_problem(model)
        if problem := self.training_problems.get(marks.training):
            raise Unsupported(problem)

    def mixing_adapters(self) -> LateChecks:
        """The checks, and with them the runners, for rows that have different adapters."""
        if self.marks and self.marks.training:
            check_adapters_dropout(self.parts.model)
        if self.mixed is None:
            is_fused = self.backends[1].name == "fused"
            try:
                with unless_out_of_memory(), inference(self.format[1]):
                    mixed = mixed_checks(self.parts, is_fused, bool(self.guard.code.foreign))
                    self._capture_ahead(mixed.runners)
                self.mixed = mixed
            except ShortOfMemory:
                raise
            except Unsupported as reason:
                self.mixed = str(reason)
        if isinstance(self.mixed, str):
            raise Unsupported(self.mixed)
        return self.mixed

    @property
    def may_be_trained(self) -> bool:
        """Then the next step of training needs the cache's memory."""
        return self.was_touched or bool(self.marks and self.marks.are_there)

    def for_runners(self) -> contextlib.AbstractContextManager[object]:
        runners = [*self.runners, *(self.mixed.runners if isinstance(self.mixed, LateChecks) else ())]
        if self.marks and self.marks.are_there and any(runner.wraps_forward for runner in runners):
            return unmarked(self.parts.model)
        return contextlib.nullcontext()

    def _rebuild(self, now: Guard, changed: list[str]) -> None:
        self._let_go()
        if self.refusal and _is_alike(now, self.refusal.guard):
            self.refusal = self.refusal._replace(guard=now)
            raise Unsupported(self.refusal.reason)
        try:
            if reason := next(reasons_to_tune_again(now, self.guard), None):
                raise Unsupported(reason)
            with unless_out_of_memory(), unmarked(self.parts.model):
                self._build(now, changed)
        except Exception as error:
            self._let_go()
            if self.own_state or isinstance(error, ShortOfMemory):
                raise
            self.refusal = Refusal(
                now, f"the winner cannot run the model as it is now ({describe(error)}): call hotlap.tune again"
            )
            raise Unsupported(self.refusal.reason) from None

    def _let_go(self) -> None:
        """Free all that was made from the old weights. Until a build has succeeded, every call tries one."""
        parts = self.parts
        self.built = False
        self.training_problems.clear()
        self.mixed = None
        self.guard.let_go()
        parts.executor.drop_graphs()
        parts.executor.end_call(free_cache=True)
        parts.renew_sources(quantized=False)
        self.runners = self.checks.runners = Runners(*[Eager().build(parts.for_prefill)] * 2)
        if self.lasting is not None:
            self.lasting.read_from(parts.model)

    def _build(self, now: Guard, changed: list[str]) -> None:
        parts, model = self.parts, self.parts.model
        verifies = needs_verifying(changed, now)
        if model.device != self.format[1]:
            raise Unsupported("the model's device has changed")
        with inference(model.device):
            if model.dtype != self.format[0]:
                self.lasting = None
                parts.follow_dtype()
                self.format = model.dtype, model.device
                verifies = True
            if verifies and (cache_spec_of(model), ignores_padding(model)) != (parts.spec, parts.may_pad):
                raise Unsupported(f"{changed[0]} has changed, and with it the model's cache")
            parts.renew_sources()
            if self.lasting is not None:
                self.lasting.read_from(parts.for_decode.model)
                parts.for_decode.runners[self.backends[1].name] = self.lasting
            runners = Runners(self.backends[0].build(parts.for_prefill), self.backends[1].build(parts.for_decode))
        if verifies:
            checks = LateChecks(parts, runners, bool(now.code.foreign))
            checks.check_changed_model()
            if changed_again := changes(guard_of(model), now):
                self.own_state = changed_again[0]
                raise Unsupported(f"the model changes {self.own_state} in each call")
            self.checks = checks
        self.runners = self.checks.runners = runners
        if verifies:
            with inference(model.device):
                self.warm_up()
        self.lasting = None if runners.decode.holds_weights else runners.decode
        self.guard = now
        self.refusal = None
        self.built = True


def _listed(*problems: str | None) -> str:
    return "; ".join(filter(None, problems))


def _is_alike(now: Guard, earlier: Guard) -> bool:
    return not changes(now, earlier) and not earlier.code.replaced() and now.addresses == earlier.addresses

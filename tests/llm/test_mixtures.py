"""The rule for mixtures of experts in reduced precision, and their reference."""

import contextlib
import copy
from itertools import accumulate

import pytest
import torch

import hotlap
from hotlap.engine.mode import inference
from hotlap.engine.runner import Runners
from hotlap.errors import Unsupported
from hotlap.hf.experts import routed_share
from hotlap.hf.forward import Forward
from hotlap.hf.forward_runner import ForwardRunner
from hotlap.llm.late_checks import LateChecks
from hotlap.llm.mixture_check import has_near_ties
from hotlap.llm.parts import Parts
from hotlap.llm.reference_run import ReferenceRun
from hotlap.llm.trials import Trials
from hotlap.torch_compat import allocations_during
from tests.llm.mixtures import BUGS, SHAPES, mixture, with_bug, with_other_kernels
from tests.models import DEVICE, calls, prompts, tiny, winners

MEASURED = ["mixtral", "qwen3_moe", "gpt_oss", "gemma4_text"]
IMPLEMENTATIONS = ["grouped_mm", "batched_mm", "eager"]


@pytest.fixture(autouse=True)
def _all_steps(quick, monkeypatch):
    monkeypatch.setattr("hotlap.llm.trials.STEPS", 8)


class Examiner:
    def __init__(self, model):
        with inference(model.device):
            self.parts = Parts(model, "static", None, [1, 2])
            self.trials = Trials(self.parts)

    def runner(self, model):
        return ForwardRunner(model, self.parts.spec, self.parts.may_pad)

    def problem(self, runner, phase):
        """The first that `tune` would report."""
        with inference(self.parts.model.device):
            trial = self.trials.prefill() if phase == "prefill" else self.trials.decode(self.runner(self.parts.model))
            problems = ((case.name, case.judge(runner, 0.0).problem) for case in (*trial.cases, *trial.judged_cases))
            return next((f"{name}: {problem}" for name, problem in problems if problem), None)


class Skewed(ForwardRunner):
    """Scales the logits of the spans that `hits` picks."""

    def __init__(self, parts, hits, factor):
        super().__init__(parts.model, parts.spec, parts.may_pad)
        self.hits = hits
        self.factor = factor

    def __call__(self, batch, cache):
        logits = super().__call__(batch, cache).clone()
        ends = dict(zip(accumulate(span.end - span.start for span in batch.spans), batch.spans, strict=True))
        for row, token in enumerate(batch.logit_indices.tolist()):
            if self.hits(ends[token + 1]):
                logits[row] *= self.factor
        return logits


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("mixtral", torch.bfloat16),
        *(pytest.param(name, torch.float16, marks=pytest.mark.slow) for name in MEASURED),
        pytest.param("gpt_oss", torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_other_rounding_passes_and_planted_bugs_do_not(name, dtype, phase):
    model = mixture(name, dtype)
    examiner = Examiner(model)
    assert examiner.problem(examiner.runner(with_other_kernels(model)), phase) is None
    bugs = [bug for bug in BUGS if (name, bug) != ("gemma4_text", "not renormalised")]  # Its next norm undoes that.
    if routed_share(model) < 1 / 4:  # In two layers, too few of these tokens meet any one expert.
        bugs.remove("one expert zeroed")
    assert [bug for bug in bugs if not examiner.problem(examiner.runner(with_bug(model, bug)), phase)] == []


@pytest.fixture
def examiner():
    """Its padded batch has prompts of 17 and 7 tokens, and its single one has 20."""
    return Examiner(mixture("mixtral", torch.float16))


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_bug_in_the_most_padded_row_alone_is_caught(examiner, phase):
    runner = Skewed(examiner.parts, lambda span: span.sequence.prompt_len < 17, 1.02)
    assert "batch 2: in row 1," in examiner.problem(runner, phase)


def test_a_bug_in_decoding_alone_is_caught(examiner):
    runner = Skewed(examiner.parts, lambda span: span.start >= span.sequence.prompt_len, 1.02)
    assert examiner.problem(runner, "prefill") is None
    assert "median token" in examiner.problem(runner, "decode")


@pytest.mark.parametrize(("factor", "passes"), [(1.4, True), (0.0, False), (torch.nan, False)])
def test_one_token_may_have_other_experts_but_may_not_be_lost(examiner, factor, passes):
    runner = Skewed(examiner.parts, lambda span: span.end == span.sequence.prompt_len + 3, factor)
    assert (examiner.problem(runner, "decode") is None) == passes


def test_a_bug_that_most_tokens_miss_is_caught(examiner):
    runner = Skewed(examiner.parts, lambda span: span.end - span.sequence.prompt_len in (2, 4, 6), 1.05)
    assert "upper quartile" in examiner.problem(runner, "decode")


def test_one_prompt_may_be_off_as_a_whole(examiner):
    first = examiner.trials.stock["batch 1"].prompt.inputs[0].tolist()
    hit = []

    def is_first(span):
        hit.append(list(span.sequence.tokens[:20]) == first)
        return hit[-1]

    assert examiner.problem(Skewed(examiner.parts, is_first, 1.1), "decode") is None and any(hit)


@pytest.mark.parametrize(
    ("past_the_prompt", "passes"),
    [({3}, True), ({0}, False), ({1, 2, 3, 4, 5}, False)],
    ids=["tie", "prefill", "decode"],
)
def test_late_checks_follow_the_same_rule(examiner, past_the_prompt, passes):
    runner = Skewed(examiner.parts, lambda span: span.end - span.sequence.prompt_len in past_the_prompt, 1.2)
    checks = LateChecks(examiner.parts, Runners(runner, runner), has_foreign_code=False)
    with contextlib.nullcontext() if passes else pytest.raises(Unsupported, match="median token"):
        checks.check_changed_model()


def test_a_dense_model_keeps_the_stricter_rule():
    examiner = Examiner(tiny("llama", torch.float16))
    runner = Skewed(examiner.parts, lambda span: span.end == span.sequence.prompt_len + 3, 1.4)
    assert examiner.problem(runner, "decode")
    assert not has_near_ties(Parts(mixture("mixtral"), "static", None, [1]))  # and so does float32


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_mixture_is_tuned_in_half_precision(quantize):
    model = hotlap.tune(mixture("gpt_oss", torch.bfloat16), backends=["eager"], quantize=quantize)
    model.generate(**prompts(5, 3), max_new_tokens=2)
    assert (winners(model), calls(model)) == (["eager", "eager"], (1, 0))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", SHAPES)
def test_the_reference_is_a_float32_copy_whatever_computes_the_experts(name, implementation):
    model = mixture(name, torch.bfloat16)
    model.set_experts_implementation(implementation)
    run = ReferenceRun.take(model, 9, [0, 2], 2)
    ids, pads = torch.cat([run.prompt.inputs, run.tokens[:, :1]], 1), torch.tensor([0, 2], device=DEVICE)
    wide = copy.deepcopy(model).float()
    embedding = wide.get_input_embeddings()  # Gemma scales what it looks up, which the reference leaves as it is.
    embedding.register_forward_hook(lambda _, args, __: model.get_input_embeddings()(*args).float())
    want = Forward(wide).span(ids, 0, pads, True, None, keep=2)
    torch.testing.assert_close(run.reference, want, rtol=1e-4, atol=1e-4)
    assert model.config._experts_implementation == implementation


def test_a_reference_in_float64_needs_no_grouped_product(monkeypatch):
    monkeypatch.setattr("hotlap.llm.reference_run.reference_dtype", lambda *_: torch.float64)
    run = ReferenceRun.take(mixture("mixtral"), 9, [0], 2)
    torch.testing.assert_close(run.reference.float(), run.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(DEVICE != "cpu", reason="it reads the CPU's allocator")
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_the_reference_holds_about_one_layer_in_float32(monkeypatch, implementation):
    model = mixture("qwen3_moe", torch.bfloat16, num_hidden_layers=3, num_experts=32, moe_intermediate_size=256)
    stock = model.generate(**prompts(16), max_new_tokens=2, return_dict_in_generate=True, output_logits=True)
    monkeypatch.setattr("hotlap.llm.reference_run._generate", lambda *_, **__: stock)
    model.set_experts_implementation(implementation)
    layer = 4 * sum(weight.numel() for weight in model.model.layers[0].parameters())
    peak = max(accumulate(allocations_during(lambda: ReferenceRun.take(model, 16, [0], 2))))
    assert layer <= peak < 1.2 * layer

"""The model's own `forward`, replayed as a CUDA graph."""

import copy

import pytest
import torch

import hotlap
from hotlap.engine.batch import InputBuffers
from hotlap.engine.kv_cache import KVCache
from hotlap.engine.mode import inference
from hotlap.engine.sequence import Sequence, Span
from hotlap.hf.caches import cache_spec_of
from hotlap.hf.forward_runner import ForwardRunner
from hotlap.hf.graph_runner import GraphRunner
from hotlap.llm.backends import Fused
from hotlap.torch_compat import TorchDispatchMode
from hotlap.tuning.timing import Timing
from tests.llm.mixtures import SHAPES as MIXTURES
from tests.llm.mixtures import mixture
from tests.models import DEVICE, calls, candidates, logits_of, prompts, tiny, winners
from tests.vision_models import processed, tiny_vlm

aten = torch.ops.aten
DENSE = ["llama", "gpt2", "opt", "gemma2", "gemma3", "gemma4-shared", "gpt_neox", "cohere", "starcoder2", "phi", "olmo"]
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it stands in for a GPU")


class NoWaits(TorchDispatchMode):
    """Raises where the host would wait for a GPU: to read a value or a size, or to copy from its own memory."""

    # The grouped product has no kernel in float32.
    WAITS = (
        aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select,
        aten._unique2, aten.bincount, aten.lift_fresh, aten._grouped_mm,
    )  # fmt: skip

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        by_mask = func is aten.index.Tensor and any(one is not None and one.dtype == torch.bool for one in args[1])
        if func.overloadpacket in self.WAITS or by_mask:
            raise RuntimeError(f"{func} waits")
        return func(*args, **kwargs or {})


@pytest.fixture
def captures(monkeypatch):
    """Without a GPU, a capture runs the step once and fails at a wait. A replay runs it again."""

    def capture(step, share_with):
        with monkeypatch.context() as patch, NoWaits():
            patch.setattr(torch.Tensor, "tolist", torch.Tensor.nonzero)  # On a CPU it dispatches nothing.
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            step()
        return step

    if DEVICE == "cpu":
        monkeypatch.setattr("hotlap.engine.executor.CAPTURES_ON", ("cpu",))
        monkeypatch.setattr("hotlap.engine.executor.capture", capture)
        monkeypatch.setattr("hotlap.hf.replayed_runner.COLUMNS_AHEAD", 256)
    return capture


def build(name):
    return mixture(name) if name in MIXTURES else tiny(name)


def assert_same_logits(model, stock, *lengths):
    batch = prompts(*lengths)
    torch.testing.assert_close(logits_of(model, 4, **batch), logits_of(stock, 4, **batch), rtol=2e-4, atol=2e-4)


@on_cpu
@pytest.mark.parametrize("name", [*DENSE, *MIXTURES])
def test_the_step_never_waits_for_the_device(captures, name):
    model = build(name)
    spec = cache_spec_of(model)
    runner = GraphRunner(model, spec, may_pad=True)
    with inference(model.device):
        batch = InputBuffers(len(spec.windows), spec.device).load([], runner.decode_buckets(2)[-1])
        cache = KVCache(spec)
        assert captures(lambda: runner(batch, cache), None)().isfinite().all()


@pytest.mark.parametrize("name", [*DENSE, *MIXTURES] if DEVICE == "cuda" else ["opt", "gpt_oss"])
def test_replayed_steps_give_the_stock_logits(captures, name):
    stock = build(name)
    model = hotlap.tune(copy.deepcopy(stock), strategy="cuda_graph")
    for lengths in ([5], [19, 2, 7], [3] * 9):
        assert_same_logits(model, stock, *lengths)
    assert candidates(model)["cuda_graph"]["cuda_graph"] and calls(model) == (3, 0)
    assert "without a CUDA graph" not in str(hotlap.report(model))


def test_replayed_steps_take_each_rows_offset_after_images(captures):
    stock = tiny_vlm("qwen3_vl")
    model = hotlap.tune(copy.deepcopy(stock), strategy="cuda_graph")
    batch = processed(model, [2, "image", "image", 3], [5], ["image", 9])
    torch.testing.assert_close(logits_of(model, 4, **batch), logits_of(stock, 4, **batch), rtol=2e-4, atol=2e-4)
    assert candidates(model)["cuda_graph"]["cuda_graph"] and calls(model) == (1, 0)
    assert "without a CUDA graph" not in str(hotlap.report(model))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MIXTURES)
def test_mixtures_are_captured_in_half_precision(name, dtype):
    model = hotlap.tune(mixture(name, dtype), strategy="cuda_graph")
    model.generate(**prompts(5, 9), max_new_tokens=4)
    assert candidates(model)["cuda_graph"]["cuda_graph"] and calls(model) == (1, 0)


def test_it_follows_new_weights_and_is_saved(captures, tmp_path):
    model, other = hotlap.tune(tiny("opt"), strategy="cuda_graph"), tiny("opt", seed=1)
    hotlap.save(model, tmp_path / "opt.hotlap")
    model.load_state_dict(copy.deepcopy(other.state_dict()), assign=True)
    loaded = hotlap.load(copy.deepcopy(other), tmp_path / "opt.hotlap")
    for one in (model, loaded):
        assert_same_logits(one, other, 6, 4)
        assert one.generate.plan.runners.decode.cuda_graph and calls(one) == (1, 0)


def test_a_step_that_waits_is_ruled_out_and_harms_nothing(captures):
    stock = mixture("mixtral")
    stock.set_experts_implementation("eager")  # It asks the device which experts were chosen.
    model = hotlap.tune(copy.deepcopy(stock), backends=["cuda_graph"])
    candidate = candidates(model)["cuda_graph"]
    assert candidate["status"] == "unsupported" and "cannot be captured" in candidate["reason"]
    assert winners(model) == ["eager", "eager"] and "without a CUDA graph" not in str(hotlap.report(model))

    assert_same_logits(model, stock, 6, 4)
    assert torch.rand(2, device=DEVICE).isfinite().all()  # A broken capture makes the generator raise.
    assert candidates(hotlap.tune(tiny("opt"), strategy="cuda_graph"))["cuda_graph"]["cuda_graph"]


def test_copies_of_the_experts_stay_within_one_layer():
    model = mixture("mixtral")  # A token takes 2 of its 8.
    runner = GraphRunner(model, cache_spec_of(model), may_pad=True)
    shape = runner.decode_buckets(1)[0]
    span = Span(Sequence.of(0, [1, 2], 1), 1, 2, 1, 2, ())
    assert [runner.bucket(shape._replace(num_seqs=rows), [span]) is not None for rows in (4, 5)] == [True, False]


@on_cpu
def test_it_needs_a_gpu():
    candidate = candidates(hotlap.tune(tiny("opt"), backends=["cuda_graph"]))["cuda_graph"]
    assert (candidate["status"], candidate["reason"]) == ("unsupported", "it needs an NVIDIA GPU")


def test_it_is_skipped_once_fused_leads(captures, monkeypatch):
    def fused_leads(calls, _):
        return {name: Timing((0.1 if name == "fused" else 1.0,)) for name in calls}

    class Fast(ForwardRunner):
        beats_compilers = True

    monkeypatch.setattr(Fused, "runner_for", lambda _, source: Fast(source.model, source.spec, True))
    monkeypatch.setattr("hotlap.tuning.search.time_calls", fused_leads)
    candidate = candidates(hotlap.tune(tiny()))["cuda_graph"]
    assert candidate["status"] == "skipped" and "fused" in candidate["reason"]

"""Calls that are unlike the samples, and all that a caller can observe beside values."""

import copy
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import hotlap
from hotlap.modules.rehearsal import Rehearsal
from tests.models import calls, reasons
from tests.modules.toys import Frozen, Given, Net, Traced, candidates, frozen, notes, set_timings, winners

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))
IDS = torch.tensor([[5, 6, 7]])
REAL = ["onnxruntime", pytest.param("inductor", marks=pytest.mark.slow)]
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")


class Computes(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(8, 8)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, x, *more):
        return self.function(self, x, *more)


class Packed(Frozen):
    """Like ONNX Runtime, it returns new contiguous tensors."""

    def build(self, module, graph):
        run = super().build(module, graph)
        return lambda *tensors: [each.clone(memory_format=torch.contiguous_format) for each in run(*tensors)]


def tuned_and_stock(model, samples, backend, **options):
    if backend == "onnxruntime":
        pytest.importorskip("onnxruntime")
    stock = copy.deepcopy(model)
    hotlap.tune(model, samples, backends=[backend], strategy=getattr(backend, "name", backend), **options)
    return model, stock


def with_one(tensor, value):
    changed = tensor.clone()
    changed.view(-1)[1] = value
    return changed


def test_a_nan_is_not_lost():
    def bounded(self, x):
        y = self.layer(x)
        return y.clamp(-self.limit, self.limit), y.clamp(-2, 2), y.relu(), x.amax(-1), x.argmax(-1)

    model, stock = tuned_and_stock(Computes(bounded, limit=torch.full((8,), 2.0)), [X], "onnxruntime")
    for x in (X * 2, with_one(X, math.nan), with_one(X, math.inf)):
        assert_close(model(x), stock(x), equal_nan=True)
    assert calls(model) == (1, 2)
    assert "x holds a NaN" in reasons(model) and "x has a value over" in reasons(model)


def test_a_nan_that_the_model_makes_is_not_lost():
    def largest(self, x):
        y = (x + 50).log()
        return y.amax(-1), y.argmax(-1)

    model, stock = tuned_and_stock(Computes(largest), [X], "onnxruntime")
    for x in (X * 2, with_one(X, -51)):
        assert_close(model(x), stock(x), equal_nan=True)
    assert calls(model) == (1, 1) and "the tuned code failed" in reasons(model)


@pytest.mark.parametrize("backend", REAL)
def test_an_id_out_of_range_raises(backend):
    model, stock = tuned_and_stock(nn.Sequential(nn.Embedding(200, 8), nn.Linear(8, 3)).eval(), [IDS], backend)
    assert_close(model(torch.tensor([[0, 199, 100]])), stock(torch.tensor([[0, 199, 100]])))
    for index in (-100, -1, 200):
        with pytest.raises(IndexError):
            model(with_one(IDS, index))
    assert calls(model) == (1, 3)
    assert "has a value under 0" in reasons(model) and "has a value over 199" in reasons(model)


def test_an_index_that_the_model_works_out_may_not_be_negative_either():
    model = Computes(lambda self, x, start: self.table(x - start), table=nn.Embedding(20, 2))
    model, stock = tuned_and_stock(model, [(IDS + 8, IDS)], "onnxruntime")
    assert_close(model(IDS + 1, IDS), stock(IDS + 1, IDS))
    with pytest.raises(IndexError):
        model(IDS - 1, IDS)
    assert calls(model) == (1, 1)


def test_each_column_of_categories_keeps_its_own_range():
    tables = nn.ModuleList([nn.Embedding(10, 2), nn.Embedding(50, 2)])
    model = Computes(lambda self, x: self.tables[0](x[:, 0]) + self.tables[1](x[:, 1]), tables=tables)
    frozen(model, [torch.tensor([[1, 2]])])
    model(torch.tensor([[9, 49]]))
    with pytest.raises(IndexError):
        model(torch.tensor([[10, 2]]))
    assert calls(model) == (1, 1) and "its column's highest" in reasons(model)


def test_a_list_of_indices_into_a_buffer_keeps_its_range():
    model = Computes(lambda self, x: self.table[x], table=torch.arange(100.0))
    wraps = Given("wraps", lambda module: lambda x: module(x % 100))
    tuned_and_stock(model, [IDS[0]], wraps)
    assert model(torch.tensor([99, 0, 50])).tolist() == [99, 0, 50]
    for index in (100, -101):
        with pytest.raises(IndexError):
            model(torch.tensor([index, 0, 0]))
    assert calls(model) == (1, 2)


def test_a_trace_that_bakes_a_samples_value_in_is_refused(monkeypatch):
    set_timings(monkeypatch, eager=2, traced=1)
    model = Computes(lambda self, x: self.layer(x) / x.abs().max().item())
    want = model(3 * X)
    hotlap.tune(model, [X], backends=[Traced()])
    assert (winners(model), candidates(model)["traced"]["status"]) == ({"forward": "eager"}, "wrong")
    assert torch.equal(model(3 * X), want)


@pytest.mark.parametrize(
    ("branches", "x", "reason"),
    [
        (lambda x: x.abs().max() > 50, X * 100, "has a value"),
        (lambda x: (x == 0).all(-1).any(), X * torch.tensor([[1], [0]]), "row of zeros"),
        (lambda x: (x[:, 0] == x[:, 1]).any(), with_one(X, X[0, 0]), "equal values"),
        (lambda x: (x == 0).any(), with_one(X, 0), "holds a zero"),
    ],
)
def test_a_trace_that_misses_a_rare_branch_gets_only_the_other_calls(branches, x, reason):
    model = Computes(lambda self, x: -self.layer(x) if branches(x) else self.layer(x))
    model, stock = tuned_and_stock(model, [X], Traced())
    assert_close([model(X * 2), model(x)], [stock(X * 2), stock(x)])
    assert calls(model) == (1, 1) and reason in reasons(model)


@pytest.mark.parametrize(
    "mask", [[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0], [0, 0, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0]]
)
def test_a_runner_that_takes_a_mask_for_a_length_gets_only_masks_that_are_one(mask):
    def by_length(module):
        return lambda x, mask: module(x, torch.arange(6) < mask.sum(-1, keepdim=True).clamp(min=1))

    x = torch.randn(1, 6, 8)
    model, stock = tuned_and_stock(Net(), [(x, torch.ones(1, 6).bool())], Given("by length", by_length))
    is_length = mask[0] and mask == sorted(mask, reverse=True)
    assert torch.equal(model(x, torch.tensor([mask]).bool()), stock(x, torch.tensor([mask]).bool()))
    assert calls(model) == ((1, 0) if is_length else (0, 1))


@pytest.mark.parametrize("backend", REAL)
def test_results_have_the_originals_strides(backend):
    image = torch.randn(2, 5, 6, 3).permute(0, 3, 1, 2)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Upsample(scale_factor=2)).eval()
    model, stock = tuned_and_stock(model, [image], backend)
    for x in (image, image.contiguous(), image):
        assert_close(model(x), stock(x), check_stride=True)
    assert calls(model) == (3, 0)


def test_strides_are_learnt_again_when_an_axis_grows_past_one():
    model = Computes(lambda self, x: (x[1:] * 2).T)
    model, stock = tuned_and_stock(model, [X[:, :3].clone()], Packed(), batch_sizes=[2, 5])
    for size in (2, 4, 5):
        assert_close(model(torch.ones(size, 3)), stock(torch.ones(size, 3)), check_stride=True)
    assert calls(model) == (3, 0)


def test_results_share_memory_as_the_originals_do():
    def shares(self, x):
        y = self.layer(x)
        return y[:, 0], y, y, x, x[1:], self.layer.bias, x.clone()

    model, _ = tuned_and_stock(Computes(shares), [X], Packed(), batch_sizes=[2, 9])
    for size in (2, 4, 4):
        x = torch.randn(size, 8)
        column, y, again, same, rest, bias, clone = model(x)
        assert y is again and same is x and bias is model.layer.bias
        y.fill_(7)
        x.fill_(3)
        assert (column == 7).all() and (rest == 3).all() and not (clone == 3).any()
    assert calls(model) == (3, 0)


def test_a_runner_may_not_return_an_argument_in_place_of_a_copy():
    model, _ = tuned_and_stock(Computes(lambda self, x: x.clone()), [X], Given("lazy", lambda _: lambda x: [x]))
    assert model(X).data_ptr() != X.data_ptr() and calls(model) == (1, 0)


def test_a_view_that_the_original_cannot_take_raises():
    model, _ = tuned_and_stock(Computes(lambda self, x: x.view(4, -1) * 2), [torch.randn(4, 2, 3)], Packed())
    model(torch.randn(8, 2, 3)[::2])
    with pytest.raises(RuntimeError, match="view size"):
        model(torch.randn(4, 2, 6)[..., :3])
    assert calls(model) == (1, 1) and "the original fails" in reasons(model)


@pytest.mark.parametrize("backend", REAL)
def test_a_tensor_that_is_passed_twice(backend):
    model = Computes(lambda self, q, k: self.layer(q) + (1 if q is k else 0))
    model, stock = tuned_and_stock(model, [(X, X)], backend)
    for call in [(X, X), (X, X.clone()), (X, X)]:
        assert_close(model(*call), stock(*call))
    assert calls(model) == (1, 2) and "passed twice" in reasons(model)


def test_a_tensor_that_is_passed_twice_to_no_effect_takes_the_fast_path():
    model, stock = tuned_and_stock(Computes(lambda self, q, k: self.layer(q) * k), [(X, X)], Frozen())
    assert torch.equal(model(X, X), stock(X, X)) and calls(model) == (1, 0)


class Counter:
    calls = 0


def counts(self, x):
    self.counter.calls += 1
    return self.layer(x)


def test_a_count_in_a_plain_object_is_neither_spoilt_nor_lost():
    pytest.importorskip("onnxruntime")
    model = Computes(counts, counter=Counter())
    hotlap.tune(model, [X], strategy="onnxruntime")
    assert model.counter.calls == 0
    model(X)
    assert (model.counter.calls, winners(model), calls(model)) == (1, {"layer.forward": "onnxruntime"}, (1, 0))
    assert "changes its own state" in notes(model)


def test_a_set_that_is_edited_is_noticed():
    model = Computes(lambda self, x: self.layer(x) * (2 if "double" in self.flags else 1), flags=set())
    model, stock = tuned_and_stock(model, [X], "onnxruntime")
    assert_close(model(X), stock(X))
    model.flags.add("double")
    assert_close(model(X), 2 * stock(X))
    assert calls(model) == (1, 1) and "flags has changed" in reasons(model)


def notes_the_size(self, x):
    self.seen.size = len(x)
    return x * 2


def notes_the_peak(self, x):
    self.seen.peak = x.max().item()
    return x * 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (notes_the_size, "changes its own state"),
        (notes_the_peak, "does not return as usual"),
        (lambda self, x: x.clamp_(-99, 99) * 2, "changes its arguments"),
        (lambda self, x: x * (2 if random.random() < 1 - 1e-9 else 0), "random numbers"),
        (lambda self, x: x * (2 if np.random.rand() < 1 - 1e-9 else 0), "random numbers"),
    ],
)
def test_an_effect_that_the_sample_hides_is_found(function, reason):
    model = Computes(function, seen=SimpleNamespace())
    random.seed(1)
    np.random.seed(1)
    with pytest.raises(hotlap.HotlapError, match=reason):
        frozen(model, [X], batch_sizes=[2, 4])
    assert (random.random(), np.random.rand()) == (random.Random(1).random(), np.random.RandomState(1).rand())


def test_a_sample_whose_result_holds_a_nan():
    model, stock = tuned_and_stock(Computes(lambda self, x: self.layer(x).log()), [X], Frozen())
    assert stock(X).isnan().any()
    assert_close(model(X), stock(X), equal_nan=True)
    assert (winners(model), calls(model)) == ({"forward": "frozen"}, (1, 0))


def test_with_a_nan_in_the_sample_a_runner_must_keep_others_too():
    def keeps_only_the_samples(module):
        return lambda x: module(torch.cat([x[:1], x[1:].nan_to_num(0, math.inf, -math.inf)]))

    model = Computes(lambda self, x: x * 2)
    hotlap.tune(model, [with_one(X, math.nan)], backends=[Given("lossy", keeps_only_the_samples)])
    assert "x with a NaN" in candidates(model)["lossy"]["reason"]


@pytest.mark.parametrize("error", [RuntimeError, SystemExit])
@pytest.mark.parametrize("stage", ["meters.peak_bytes", "search.time_calls", "search.find_peaks"])
def test_eager_wins_if_a_candidate_fails_while_it_is_timed(stage, error, monkeypatch):
    owner, name = stage.split(".")
    real = getattr(getattr(hotlap.tuning, owner), name)
    built = []
    broken = []

    def breaking(*args):
        broken.extend(built)
        return real(*args)

    def flaky(module):
        built.append(module)

        def run(x):
            if broken:
                raise error("worn out")
            return module(x)

        return run

    monkeypatch.setattr(f"hotlap.tuning.{stage}", breaking)
    model = hotlap.tune(Net(), [X], batch_sizes=[2], backends=[Given("flaky", flaky)], strategy="throughput")
    found = candidates(model)["flaky"]
    assert (winners(model)["forward"], found["status"], found["seconds"]) == ("eager", "failed", None)
    assert "worn out" in found["reason"] and torch.equal(model(X), Net()(X))


def test_forward_gradients_and_function_modes_get_the_original_code():
    class WithoutGelu(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return args[0] if function is functional.gelu else function(*args, **kwargs or {})

    backend = frozen(model := Net(), [X])
    with WithoutGelu():
        assert torch.equal(model(X), Net()(X))
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(model(forward_ad.make_dual(X, X))).tangent is not None
    assert (backend.runs, calls(model)) == (0, (0, 2))
    with torch.device("cpu"):
        model(X)
    assert backend.runs == 1


@pytest.mark.parametrize(
    "operation",
    [
        lambda index: functional.embedding(index, X),
        lambda index: X[index],
        lambda index: X.gather(0, index[None]),
        lambda index: X.index_select(0, index),
        lambda index: X.clone().index_add_(0, index, X[:1]),
        lambda index: functional.cross_entropy(X.T[:1], index),
        lambda index: functional.binary_cross_entropy(index.float(), torch.ones(1)),
    ],
)
def test_a_rehearsal_turns_a_bad_value_into_an_index_error_and_changes_no_result(operation):
    want = operation(torch.tensor([1]))
    with Rehearsal():
        assert torch.equal(operation(torch.tensor([1])), want)
        with pytest.raises(IndexError):
            operation(torch.tensor([2]))


def test_a_rehearsal_does_not_run_an_unknown_operation():
    ran = []

    @torch.library.custom_op("hotlap_tests::unchecked", mutates_args=())
    def unchecked(x: torch.Tensor) -> torch.Tensor:
        ran.append(x)
        return x.clone()

    with Rehearsal(), pytest.raises(IndexError, match="may not check"):
        unchecked(X)
    assert ran == []


def test_probes_that_are_rehearsed_find_the_same_screen(monkeypatch):
    monkeypatch.setattr("hotlap.modules.probes.Probes._safely", lambda _: Rehearsal())
    frozen(model := nn.Sequential(nn.Embedding(200, 8), nn.Linear(8, 3)).half().eval(), [IDS])
    model(with_one(IDS, 199))
    for index in (-1, 200):
        with pytest.raises(IndexError):
            model(with_one(IDS, index))
    assert calls(model) == (1, 2) and "over 199" in reasons(model) and "under 0" in reasons(model)

"""A tuned module gives the original's results whatever happens to it. The backend here would give stale ones."""

import contextlib
import copy
import functools
import pickle
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn

import hotlap
from hotlap.guard.guard import Guard
from tests.models import calls, reasons
from tests.modules.toys import Frozen, Given, Net, Traced, frozen, notes

X = torch.randn(2, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda net: net.load_state_dict(Net(seed=1).state_dict()), "weights have changed"),
        (lambda net: net.head.weight[1, 3].add_(1), "weights have changed"),
        (lambda net: net.head.weight.data.mul_(2), "weights have changed"),
        (lambda net: setattr(net.head.weight, "data", net.head.weight * 2), "weights have changed"),
        (lambda net: setattr(net.head, "bias", nn.Parameter(torch.ones(3))), "weights have changed"),
        (lambda net: setattr(net, "shift", torch.zeros(3)), "weights have changed"),
        (lambda net: setattr(net.head, "bias", None), "head.bias has changed"),
        (lambda net: setattr(net, "scale", 3.0), "scale has changed"),
        (lambda net: net.body.__setitem__(1, nn.ReLU().eval()), "body.1 has changed"),
        (lambda net: net.body.append(nn.ReLU().eval()), "body has changed"),
        (lambda net: net.train(), "training mode"),
        (lambda net: net.body[2].train(), "training mode"),
        (lambda net: net.head.register_forward_hook(lambda _, __, y: -y), "forward hook"),
        (lambda net: net.head.register_forward_pre_hook(lambda _, x: -x[0]), "forward hook"),
        (lambda net: setattr(net.head, "forward", lambda x: x[:, :3]), "was replaced"),
    ],
)
def test_a_changed_model_runs_the_original_code(change, reason):
    model, stock = Net(), Net()
    frozen(model, [X])
    before, results = model(X), []
    for net in (model, stock, model):
        change(net) if len(results) < 2 else None
        torch.manual_seed(0)
        results.append(net(X))
    assert all(torch.equal(result, results[1]) for result in results) and not torch.equal(before, results[1])
    assert calls(model) == (1, 2) and reason in reasons(model)


def test_the_fast_path_returns_when_the_change_is_undone():
    model = Net()
    backend = frozen(model.train(), [X])
    assert model.training and "model.eval()" in notes(model)
    model(X), model.eval()(X)
    with model.head.register_forward_hook(lambda *_: None):
        model(X)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        model(X)
    with model.register_forward_hook(lambda _, __, y: -y):  # Its own hooks run around the tuned code.
        assert torch.equal(model(X), -Net()(X))
    assert (backend.runs, calls(model)) == (2, (2, 3))


def test_gradients_autocast_and_vmap_get_the_original_code():
    model, stock = Net(), Net()
    backend = frozen(model, [X])
    with torch.enable_grad():
        for net in (model, stock):
            net(X).square().sum().backward()
        assert torch.equal(model.head.weight.grad, stock.head.weight.grad)
        assert model.requires_grad_(False)(X.clone().requires_grad_()).requires_grad
    with torch.autocast("cpu"):
        assert torch.equal(model(X), stock(X))
    assert torch.equal(torch.vmap(model)(X[None]), torch.vmap(stock)(X[None]))
    assert backend.runs == 0 and all(word in reasons(model) for word in ("gradients", "autocast", "transformed"))
    for mode in (torch.enable_grad, torch.inference_mode, contextlib.nullcontext):
        with mode():
            model(X)
    assert backend.runs == 3


def test_copies_pickles_and_exports_are_of_the_original():
    model = Net()
    backend = frozen(model, [X])
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), torch.export.export(model, (X,)).module()):
        assert torch.equal(twin(X), Net()(X))
    assert backend.runs == 0 and list(model.state_dict()) == list(Net().state_dict())
    twin = copy.deepcopy(model)
    backend = frozen(twin, [X])
    twin(X)
    assert backend.runs == 1


def test_a_runner_that_fails_later_gives_way_to_the_original():
    model = Net()
    frozen(model, [X]).factor = None
    assert torch.equal(model(X), Net()(X)) and "the tuned code failed (TypeError" in reasons(model)


def test_a_changed_model_is_neither_captured_nor_answered_by_a_replay():
    class Replayer:
        """Like the one for CUDA graphs: it holds the module as it was at the first call of each shape."""

        def __init__(self, module):
            self.module, self.captures = module, {}

        def __call__(self, x):
            return self.captures.setdefault(x.shape, copy.deepcopy(self.module))(x)

        def replay(self, x):
            return self(x) if x.shape in self.captures else None

        def rebind(self):
            self.captures.clear()

    model, stock, new_shape = Net(), Net(), torch.ones(3, 8)
    hotlap.tune(model, [X], batch_sizes=[1, 9], backends=[Given("replayer", Replayer)], strategy="replayer")
    for x, scale in [(new_shape, 5.0), (new_shape, 2.0), (X, 5.0), (X, 2.0)]:
        model.scale = stock.scale = scale
        assert torch.equal(model(x), stock(x))
    model.shift = stock.shift = torch.zeros(3)
    assert torch.equal(model(X), stock(X)) and calls(model) == (3, 2)


def test_untuning_stops_a_method_that_someone_still_holds():
    model = Net()
    before = set(vars(model))
    backend, held = frozen(model, [X]), model.forward
    assert set(vars(hotlap.untune(model))) == before
    assert torch.equal(held(X), model(X)) and backend.runs == 0


def test_a_layer_added_to_an_empty_container_is_noticed():
    model = Net()
    model.body.append(extra := nn.Sequential().eval())
    frozen(model, [X])
    extra.append(nn.ReLU().eval())
    assert torch.equal(model(X), Net.forward(model, X)) and "body.4 has changed" in reasons(model)


@pytest.mark.parametrize("kind", ["class", "subclass", "instance", "slots"])
def test_a_config_without_a_dict_of_its_values_is_watched(kind):
    class Config:
        scale = 2.0

    @dataclass(slots=True)
    class Slots:
        scale: float = 2.0

    model = Net()
    model.config = {"class": Config, "subclass": type("Sub", (Config,), {}), "instance": Config(), "slots": Slots()}[
        kind
    ]
    frozen(model, [X])
    model(X)
    (model.config if kind == "slots" else Config).scale = 3.0
    model(X)
    assert calls(model) == (1, 1) and "config.scale has changed" in reasons(model)


def test_a_write_that_the_interpreter_has_specialised_is_noticed():
    layers = [nn.Identity().eval() for _ in range(100)]
    for layer in layers:
        layer.config = SimpleNamespace(scale=2.0)
        guard = Guard(layer)
        assert guard.holds()
        layer.config.scale = 3.0
        assert not guard.holds()


def test_a_change_of_a_class_attribute_is_noticed():
    class Base(nn.Module):
        factor = 2.0

    class Scaled(Base):
        def forward(self, x):
            return x * self.factor

    x = torch.ones(2, 8)
    model = hotlap.tune(Scaled().eval(), [x], backends=[Frozen()], strategy="frozen")
    with torch.no_grad():
        assert torch.equal(model(x), x * 2) and calls(model) == (1, 0)
        Base.factor = 3.0
        assert torch.equal(model(x), x * 3) and "factor has changed" in reasons(model)


def squash(x):
    return x.tanh()


class Squashed(Net):
    def finish(self, y):
        return squash(y)

    def forward(self, x):
        return self.finish(super().forward(x))


@pytest.mark.parametrize(
    ("replace", "name"),
    [
        (lambda patch, net: patch.setitem(vars(net), "finish", torch.neg), "finish"),
        (lambda patch, net: patch.setattr(Squashed, "finish", lambda self, y: -y), "Squashed.finish"),
        (lambda patch, net: patch.setattr(Squashed, "forward", lambda self, x: -x), "Squashed.forward"),
        (lambda patch, net: patch.setattr(Net, "forward", lambda self, x: -x), "Net.forward"),
        (lambda patch, net: patch.setattr(nn.GELU, "forward", lambda self, x: -x), "GELU.forward"),
        (lambda patch, net: patch.setattr(nn.functional, "gelu", lambda x, **_: -x), "functional.gelu"),
        (lambda patch, net: patch.setattr(torch.Tensor, "tanh", lambda x: -x), "Tensor.tanh"),
        (lambda patch, net: patch.setattr(torch.Tensor, "__mul__", lambda x, y: -x), "Tensor.__mul__"),
        (lambda patch, net: patch.setitem(globals(), "squash", torch.neg), "squash"),
        (lambda patch, net: patch.setattr(squash, "__code__", (lambda x: -x).__code__), "squash"),
        (lambda patch, net: patch.setattr(net, "__class__", Net), "the module"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_code_that_is_replaced_after_tuning_runs(replace, name, monkeypatch):
    model = hotlap.tune(Squashed(), [X], backends=[Traced()], strategy="traced")
    stock = Squashed()
    before = model(X)
    with monkeypatch.context() as patch:
        replace(patch, model)
        replace(patch, stock)
        assert torch.equal(model(X), stock(X)) and not torch.equal(stock(X), before)
    assert torch.equal(model(X), before)
    assert calls(model) == (2, 1) and f"{name} has changed" in reasons(model)


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def apply(self, y):
        return y * self.factor


class Finished(Net):
    def forward(self, x):
        return self.finish(super().forward(x))


def by_entry(y, entries):
    return y * entries["factor"]


def by_lookup(get, y):
    return y * get("factor")


def by_attribute(holder, y):
    return y * holder.factor


@pytest.mark.parametrize(
    "make",
    [
        lambda scaler, _: scaler.apply,
        lambda scaler, _: functools.partial(by_entry, entries=vars(scaler)),
        lambda scaler, _: functools.partial(by_lookup, vars(scaler).get),
        lambda _, settings: functools.partial(by_attribute, settings),
    ],
)
@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_a_callable_holds_is_watched(make, is_swapped):
    def holders(factor):
        settings = ModuleType("settings")
        settings.factor = factor
        return Scaler(factor), settings

    model, first = Finished(), holders(1.0)
    model.finish = make(*first)
    before = hotlap.tune(model, [X], backends=[Traced()], strategy="traced")(X)
    if is_swapped:
        model.finish = make(*holders(4.0))
    else:
        first[0].factor = first[1].factor = 4.0
    assert torch.equal(model(X), before * 4) and calls(model) == (1, 1)


def test_a_frozen_model_that_asks_for_the_gradient_mode_gets_the_original_code():
    model = Finished().requires_grad_(False)
    model.finish = lambda y: -y if torch.is_grad_enabled() else y
    hotlap.tune(model, [X], backends=[Given("plain", torch.no_grad())], strategy="plain")
    before = model(X)
    with torch.enable_grad():
        assert torch.equal(model(X), -before)
    assert calls(model) == (1, 1) and "gradients are on" in reasons(model)


def test_weights_that_are_untied_are_noticed():
    class OnTiedWeights:
        """Like an export, it knows a tied weight by one of its names."""

        def __init__(self, module):
            self.first = module.inner[0]

        def __call__(self, x):
            return [self.first(self.first(x))]

        def rebind(self):
            pass

    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)).eval()
    model[1].weight = model[0].weight
    hotlap.tune(model, [X], backends=[Given("tied", OnTiedWeights)], strategy="tied")
    model(X)
    model[1].weight = nn.Parameter(torch.eye(8))
    assert torch.equal(model(X), model[0](X))
    assert calls(model) == (1, 1) and "tied has changed" in reasons(model)


def test_a_hook_on_a_layer_in_a_plain_list_is_noticed():
    class Listed(Net):
        def forward(self, x):
            return self.extra[0](x)

    model = Listed()
    model.extra = [nn.Linear(8, 8)]
    frozen(model, [X])
    before = model(X)
    model.extra[0].register_forward_hook(lambda _, __, y: -y)
    assert torch.equal(model(X), -before)
    assert calls(model) == (1, 1) and "forward hook" in reasons(model)

"""A tuned module and an untouched twin go through the same drawn changes and calls, and never differ."""

import contextlib
import copy
import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hotlap
from tests.models import DEVICE, calls, reasons

VOCABULARY = 30
WIDTH = 8
ROUNDS = 150
GAIN = 1.5


def squash(x):
    return x.tanh()


class Options:
    def __init__(self):
        self.flags = {"gain"}
        self.shifts = [0.5]


class Encoder(nn.Module):
    temperature = 2.0

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(2))
        self.drop = nn.Dropout(0.5)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight
        self.register_buffer("limit", torch.full((WIDTH,), 3.0))
        self.config = SimpleNamespace(depth=2)
        self.options = Options()
        self.scale = 0.5

    def pool(self, hidden, mask):
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def forward(self, ids, features, mask):
        hidden = self.embed(ids) + features.clamp(-self.limit, self.limit) * self.scale
        for index, layer in enumerate(self.layers):
            if index < self.config.depth:
                hidden = squash(layer(hidden)) + self.options.shifts[0]
        hidden = self.drop(hidden) * (GAIN if "gain" in self.options.flags else 1)
        logits = self.head(self.pool(hidden, mask)) / self.temperature
        return {"logits": logits, "hidden": hidden.transpose(1, 2), "first": hidden[:, 0], "mask": mask}


class MaxPooling(Encoder):
    def pool(self, hidden, mask):
        return hidden.amax(1)


def edit(stack, tensor, change):
    stack.callback(tensor.copy_, tensor.clone())
    change(tensor)


def put(stack, holder, name, value):
    stack.callback(setattr, holder, name, getattr(holder, name))
    setattr(holder, name, value)


def put_item(stack, holder, key, value):
    stack.callback(holder.__setitem__, key, holder[key])
    holder[key] = value


def undone_by(stack, undo, _):
    stack.callback(undo)


# Each leaves its undoing on the stack.
TO_WEIGHTS = {
    "a weight is edited": lambda stack, net: edit(stack, net.layers[0][0].weight, lambda w: w[3, 3].add_(1)),
    "a weight is edited through data": lambda stack, net: edit(stack, net.head.bias.data, lambda w: w.add_(1)),
    "a buffer is edited": lambda stack, net: edit(stack, net.limit, lambda w: w.fill_(0.5)),
    "a weight gets other data": lambda stack, net: put(stack, net.head.bias, "data", net.head.bias * 3),
    "a weight is replaced": lambda stack, net: put(stack, net.layers[1][0], "bias", nn.Parameter(net.limit * 1)),
    "a weight is transposed": lambda stack, net: put(stack, (w := net.layers[1][0].weight), "data", w.data.T),
    "weights are untied": lambda stack, net: put(stack, net.head, "weight", nn.Parameter(net.head.weight * 2)),
    "weights are tied": lambda stack, net: put(stack, net.layers[1][0], "weight", net.layers[0][0].weight),
    "a layer is there twice": lambda stack, net: put_item(stack, net.layers, 1, net.layers[0]),
}
TO_THE_REST = {
    "config": lambda stack, net: put(stack, net.config, "depth", 1),
    "a new config": lambda stack, net: put(stack, net, "config", SimpleNamespace(depth=0)),
    "an attribute": lambda stack, net: put(stack, net, "scale", 2.0),
    "a layer's attribute": lambda stack, net: put(stack, net.layers[0][1], "approximate", "tanh"),
    "a set in an object": lambda stack, net: undone_by(
        stack, lambda: net.options.flags.add("gain"), net.options.flags.clear()
    ),
    "a list in an object": lambda stack, net: put_item(stack, net.options.shifts, 0, -1.0),
    "no bias": lambda stack, net: put(stack, net.layers[0][0], "bias", None),
    "another layer": lambda stack, net: put_item(stack, net.layers[1], 1, nn.Tanh().eval()),
    "a layer's class": lambda stack, net: put(stack, net.layers[0][1], "__class__", nn.Sigmoid),
    "the model's class": lambda stack, net: put(stack, net, "__class__", MaxPooling),
    "a class attribute": lambda stack, net: put(stack, Encoder, "temperature", 5.0),
    "a method of the class": lambda stack, net: put(stack, Encoder, "pool", MaxPooling.pool),
    "a method of torch": lambda stack, net: put(stack, nn.GELU, "forward", lambda self, x: x.relu()),
    "a function of torch": lambda stack, net: put(stack, nn.functional, "dropout", lambda x, *_: -x),
    "a function": lambda stack, net: put_item(stack, globals(), "squash", torch.sin),
    "a global value": lambda stack, net: put_item(stack, globals(), "GAIN", 4.0),
    "a method of the instance": lambda stack, net: stack.enter_context(pytest.MonkeyPatch.context()).setitem(
        vars(net.drop), "forward", torch.neg
    ),
    "training": lambda stack, net: undone_by(stack, net.eval, net.train()),
    "a layer in training": lambda stack, net: put(stack, net.drop, "training", True),
    "a hook": lambda stack, net: stack.enter_context(net.head.register_forward_hook(lambda _, __, y: -y)),
    "a pre-hook": lambda stack, net: stack.enter_context(net.drop.register_forward_pre_hook(lambda _, x: -x[0])),
    "a global hook": lambda stack, net: stack.enter_context(
        nn.modules.module.register_module_forward_hook(lambda layer, _, y: -y if layer is net.head else y)
    ),
    "gradients": lambda stack, net: stack.enter_context(torch.enable_grad()),
    "autocast": lambda stack, net: stack.enter_context(torch.autocast(DEVICE)),
    "inference mode": lambda stack, net: stack.enter_context(torch.inference_mode()),
}


def with_one(draw, tensor, value):
    changed = tensor.clone()
    changed.view(-1)[draw.randrange(tensor.numel())] = value
    return changed


def unusual_values(draw, ids, features, mask):
    bad_ids = [-1, -100, VOCABULARY, 10**6] if DEVICE == "cpu" else []  # On a GPU the original ends the context.
    return {
        "ids": [ids * 0, ids.int(), ids.T.contiguous().T, *(with_one(draw, ids, index) for index in bad_ids)],
        "features": [
            *(features * scale for scale in (0, 1e-6, -30, 1e30)),
            *(with_one(draw, features, value) for value in (math.nan, math.inf, -math.inf)),
            features.permute(2, 1, 0).contiguous().permute(2, 1, 0),
            features[:1].expand_as(features),
            features.repeat(1, 1, 2)[..., ::2],
            features.double(),
            features[..., 1:],
        ],
        "mask": [mask * 0, mask * 7, -mask, mask.bool(), with_one(draw, mask, 0), mask.cumsum(1) % 2, ids],
    }


def ordinary_call(draw):
    size = draw.randint(1, 4), draw.randint(2, 6)
    return {
        "ids": torch.randint(VOCABULARY, size, device=DEVICE),
        "features": torch.randn(*size, WIDTH, device=DEVICE),
        "mask": (torch.arange(size[1]) < torch.randint(1, 7, (size[0], 1))).long().to(DEVICE),
    }


def outcome(model, call):
    with torch.random.fork_rng(devices=[0] * (DEVICE == "cuda")):
        try:
            return model(**call)
        except Exception as error:
            return error


def observed(result, call):
    """All but the values. Strides matter as far as they decide whether a view is possible."""
    tensors = [*call.values(), *result.values()]
    memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    ids = list(map(id, tensors))
    strides = [[stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1] for t in tensors]
    return list(map(memory.index, memory)), list(map(ids.index, ids)), strides, [t.requires_grad for t in tensors]


def compare(model, twin, call, story):
    before = {name: tensor.clone() for name, tensor in call.items()}
    got = outcome(model, call)
    assert_close(call, before, rtol=0, atol=0, equal_nan=True)
    want = outcome(twin, call)
    if isinstance(want, Exception) or isinstance(got, Exception):
        assert repr(got) == repr(want), story
    else:
        assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True, msg=lambda text: f"{story}: {text}")
        assert observed(got, call) == observed(want, call), story


@pytest.mark.parametrize(
    "backend",
    [
        "onnxruntime",
        pytest.param("inductor", marks=pytest.mark.slow),
        pytest.param("inductor_aot", marks=pytest.mark.slow),
        pytest.param("cuda_graph", marks=pytest.mark.gpu),
    ],
)
def test_no_drawn_change_or_call_tells_a_tuned_module_from_its_twin(backend):
    if backend == "onnxruntime":
        pytest.importorskip("onnxruntime")
        if DEVICE == "cuda":
            pytest.skip("the extra installs ONNX Runtime for the CPU")
    draw = random.Random(0)
    torch.manual_seed(0)
    model = Encoder().eval().to(DEVICE)
    twin = copy.deepcopy(model)
    ranges = {"ids": {0: (1, 4), 1: (2, 6)}}
    hotlap.tune(model, [ordinary_call(draw) for _ in range(4)], dynamic=ranges, strategy=backend)

    drawn = Counter()
    # The weights' turn comes last, because it ends the fast path of a backend that holds a copy.
    for changes in (TO_THE_REST, TO_WEIGHTS | TO_THE_REST):
        for _ in range(ROUNDS):
            call = ordinary_call(draw)
            names = draw.sample(sorted(changes), draw.choice([0, 1, 1, 2]))
            if not names or draw.random() < 0.3:
                name, values = draw.choice(list(unusual_values(draw, **call).items()))
                call[name] = draw.choice(values)
            with contextlib.ExitStack() as stack:
                for name in sorted(names, key=lambda name: name not in TO_WEIGHTS):
                    changes[name](stack, model)
                    changes[name](stack, twin)
                compare(model, twin, call, names)
            drawn.update(names)

            tuned, fallbacks = calls(model)
            compare(model, twin, ordinary_call(draw), f"after {names}")
            if changes is TO_THE_REST or backend != "onnxruntime":
                assert calls(model) == (tuned + 1, fallbacks), (names, reasons(model))
    assert drawn.keys() == {*TO_WEIGHTS, *TO_THE_REST}

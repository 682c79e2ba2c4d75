"""Compiling one layer of each kind."""

import pytest
import torch
from torch import nn

from hotlap.backends import inductor, layerwise
from hotlap.backends.layerwise import compile_by_layer

WIDTH = 8


class Layer(nn.Module):
    def __init__(self, scale=0.5, hidden=16, activation=torch.tanh):
        super().__init__()
        self.up = nn.Linear(WIDTH, hidden)
        self.down = nn.Linear(hidden, WIDTH)
        self.scale = scale
        self.activation = activation

    def forward(self, x):
        return x + self.down(self.activation(self.up(x))) * self.scale


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        x = x.sin()
        for layer in self.layers:
            x = layer(x)
        return x.cos()


class CachingLayer(Layer):
    def forward(self, x, pool, write_rows, read_rows):
        pool.index_put_((write_rows,), super().forward(x))
        return x + pool[read_rows].mean(1)


class CachingStack(Stack):
    def forward(self, x, read_rows, pools):
        write_rows = read_rows[:, -1]
        for layer, pool in zip(self.layers, pools, strict=True):
            x = layer(x, pool, write_rows, read_rows)
        return x


@torch.library.custom_op("hotlap_tests::store", mutates_args=["pool"])
def store(pool: torch.Tensor, rows: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    pool[rows] = x
    return x * 2


store.register_fake(lambda pool, rows, x: torch.empty_like(x))


class OpaqueLayer(Layer):
    def forward(self, x, pool, write_rows, read_rows):
        return store(pool, write_rows, super().forward(x)) + pool[read_rows].mean(1)


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that are given to the compiler, which runs them as they are."""
    seen = []

    def compiler(graph, inputs, **_):
        seen.append(graph)
        return graph.forward

    monkeypatch.setattr(layerwise, "with_inductor", compiler)
    return seen


def layers_in(graphs):
    """How many layers each graph has."""
    return [sum(node.target is nn.functional.linear for node in graph.graph.nodes) // 2 for graph in graphs]


def rows(batch):
    x = torch.randn(batch, WIDTH)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


def check(model, compiled, batch=2):
    x = rows(batch)
    torch.testing.assert_close(compiled(x), model(x))


def check_caching(model, compiled, batch, columns, pool_sizes):
    x = rows(batch)
    read_rows = torch.randperm(batch * columns).view(batch, columns).clone()
    pools = [torch.randn(size, WIDTH) for size in pool_sizes]
    expected_pools = [pool.clone() for pool in pools]
    torch._dynamo.maybe_mark_dynamic(read_rows, 0)
    torch._dynamo.mark_dynamic(read_rows, 1)
    for pool in pools:
        torch._dynamo.mark_dynamic(pool, 0)
    torch.testing.assert_close(compiled(x, read_rows, pools), model(x, read_rows, expected_pools))
    torch.testing.assert_close(pools, expected_pools)


def test_identical_layers_compile_once(graphs):
    model = Stack(Layer() for _ in range(5))
    check(model, compile_by_layer(model))
    assert layers_in(graphs) == [0, 1, 0]


def test_a_stack_is_found_inside_a_sequential(graphs):
    model = nn.Sequential(Stack(Layer() for _ in range(3)), nn.ReLU())
    check(model, compile_by_layer(model))
    assert layers_in(graphs) == [0, 1, 0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"activation": torch.relu}),
        ({}, {"hidden": 4}),
        ({"scale": 0.5}, {"scale": 0.25}),
        ({"scale": 1}, {"scale": 1.0}),
        ({"scale": 0.0}, {"scale": -0.0}),
    ],
)
def test_layers_that_differ_compile_separately(graphs, first, second):
    model = Stack(Layer(**options) for options in [first, second] * 3)
    check(model, compile_by_layer(model))
    assert layers_in(graphs) == [0, 1, 1, 0]


@pytest.mark.parametrize("scales", [[], [0.5], [0.1, 0.2, 0.3]])
def test_a_model_that_repeats_nothing_compiles_whole(graphs, scales):
    model = Stack(Layer(scale) for scale in scales)
    check(model, compile_by_layer(model))
    assert layers_in(graphs) == [len(scales)]


def test_a_model_without_operations():
    model = nn.Sequential(nn.Identity(), nn.Identity())
    check(model, compile_by_layer(model))


def test_a_later_change_to_one_layer_is_followed(graphs):
    model = Stack(Layer() for _ in range(3))
    compiled = compile_by_layer(model)
    check(model, compiled)
    model.layers[2].scale = 3.0
    check(model, compiled)


@pytest.mark.skipif(not layerwise.ONE_CAN_BE_DYNAMIC, reason="this PyTorch traces a batch of one separately")
def test_one_trace_serves_a_batch_of_one_and_more(graphs, monkeypatch):
    class Scale(nn.Module):
        def forward(self, x):
            return x * x.shape[0]

    traces = []
    by_layer = layerwise._by_layer
    monkeypatch.setattr(layerwise, "_by_layer", lambda *arguments: traces.append(1) or by_layer(*arguments))
    model = Stack(Scale() for _ in range(3))
    compiled = compile_by_layer(model)
    for batch in (1, 2, 7, 1):
        check(model, compiled, batch)
    batches = [graph.graph.find_nodes(op="placeholder")[0].meta["example_value"].shape[0] for graph in graphs]
    assert len(traces) == 1
    assert [isinstance(batch, int) for batch in batches] == [True] * 3 + [False] * 3


def test_arithmetic_on_sizes_does_not_set_the_first_layer_apart(graphs):
    class Counting(Layer):
        def forward(self, x):
            return super().forward(x) / (2 * x.shape[0] + 1)

    class CountingStack(Stack):
        def forward(self, x):
            return super().forward(x), x.shape[0] - 1

    model = CountingStack(Counting() for _ in range(3))
    compiled = compile_by_layer(model)
    for batch in (2, 5):
        check(model, compiled, batch)
    assert layers_in(graphs) == [0, 1, 0]


def test_the_compilers_assumptions_about_sizes_are_guarded(monkeypatch):
    def compiler(graph, inputs, **_):
        batch = inputs[0].shape[0]
        small = bool(batch < 5)
        assert (batch < 20) | (batch > 30)

        def run(x, *others):
            assert small == (len(x) < 5)
            return graph(x, *others)

        return run

    monkeypatch.setattr(layerwise, "with_inductor", compiler)
    model = Stack(Layer() for _ in range(2))
    compiled = compile_by_layer(model)
    for batch in (2, 9, 3):
        check(model, compiled, batch)


def test_layers_share_code_while_their_caches_are_of_one_size(graphs):
    model = CachingStack(CachingLayer() for _ in range(4))
    compiled = compile_by_layer(model)
    check_caching(model, compiled, 2, 3, [40] * 4)
    check_caching(model, compiled, 3, 5, [50] * 4)
    assert sum(layers_in(graphs)) == 1
    check_caching(model, compiled, 3, 5, [50, 60] * 2)
    assert sum(layers_in(graphs)) == 3


class Reshaping(Layer):
    def forward(self, x):
        return super().forward(x).unsqueeze_(0)[0]


class Selecting(Layer):
    def forward(self, x):
        return super().forward(x) + x[x > 0].sum()


class Autocasting(Stack):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x)


@pytest.mark.parametrize(
    ("stack", "layer", "reason"),
    [(Stack, Reshaping, "shape in place"), (Stack, Selecting, "tensor's values"), (Autocasting, Layer, "share")],
)
def test_what_cannot_be_cut_compiles_whole_and_says_why(graphs, caplog, stack, layer, reason):
    model = stack(layer() for _ in range(4))
    check(model, compile_by_layer(model))
    assert layers_in(graphs) == [4]
    assert reason in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("layer", [CachingLayer, OpaqueLayer])
def test_inductor_writes_caches_in_place_and_reads_live_weights(monkeypatch, layer):
    graphs = []
    compiler = inductor.with_inductor
    monkeypatch.setattr(
        layerwise,
        "with_inductor",
        lambda graph, *args, **options: graphs.append(graph) or compiler(graph, *args, **options),
    )
    model = CachingStack(layer() for _ in range(3))
    compiled = compile_by_layer(model)
    for batch, columns in ((1, 3), (1, 6), (2, 4), (5, 7)):
        check_caching(model, compiled, batch, columns, [40 + columns] * 3)
        model.layers[1].up.weight.mul_(2)
    assert len(graphs) == 4  # what is before the layers and one layer, for a batch of one and of more

    pools = [torch.zeros(100_000, WIDTH) for _ in range(3)]
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(rows(2), torch.arange(6).view(2, 3).clone(), pools)
    assert len(graphs) == 4
    assert max(event.cpu_memory_usage for event in profile.events()) < pools[0].nbytes / 100


@pytest.mark.slow
def test_inductor_sees_a_write_through_an_alias():
    class Aliasing(nn.Module):
        def forward(self, x, whole, half):
            whole.add_(1)
            return x + half

    class AliasingStack(Stack):
        def forward(self, x):
            whole = torch.cat([x, x.sin()], 1)
            half = whole[:, WIDTH:]
            for layer in self.layers:
                x = layer(x, whole, half)
            return x

    model = AliasingStack(Aliasing() for _ in range(3))
    compiled = compile_by_layer(model)
    for batch in (2, 3):
        check(model, compiled, batch)

"""The real backends. On a machine with a GPU, those that can use it do."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hotlap
from hotlap.bench.meters import compilations
from tests.models import DEVICE, calls, reasons
from tests.modules.toys import Net, candidates, data, notes, set_timings, winners

slow, gpu = pytest.mark.slow, pytest.mark.gpu
ON_OWN_WEIGHTS = [
    pytest.param("cuda_graph", marks=gpu),
    pytest.param("inductor", marks=slow),
    pytest.param("inductor_aot", marks=slow),
]


def rows(*sizes):
    return torch.randn(*sizes, 8, device=DEVICE)


@pytest.mark.parametrize("backend", ON_OWN_WEIGHTS)
def test_results_stay_right_through_shapes_modes_threads_and_new_weights(backend, tmp_path):
    model, stock = Net().to(DEVICE), Net().to(DEVICE)
    hotlap.tune(model, [rows(2)], batch_sizes=[1, 9], strategy=backend)
    assert candidates(model)[backend]["cuda_graph"] == (DEVICE == "cuda")

    def check(x):
        assert_close(model(x), stock(x), rtol=1e-4, atol=1e-4)

    with compilations() as compiled:
        inputs = [rows(size) for size in (1, 2, 2, 7, 9)] + [rows(4)[1:], rows(8).T, rows(3).flatten()[1:17].view(2, 8)]
        assert_close([model(x) for x in inputs], [stock(x) for x in inputs], rtol=1e-4, atol=1e-4)
        with torch.inference_mode():
            check(rows(3))
    assert compiled == []
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(check), [rows(2) for _ in range(40)]))

    edits = [
        lambda net: net.head.bias.data.add_(1),
        lambda net: net.shift.mul_(3),
        lambda net: net.load_state_dict(Net(seed=1).state_dict()),
        lambda net: setattr(net.head.weight, "data", net.head.weight * 2),
        lambda net: setattr(net.head, "weight", nn.Parameter(net.head.weight + 1)),
    ]
    for edit in edits:
        edit(model), edit(stock), check(rows(2))
    assert calls(model) == (9 + 40 + len(edits), 0)
    model.scale = stock.scale = 3.0
    check(rows(2))
    assert "scale has changed" in reasons(model)

    model.scale = stock.scale = 2.0
    hotlap.save(model, tmp_path / "net.hotlap")
    model, stock = hotlap.load(Net(seed=5).to(DEVICE), tmp_path / "net.hotlap"), Net(seed=5).to(DEVICE)
    check(rows(5))
    assert (winners(model), calls(model), notes(model)) == ({"forward": backend}, (1, 0), "")


def test_onnxruntime_covers_the_range_and_notices_new_weights():
    pytest.importorskip("onnxruntime")
    model, stock = Net(), Net()
    samples = [(torch.randn(2, 5, 8), torch.rand(2, 5) > 0.3)]
    hotlap.tune(model, samples, batch_sizes=[1, 4], dynamic={"x": {1: (1, 20)}}, strategy="onnxruntime:CPU")
    inputs = [(torch.randn(*size, 8), torch.rand(size) > 0.3) for size in [(1, 1), (3, 11), (3, 11), (4, 20)]]
    assert_close([model(*call) for call in inputs], [stock(*call) for call in inputs], rtol=1e-4, atol=1e-4)
    for net in (model, stock):
        net.head.weight.data += 1  # This is how PEFT merges an adapter, and PyTorch does not count it as an edit.
    assert torch.equal(model(*inputs[1]), stock(*inputs[1]))
    assert calls(model) == (4, 1) and "holds a copy" in reasons(model)
    with pytest.raises(hotlap.HotlapError, match=r"no Abacus provider.*CPUExecutionProvider"):
        hotlap.tune(model, samples, strategy="onnxruntime:Abacus")


def test_a_branch_inside_the_range_is_not_exported():
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if len(x) == 3 else x

    pytest.importorskip("onnxruntime")
    model = hotlap.tune(Branching().eval(), [torch.ones(2)], batch_sizes=[2, 16], backends=["onnxruntime"])
    assert candidates(model)["onnxruntime"]["status"] == "failed" and model(torch.ones(3)).sum() == 6


def test_a_missing_extra_is_a_line_with_its_install_command(monkeypatch):
    monkeypatch.setattr("hotlap.backends.find_spec", lambda _: None)
    model = hotlap.tune(Net(), [torch.randn(2, 8)], backends=["onnxruntime", "torchao", "cuda_graph"])
    text = str(hotlap.report(model))
    assert "pip install onnxruntime onnx onnxscript" in text and "pip install torchao" in text and "NVIDIA GPU" in text
    assert winners(model) == {"forward": "eager"}


@slow
def test_torchao_reports_its_change_and_leaves_the_weights_alone():
    pytest.importorskip("torchao")
    model, stock, x = Net(64).to(DEVICE), Net(64).to(DEVICE), rows(4)
    hotlap.tune(model, [x], strategy="torchao:int8")
    found = candidates(model)["torchao:int8"]
    assert 1e-4 < found["error"] < 0.1 and "changes the outputs by" in found["reason"]
    assert not torch.equal(model(x), stock(x)) and calls(model) == (1, 0)
    assert torch.equal(hotlap.untune(model)(x), stock(x))


@slow
def test_tuning_with_torchao_prints_nothing():
    pytest.importorskip("torchao")
    code = "hotlap.tune(torch.nn.Sequential(torch.nn.Linear(8, 8)).eval(), [torch.ones(2, 8)], strategy='torchao')"
    done = subprocess.run([sys.executable, "-c", f"import hotlap, torch; {code}"], capture_output=True, text=True)
    assert done.returncode == 0 and not re.search("torchao|Enum|Int8Tensor", done.stderr), done.stderr


@slow
def test_a_third_party_backend_of_torch_compile(monkeypatch):
    monkeypatch.setenv("CI", "true")  # This turns OpenVINO's telemetry off.
    pytest.importorskip("openvino")
    from openvino.frontend.pytorch.torchdynamo import execute

    # On a CPU that has bfloat16 it would use that, and hotlap would rightly refuse it.
    def in_float32(traced, inputs):
        options = {"config": {"INFERENCE_PRECISION_HINT": "f32"}}
        return torch._dynamo.lookup_backend("openvino")(traced, inputs, options=options)

    torch._dynamo.register_backend(in_float32, "openvino_float32")
    model, x = Net(), torch.randn(2, 8)
    hotlap.tune(model, [x], backends=["openvino"])
    assert candidates(model)["openvino"]["status"] in ("won", "passed", "wrong")
    hotlap.tune(model, [x], strategy="openvino_float32")
    assert_close(model(x), Net()(x), rtol=1e-4, atol=1e-4)
    assert calls(model) == (1, 0) and execute.compiled_cache  # It did not fall back on another compiler.


@slow
def test_a_diffusers_pipeline(monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("AttnUpBlock2D",), "block_out_channels": (8,)}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=4, **blocks).eval()
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    pipeline.set_progress_bar_config(disable=True)

    def draw(batch_size):
        return pipeline(batch_size, torch.Generator().manual_seed(1), num_inference_steps=4, output_type="np").images

    want = draw(2)
    set_timings(monkeypatch, eager=2, onnxruntime=1)
    hotlap.tune(pipeline, [1, 3], call=draw, backends=["onnxruntime"])
    assert_close(draw(2), want, rtol=0, atol=2e-3)
    assert (winners(pipeline), calls(pipeline)) == ({"unet.forward": "onnxruntime"}, (4, 0))


@gpu
def test_a_module_that_waits_for_the_gpu_is_not_captured_and_breaks_nothing():
    class Waits(Net):
        def forward(self, x):
            return super().forward(x) * (2 if x.sum() > 0 else 3)

    model = hotlap.tune(Waits().cuda(), [rows(2)], backends=["cuda_graph"])
    assert "cannot be captured" in candidates(model)["cuda_graph"]["reason"]
    assert torch.randn(3, device="cuda").isfinite().all()


@gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_convolutions_on_a_gpu_with_meters_streams_hooks_and_nvtx(dtype, monkeypatch):
    ranges, push = [], torch.cuda.nvtx.range_push
    monkeypatch.setenv("HOTLAP_NVTX", "1")
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda name: (ranges.append(name), push(name)))
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()).to("cuda", dtype).eval()
    x = torch.randn(4, 16, 32, 32, device="cuda", dtype=dtype)
    want = model(x)
    hotlap.tune(model, [x], strategy="cuda_graph")
    assert all(each["peak_bytes"] >= want.nbytes for each in candidates(model).values())
    assert all(10 < each["watts"] < 2000 and each["joules"] > 0 for each in candidates(model).values())
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_close(model(x), want)
    with model[2].register_forward_hook(lambda *_: want * 2):
        assert torch.equal(model(x), want * 2)
    assert_close(model(x), want)
    assert calls(model) == (2, 1) and "hotlap forward cuda_graph" in ranges and "hotlap build forward eager" in ranges


@gpu
def test_the_search_for_throughput_survives_a_full_gpu():
    class Greedy(Net):
        def forward(self, x):
            torch.empty(2**40 if len(x) > 16 else 1, device="cuda")
            return super().forward(x)

    model = hotlap.tune(Greedy().cuda(), [rows(2)], backends=["cuda_graph"], strategy="throughput")
    assert data(model)["graphs"][0]["inputs"]["tensors"][0]["max_shape"] == [16, 8]
    assert data(model)["graphs"][0]["batch_size"] <= 16

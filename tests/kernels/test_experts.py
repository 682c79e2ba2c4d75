"""The routed experts against transformers' own modules: in Triton's interpreter without a GPU, compiled with one."""

import copy
import importlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from hotlap.errors import Unsupported
from hotlap.kernels.expert_settings import expert_tiles
from hotlap.kernels.experts import FEW_TOKENS, MOST_PARTS, routed_experts
from hotlap.kernels.routing import Routing, sort_pairs
from hotlap.kernels.settings import Card
from hotlap.layers.quantized import QuantizedLinear
from hotlap.layers.quantized_experts import QuantizedExperts
from hotlap.models.experts import read_experts
from hotlap.tuning.reference import upcast
from tests.models import DEVICE

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
CARD = Card.of(torch.device(DEVICE))
# The classes' prefix, the router's name, and whether the weights are renormalised.
FAMILIES = {
    "qwen2_moe": ("Qwen2Moe", "TopKRouter", False),
    "qwen3_moe": ("Qwen3Moe", "TopKRouter", True),
    "mixtral": ("Mixtral", "TopKRouter", True),
    "olmoe": ("Olmoe", "TopKRouter", False),
    "gpt_oss": ("GptOss", "TopKRouter", True),
    "gemma4": ("Gemma4Text", "Router", True),
}
# The hidden size, the inner size, the number of experts, and top_k.
REAL_SHAPES = {
    "qwen2_moe": (2048, 1408, 60, 4),
    "qwen3_moe": (2048, 768, 128, 8),
    "mixtral": (4096, 14336, 8, 2),
    "gpt_oss": (2880, 2880, 32, 4),
    "gemma4": (2816, 704, 128, 8),
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy warns of each NaN.


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Mixture:
    """A family's router, in float32 so that both sides choose alike, and its experts."""

    def __init__(self, family, dtype, size=72, inner_size=44, num_experts=5, top_k=3):
        prefix, router, renormalize = FAMILIES[family]
        home = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        config = SimpleNamespace(
            hidden_size=size, intermediate_size=inner_size, moe_intermediate_size=inner_size,
            num_experts=num_experts, num_local_experts=num_experts, num_experts_per_tok=top_k, top_k_experts=top_k,
            norm_topk_prob=renormalize, hidden_act="silu", hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6,
            swiglu_alpha=1.702, swiglu_limit=7.0, _experts_implementation="eager",
        )  # fmt: skip
        with torch.device(DEVICE):
            self.router = getattr(home, prefix + router)(config)
            self.module = getattr(home, prefix + "Experts")(config).to(dtype)
        for weight in self.router.parameters():
            weight.normal_(*((0, size**-0.5) if weight.dim() == 2 else (1, 0.3)))
        gain = 5 if family == "gpt_oss" else 1  # enough to reach the clamp
        for weight in self.module.parameters():
            weight.normal_(0, gain * size**-0.5 if weight.dim() == 3 else 1)
        if family == "gemma4":
            self.router.proj.weight.mul_(size**0.5)
        self.size = size
        self.routing = Routing(top_k, renormalize, getattr(self.router, "per_expert_scale", None))

    def inputs(self, tokens, dtype):
        x = torch.randn(tokens, self.size, device=DEVICE).to(dtype)
        scores, weights, indices = self.router(x.float())
        logits = scores if self.routing.scale is None else scores.log()  # Gemma's router returns probabilities.
        return x, logits, indices, weights

    def quantize(self, name):
        self.module = QuantizedExperts(read_experts(self.module), name)

    def expected(self, x, indices, weights):
        with upcast(nn.ModuleList([self.module]), torch.float32):
            return self.module(x, indices, weights)

    def results(self, x, logits):
        """The parts, for each option of the tiles."""
        experts = read_experts(self.module)
        tokens = 1 if len(x) == 1 else max(16, 2 ** (len(x) - 1).bit_length())
        ups = expert_tiles(CARD, tokens, "experts_up", experts, x.dtype, self.routing.top_k)
        downs = expert_tiles(CARD, tokens, "experts_down", experts, x.dtype, self.routing.top_k)
        for option in range(max(len(ups), len(downs))):
            tiles = ups[option % len(ups)], downs[option % len(downs)]
            yield routed_experts(x, logits, self.routing, experts, *tiles, pdl=CARD.pdl)

    def check(self, tokens, dtype):
        x, logits, indices, weights = self.inputs(tokens, dtype)
        expected = self.expected(x, indices, weights)
        for parts in self.results(x, logits):
            assert parts.is_contiguous() and parts.shape[1] <= MOST_PARTS
            assert parts.dtype == (torch.float32 if tokens <= FEW_TOKENS else dtype)
            errors = (parts.float().sum(1) - expected).norm(dim=1) / expected.norm(dim=1)
            assert errors.max() < TOLERANCE[dtype]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.float32), (19, torch.float16)], ids=str)
def test_each_family(family, tokens, dtype):
    Mixture(family, dtype).check(tokens, dtype)


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss"])
@pytest.mark.parametrize(("tokens", "dtype"), [(2, torch.float16), (16, torch.float32), (70, torch.float32)], ids=str)
def test_tokens_that_share_experts(family, tokens, dtype):
    Mixture(family, dtype, size=40, inner_size=35, num_experts=4, top_k=2).check(tokens, dtype)


@pytest.mark.parametrize(("family", "tokens"), [("qwen2_moe", 1), ("gpt_oss", 2)])
def test_whole_tiles_and_more_experts_than_a_warp_has_threads(family, tokens):
    Mixture(family, torch.float32, size=64, inner_size=64, num_experts=60, top_k=6).check(tokens, torch.float32)


@pytest.mark.parametrize(("family", "name", "tokens"), [("gpt_oss", "int8", 1), ("gemma4", "fp8", 18)])
def test_quantized_experts(family, name, tokens):
    mixture = Mixture(family, torch.float16)
    mixture.quantize(name)
    mixture.check(tokens, torch.float16)


@pytest.mark.parametrize("tokens", [6, 40])
def test_padding_rows_change_no_other_row(tokens):
    mixture = Mixture("qwen2_moe", torch.float16)
    x, logits, _, _ = mixture.inputs(tokens, torch.float16)
    logits = logits.half()
    clean = next(mixture.results(x, logits))
    for row, value in enumerate([torch.nan, -torch.nan, torch.inf, -torch.inf]):
        x[row] = value
        logits[row] = value
    assert torch.equal(next(mixture.results(x, logits))[4:], clean[4:])


def test_any_logits_give_each_token_distinct_experts(monkeypatch):
    monkeypatch.setattr("hotlap.kernels.routing.SORT_BLOCK", 16)
    tokens, num_experts, top_k = 37, 11, 3
    logits = torch.randint(-2, 2, (tokens, num_experts), device=DEVICE).float()  # with many ties
    logits[0] = -torch.inf
    logits[1] = torch.nan
    logits[2].view(torch.int32).fill_(-1)  # the NaN with every bit set
    pairs, _, counts = sort_pairs(logits, Routing(top_k, True), pdl=CARD.pdl)
    chosen = logits.nan_to_num().argsort(dim=1, descending=True, stable=True)[:, :top_k].flatten()
    for expert in range(num_experts):
        assert pairs[expert, : counts[expert]].tolist() == (chosen == expert).nonzero().flatten().tolist()


@pytest.mark.parametrize("tokens", [3, 33])
def test_only_the_routed_experts_are_read(tokens):
    mixture = Mixture("mixtral", torch.float32, top_k=2)
    x, logits, _, _ = mixture.inputs(tokens, torch.float32)
    logits[:, [0, 2, 3]] -= 50
    for weight in mixture.module.parameters():
        weight[[0, 2, 3]] = torch.nan
    best = logits.topk(2)
    expected = mixture.expected(x, best.indices, best.values.softmax(1))
    torch.testing.assert_close(next(mixture.results(x, logits)).sum(1), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "gemma4"])
@pytest.mark.parametrize(("name", "chunk"), [("int8", 1000), ("fp8", 15000)])
def test_the_twin_is_the_module_with_dequantized_weights(family, name, chunk, monkeypatch):
    monkeypatch.setattr("hotlap.layers.quantized.CHUNK_WEIGHTS", chunk)
    mixture = Mixture(family, torch.float32)
    stock = copy.deepcopy(mixture.module)
    for stack in read_experts(stock)[:2]:
        for weight in stack.weight:
            weight.copy_(QuantizedLinear(weight, None, name).weight)
    mixture.quantize(name)
    x, _, indices, weights = mixture.inputs(9, torch.float32)
    torch.testing.assert_close(mixture.module(x, indices, weights), stock(x, indices, weights), atol=1e-4, rtol=1e-5)
    assert mixture.module.experts.down.weight.dtype == {"int8": torch.int8, "fp8": torch.float8_e4m3fn}[name]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("down_proj", lambda weight: weight.mT.contiguous().mT, "down_proj is not a plain"),
        ("down_proj", lambda weight: weight.half(), "down_proj is not a plain"),
        ("gate_up_proj", lambda weight: weight.double(), "float64"),
        ("gate_up_proj", lambda weight: weight[:2], "5 whole experts"),
        ("down_proj_bias", lambda _: torch.zeros(5, 72), "down_proj_bias in place of"),
    ],
)
def test_other_tensors_are_refused(name, change, message):
    module = Mixture("mixtral", torch.float32).module
    setattr(module, name, nn.Parameter(change(getattr(module, name, None))))
    with pytest.raises(Unsupported, match=message):
        read_experts(module)


def test_other_modules_and_activations_are_refused():
    module = Mixture("mixtral", torch.float32).module
    module.act_fn = torch.nn.ReLU()
    with pytest.raises(Unsupported, match="ReLU"):
        read_experts(module)
    module.__class__ = type("MixtralExperts", (type(module),), {})
    with pytest.raises(Unsupported, match="replaced"):
        read_experts(module)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "name"), [*((family, None) for family in REAL_SHAPES), ("gpt_oss", "int8"), ("gemma4", "fp8")]
)
def test_real_shapes(family, name):
    mixture = Mixture(family, torch.bfloat16, *REAL_SHAPES[family])
    if name:
        mixture.quantize(name)
    for tokens in (1, 7, 200, 2500):
        mixture.check(tokens, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 100])
def test_a_cuda_graph_follows_new_routes(tokens):
    mixture = Mixture("qwen3_moe", torch.bfloat16, 256, 128, 60, 6)
    x, logits, _, _ = mixture.inputs(tokens, torch.bfloat16)
    next(mixture.results(x, logits))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        parts = next(mixture.results(x, logits))
    logits.normal_()
    graph.replay()
    assert torch.equal(parts, next(mixture.results(x, logits)))

"""A model that is changed, before or after tuning, against an untuned twin that is changed in the same way."""

import copy
import functools
import gc
import random
import weakref

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin, TopKLogitsWarper
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask
from transformers.models.llama import modeling_llama as llama

import hotlap
from tests.models import DEVICE, calls, candidates, logits_of, prompts, reasons, tiny

EAGER_ATTENTION = llama.eager_attention_forward


def agree(model, twin, **options):
    options = prompts(6) | options
    torch.testing.assert_close(logits_of(model, 2, **options), logits_of(twin, 2, **options), rtol=2e-4, atol=2e-4)


def softer_attention(module, query, *args, **kwargs):
    return EAGER_ATTENTION(module, query / 2, *args, **kwargs)


def softer_sdpa(module, query, *args, **kwargs):
    return sdpa_attention_forward(module, query / 2, *args, **kwargs)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


class Halved(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


def linear_rope(model, _):
    config = copy.deepcopy(model.config)
    config.rope_parameters = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}
    model.model.rotary_emb = llama.LlamaRotaryEmbedding(config).to(DEVICE).eval()


def own_attention(model, patch):
    patch.setitem(AttentionInterface._global_mapping, "softer", softer_attention)
    patch.setitem(AttentionMaskInterface._global_mapping, "softer", eager_mask)
    model.set_attn_implementation("softer")


def adapter(model, _):
    if not hasattr(model, "peft_config"):
        torch.manual_seed(0)
        inject_adapter_in_model(LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False), model).eval()


def first(model):
    return model.model.layers[0]


def on_model(path, value):
    def change(model, _):
        holder, _, name = path.rpartition(".")
        setattr(functools.reduce(getattr, holder.split("."), model), name, value(model) if callable(value) else value)

    return change


# Each with the words of its fallback, or None if the next call is a fast one.
OF_A_MODEL = {
    "weights in place": (lambda model, _: first(model).mlp.up_proj.weight.data.neg_(), None),
    "a new weight": (on_model("model.norm.weight", lambda model: nn.Parameter(-model.model.norm.weight)), None),
    "a new bias": (on_model("lm_head.bias", lambda model: nn.Parameter(model.lm_head.weight[:, 0] * 9)), None),
    "a buffer in place": (lambda model, _: model.model.rotary_emb.inv_freq.mul_(2), None),
    "a new rope": (linear_rope, None),
    "the rope's scaling": (on_model("model.rotary_emb.attention_scaling", 1.5), None),
    "the attention's scaling": (on_model("model.layers.1.self_attn.scaling", 0.1), None),
    "a norm's epsilon": (on_model("model.norm.variance_epsilon", 0.5), None),
    "a shared layer": (on_model("model.layers.1.mlp", lambda model: first(model).mlp), None),
    "an adapter": (adapter, None),
    "fewer layers in the config": (on_model("config.num_hidden_layers", 1), "num_hidden_layers"),
    "another activation": (on_model("model.layers.0.mlp.act_fn", lambda _: nn.Tanh().eval()), "act_fn"),
    "a layer's class": (on_model("lm_head.__class__", lambda _: Halved), "lm_head has another class"),
    "a layer's forward": (on_model("model.norm.forward", lambda _: torch.tanh), "model.norm has a replaced forward"),
    "a hook": (lambda model, _: first(model).mlp.register_forward_hook(lambda *io: io[2] / 2), "layers.0.mlp has"),
}
OF_THE_CODE = {
    "a class's forward": lambda patch: patch.setattr(llama.LlamaMLP, "forward", doubled(llama.LlamaMLP.forward)),
    "a module's function": lambda patch: patch.setattr(llama, "rotate_half", doubled(llama.rotate_half)),
    "a function's code": lambda patch: patch.setattr(llama.rotate_half, "__code__", (lambda x: x).__code__),
    "PyTorch's function": lambda patch: patch.setattr(nn.functional, "silu", doubled(nn.functional.silu)),
    "a tensor's method": lambda patch: patch.setattr(torch.Tensor, "pow", doubled(torch.Tensor.pow)),
    "a registered attention": lambda patch: patch.setitem(AttentionInterface._global_mapping, "sdpa", softer_sdpa),
}
BACKENDS = ["eager", "fused", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.mark.parametrize("backend", ["eager", pytest.param("fused", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", OF_A_MODEL)
def test_a_change_after_tuning(name, backend, monkeypatch):
    change, reason = OF_A_MODEL[name]
    model, twin = hotlap.tune(tiny(), strategy=backend, batch_sizes=[1]), tiny()
    before = logits_of(twin, 2, **prompts(6))
    for one in (model, twin):
        change(one, monkeypatch)
    assert not torch.allclose(logits_of(twin, 2, **prompts(6)), before, atol=1e-3)
    agree(model, twin)
    assert calls(model) == ((0, 1) if reason else (1, 0)) and (reason or "") in reasons(model), reasons(model)


def test_fused_follows_a_new_rope_and_leaves_fewer_layers_to_stock(monkeypatch):
    model, twin = hotlap.tune(tiny(), strategy="fused", batch_sizes=[1]), tiny()
    for name in ("a new rope", "fewer layers in the config"):
        for one in (model, twin):
            OF_A_MODEL[name][0](one, monkeypatch)
        agree(model, twin)
    assert calls(model) == (1, 1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_code_that_is_replaced_after_tuning_runs_as_stock_until_it_is_put_back(backend):
    model, twin = hotlap.tune(tiny(), strategy=backend, batch_sizes=[1]), tiny()
    for count, replace in enumerate(OF_THE_CODE.values(), 1):
        with pytest.MonkeyPatch.context() as patch:
            replace(patch)
            agree(model, twin)
        assert calls(model) == (0, count)
    agree(model, twin)
    assert calls(model) == (1, len(OF_THE_CODE)) and "LlamaMLP.forward was replaced" in reasons(model)


@pytest.mark.parametrize("name", [*OF_THE_CODE, "an attention of its own", "the eager attention"])
def test_fused_refuses_code_that_was_replaced_before_tuning(name, monkeypatch):
    model, twin = tiny(), tiny()
    if name in OF_THE_CODE:
        OF_THE_CODE[name](monkeypatch)
    for one in (model, twin):
        if name == "an attention of its own":
            own_attention(one, monkeypatch)
        elif name == "the eager attention":
            monkeypatch.setattr(llama, "eager_attention_forward", softer_attention)
            one.set_attn_implementation("eager")
    fused = candidates(hotlap.tune(model, backends=["fused"], batch_sizes=[1]))["fused"]
    assert fused["status"] == "unsupported" and "does not know the code at" in fused["reason"]
    agree(model, twin)
    assert calls(model) == (1, 0)


def test_fused_refuses_an_attention_that_is_chosen_after_tuning(monkeypatch):
    model, twin = hotlap.tune(tiny(), strategy="fused", batch_sizes=[1]), tiny()
    for one in (model, twin):
        own_attention(one, monkeypatch)
    agree(model, twin)
    assert calls(model) == (0, 1) and "softer" in reasons(model)


@pytest.mark.parametrize("name", ["generate", "_sample", "prepare_inputs_for_generation"])
def test_a_replaced_method_of_the_loop_is_called(name, monkeypatch):
    model, seen, stock = hotlap.tune(tiny(), backends=["eager"]), [], getattr(GenerationMixin, name)

    @functools.wraps(stock)
    def spy(*args, **kwargs):
        seen.append(name)
        return stock(*args, **kwargs)

    monkeypatch.setattr(GenerationMixin, name, spy)
    model.generate(**prompts(3), max_new_tokens=1)
    assert (seen, calls(model)) == ([name], (0, 1))


@pytest.mark.parametrize("kind", [DynamicCache, DynamicLayer])
def test_a_patch_of_the_cache_runs_as_stock(kind, monkeypatch):
    model, twin, update = hotlap.tune(tiny(), backends=["eager"]), tiny(), kind.update
    monkeypatch.setattr(kind, "update", lambda self, keys, *more, **named: update(self, keys.round(), *more, **named))
    agree(model, twin)
    assert calls(model) == (0, 1) and f"{kind.__name__}.update() was replaced" in reasons(model)
    agree(hotlap.tune(model, backends=["eager"]), twin)
    assert calls(model) == (0, 1)


def test_a_replaced_warper_is_not_fused_away(monkeypatch):
    model = hotlap.tune(tiny(), backends=["eager"])
    monkeypatch.setattr(TopKLogitsWarper, "__call__", lambda _, ids, scores: scores.index_fill(1, ids[0, :1], 1e4))
    ids = model.generate(**prompts(3), do_sample=True, top_k=5, max_new_tokens=2)[0].tolist()
    assert (ids[3:], calls(model)) == ([ids[0]] * 2, (1, 0))


def test_a_mode_that_replaces_functions_sees_the_stock_code():
    class WithoutSilu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return args[0] if function is nn.functional.silu else function(*args, **kwargs or {})

    model, twin = hotlap.tune(tiny(), backends=["eager"]), tiny()
    with WithoutSilu():
        agree(model, twin)
    assert calls(model) == (0, 1) and "transformed" in reasons(model)


def test_what_cannot_change_the_results_costs_no_rebuild(tmp_path):
    model = hotlap.tune(tiny(), backends=["eager"])
    runners = model.generate.plan.runners
    model.save_pretrained(tmp_path)
    model(**prompts(3), output_hidden_states=True)
    model.config.use_cache = False
    model.generation_config.max_new_tokens = 2
    model.global_step = 7
    model.config.pad_token_id = 3
    model.gradient_checkpointing_enable()
    model.gradient_checkpointing_disable()
    model.disable_input_require_grads()
    model.train().requires_grad_(False).eval().generate(**prompts(3))
    assert calls(model) == (1, 0) and model.generate.plan.runners is runners


def test_a_model_that_counts_its_calls_is_left_to_stock():
    class Counting(llama.LlamaMLP):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = tiny()
    first(model).mlp.__class__ = Counting
    hotlap.tune(model, backends=["eager"])
    for _ in range(3):
        before = first(model).mlp.calls
        model.generate(**prompts(3), max_new_tokens=4)
    assert first(model).mlp.calls == before + 4 and "changes model.layers.0.mlp.calls" in reasons(model)


def test_a_layer_that_was_replaced_is_freed():
    model = hotlap.tune(tiny(), backends=["eager"])
    old = weakref.ref(first(model).mlp.up_proj.weight)
    first(model).mlp.up_proj = Halved(48, 72, device=DEVICE).eval()
    model.generate(**prompts(3), max_new_tokens=1)
    gc.collect()
    assert old() is None and calls(model) == (0, 1)


def test_a_loaded_choice_is_verified_against_code_that_was_replaced_since(tmp_path, monkeypatch):
    hotlap.save(hotlap.tune(tiny(), backends=["eager"]), tmp_path / "file")
    assert hotlap.report(hotlap.load(tiny(), tmp_path / "file")).to_dict()["notes"] == []
    OF_THE_CODE["a class's forward"](monkeypatch)
    assert "code or settings" in str(hotlap.report(hotlap.load(tiny(), tmp_path / "file")))


@pytest.mark.parametrize(
    "backend",
    [
        "eager",
        *(pytest.param(one, marks=pytest.mark.slow) for one in ("fused", "inductor")),
        pytest.param("cuda_graph", marks=pytest.mark.gpu),
    ],
)
def test_drawn_changes_make_no_difference(backend):
    def mode(model, _):
        model.train(not model.training)

    changes = [change for change, _ in OF_A_MODEL.values()] + [own_attention, mode]
    counts = []
    for seed in range({"eager": 12, "fused": 4, "cuda_graph": 4, "inductor": 2}[backend]):
        rng, model, twin = random.Random(seed), hotlap.tune(tiny(), strategy=backend, batch_sizes=[1]), tiny()
        with pytest.MonkeyPatch.context() as patch:
            for change in rng.sample([*changes, *OF_THE_CODE], 4):
                if change in OF_THE_CODE:
                    OF_THE_CODE[change](patch)
                else:
                    change(model, patch)
                    change(twin, patch)
                agree(model, twin, **prompts(rng.choice([1, 2, 9]), seed=seed), use_cache=rng.random() < 0.8)
        counts.append(calls(model))
    assert all(map(sum, zip(*counts, strict=True))), counts

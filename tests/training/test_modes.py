"""A model as trainers leave it: in training mode, under autocast, with hooks and wrappers."""

import copy
import functools
import types

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from peft import LoraConfig, get_peft_model
from torch import nn

import hotlap
from hotlap.tuning.verify import relative_error
from tests.models import DEVICE, calls, logits_of, prompts, reasons, tiny, winners

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
BACKENDS = ["eager", *(pytest.param(one, marks=pytest.mark.slow) for one in ("fused", "inductor"))]


def tuned(model, backend="eager"):
    return hotlap.tune(model, strategy=backend, batch_sizes=[1])


def mixed_precision(model, dtype=torch.bfloat16):
    """As `Accelerator.prepare` does it."""
    forward = convert_outputs_to_fp32(torch.autocast(DEVICE, dtype)(type(model).forward))
    model.forward = types.MethodType(forward, model)
    return model


def with_checkpointing(model):
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    return model.train()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("tune_first", [True, False])
def test_a_model_in_training_is_fast_and_left_as_it_was(backend, tune_first):
    model = tuned(tiny(), backend) if tune_first else tiny()
    wrapper = mixed_precision(with_checkpointing(model)).forward
    model = model if tune_first else tuned(model, backend)
    random_state = torch.get_rng_state()
    torch.testing.assert_close(logits_of(model, **prompts(5)), logits_of(tiny(), **prompts(5)), **CLOSE)
    assert (calls(model), winners(model)[1]) == ((1, 0), backend), reasons(model)
    assert all(layer.training for layer in model.modules()) and model.forward is wrapper
    assert torch.equal(torch.get_rng_state(), random_state)
    assert model.requires_grad_(False).get_input_embeddings()(prompts(1)["input_ids"]).requires_grad


def test_a_step_of_the_optimiser_costs_no_rebuild_and_gets_the_caches_memory():
    model, stock, batch = tuned(tiny().train()), tiny().train(), prompts(40)
    plan = model.generate.plan
    runners, empty = plan.runners, plan.parts.executor.cache.nbytes
    for _ in range(2):
        for one in (model, stock):
            one(**batch, labels=batch["input_ids"]).loss.backward()
            torch.optim.SGD(one.parameters(), lr=0.1).step()
        torch.testing.assert_close(logits_of(model, **batch), logits_of(stock, **batch), **CLOSE)
        assert plan.runners is runners and plan.parts.executor.cache.nbytes == empty
    for _ in range(2):
        logits_of(model.eval() if model.training else model, **batch)
    assert calls(model) == (4, 0) and plan.parts.executor.cache.nbytes > empty


class Louder(nn.SiLU):
    def forward(self, x):
        return super().forward(x) * (1.01 if self.training else 1)


def _louder():
    model = tiny()
    model.model.layers[1].mlp.act_fn = Louder()
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny("gpt2"), "transformer.drop.p=0.1"),
        (lambda: tiny(attention_dropout=0.2), "self_attn.attention_dropout=0.2"),
        (lambda: tiny("mixtral", router_jitter_noise=0.1), "jitter_noise=0.1"),
        # A new adapter adds nothing, so that its dropout shows only after it has been trained.
        (lambda: get_peft_model(tiny(), LoraConfig(lora_dropout=0.05)), "lora_dropout.default.p=0.05"),
        (_louder, "computes something else"),
    ],
)
def test_what_training_mode_changes_is_left_to_stock(make, reason):
    model, stock = tuned(make().train()), make().train()
    found = []
    for one in (model, model, stock):
        torch.manual_seed(0)
        found.append(logits_of(one, **prompts(5)))
    assert torch.equal(found[0], found[2]) and torch.equal(found[1], found[2])
    torch.testing.assert_close(logits_of(model.eval(), **prompts(5)), logits_of(stock.eval(), **prompts(5)), **CLOSE)
    assert calls(model) == (1, 2) and reason in reasons(model) and "model.eval()" in reasons(model)


def test_dropout_that_is_switched_on_later_is_noticed():
    model = tuned(tiny().train())
    logits_of(model, **prompts(3))
    model.model.layers[0].self_attn.attention_dropout = 0.5
    logits_of(model, **prompts(3))
    assert calls(model) == (1, 1) and "attention_dropout=0.5" in reasons(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_under_autocast_it_is_as_close_to_float32_as_stock_is(dtype):
    def adapted():
        return get_peft_model(tiny(dtype=dtype), LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")).eval()

    model, stock, batch, seen = hotlap.tune(adapted(), backends=["eager"]), adapted(), prompts(*[9] * 16), []
    assert {weight.dtype for name, weight in model.named_parameters() if "lora" in name} == {torch.float32}

    def processor(ids, scores):
        seen.append(torch.is_autocast_enabled(DEVICE))
        return scores

    with torch.autocast(DEVICE, torch.bfloat16):
        got, theirs = (logits_of(one, 1, **batch, logits_processor=[processor]) for one in (model, stock))
    want = logits_of(stock.float(), 1, **batch)
    assert relative_error([got], [want]) <= (1e-5 if dtype == torch.float32 else 1.5 * relative_error([theirs], [want]))
    assert calls(model) == (1, 0) and seen == [True, True]


def test_autocast_to_another_half_precision_is_left_to_stock():
    model = tuned(tiny(dtype=torch.bfloat16))
    with torch.autocast(DEVICE, torch.float16):
        logits_of(model, **prompts(3))
    logits_of(mixed_precision(model, torch.float16), **prompts(3))
    assert calls(model) == (0, 2) and "autocast to torch.float16" in reasons(model)


def _disguised(model):
    @functools.wraps(type(model).forward)
    def forward(self, **arguments):
        return type(self).forward(self, **arguments | {"input_ids": arguments["input_ids"] // 2})

    return types.MethodType(convert_outputs_to_fp32(forward), model)


@pytest.mark.parametrize("wrap", [_disguised, lambda model: tiny(seed=1).forward])
def test_other_wrappers_are_not_trusted(wrap):
    model, stock = tuned(tiny()), tiny()
    model.forward, stock.forward = wrap(model), wrap(stock)
    assert torch.equal(logits_of(model, **prompts(5)), logits_of(stock, **prompts(5)))
    assert calls(model) == (0, 1) and "forward was replaced" in reasons(model)


def test_labels_are_ignored_as_stock_ignores_them():
    model, batch = tuned(tiny()), prompts(5)
    batch["labels"] = batch["input_ids"].flip(1)
    torch.testing.assert_close(logits_of(model, **batch), logits_of(tiny(), **batch), **CLOSE)
    assert calls(model) == (1, 0)


def test_a_fallback_lists_every_obstacle_with_its_cure():
    def my_probe(*_):
        pass

    model = tuned(tiny())
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.register_forward_hook(my_probe)
    model.model.norm.forward = copy.copy(model.model.norm).forward
    model.lm_head.weight.ds_id = 0  # ZeRO-3's mark
    logits_of(model, **prompts(3))
    sharded, *of_layers = reasons(model).split("; ")
    assert "ZeRO-3: train with DDP" in sharded and len(of_layers) == 2
    assert "model.norm has a replaced forward" in reasons(model)
    assert "self_attn.k_proj and 12 more have the forward hook my_probe: remove it" in reasons(model)


@pytest.mark.parametrize("has_hook", [False, True])
def test_one_obstacle_does_not_hide_the_modes(has_hook):
    adapter = LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.05, target_modules=["q_proj", "v_proj"])
    model = tuned(get_peft_model(tiny(attention_dropout=0.1).bfloat16(), adapter)).train()
    if has_hook:
        model.lm_head.register_forward_hook(lambda *_: None)
    with torch.autocast(DEVICE, torch.float16):
        logits_of(model, **prompts(3))
    said = reasons(model)
    assert ("forward hook" in said) == has_hook and "autocast to torch.float16" in said
    assert (said.count("attention_dropout=0.1"), said.count("lora_dropout.default.p=0.05")) == (1, 1)


def test_a_model_that_fsdp_shards_after_tuning_runs_the_stock_code(tmp_path):
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    model, stock = tuned(tiny()), tiny()
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=distributed.init_device_mesh(DEVICE, (1,)))
        torch.testing.assert_close(logits_of(model, **prompts(5)), logits_of(stock, **prompts(5)), **CLOSE)
    finally:
        distributed.destroy_process_group()
    assert calls(model) == (0, 1) and "FSDP" in reasons(model)

"""What PEFT can add to a model, through `fused`; and different adapters in one batch."""

import copy

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, TrainableTokensConfig, get_peft_model
from peft.utils.hotswap import hotswap_adapter, prepare_model_for_compiled_hotswap

import hotlap
from hotlap.errors import HotlapError
from hotlap.kernels import mixed_low_rank
from hotlap.llm.stream import open_stream
from tests.models import alone, calls, candidates, logits_of, prompts, reasons, tiny, winners

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CLOSE = {"rtol": 2e-4, "atol": 2e-4}
BACKENDS = ["eager", pytest.param("fused", marks=pytest.mark.slow)]


def lora(**options):
    return LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options)


def train(model, seed):
    """Every adapter's weights move, in a way that PyTorch does not count as an edit."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if any(part in name for part in ("lora_", "modules_to_save", "trainable_tokens")):
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator).to(weight)
    return model


def notes(model):
    return " ".join(hotlap.report(model).to_dict()["notes"])


KINDS = {
    "copies": ("llama", lora(modules_to_save=["lm_head", "embed_tokens", "input_layernorm", "down_proj"])),
    "tokens": ("llama", lora(trainable_token_indices=[7, 3, 50])),
    "tied tokens": ("gemma2", lora(trainable_token_indices=[7, 3, 50])),
    "embeddings": ("gemma", lora(target_modules=["embed_tokens", "lm_head"])),
    "dora": ("llama-biased", lora(target_modules=["k_proj", "o_proj", "up_proj"], use_dora=True)),
    "transposed dora": ("gpt2", lora(target_modules=["c_attn", "c_proj"], use_dora=True, fan_in_fan_out=True)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_fused_follows_its_training_and_its_switches(kind):
    name, config = KINDS[kind]
    stock = get_peft_model(tiny(name, num_hidden_layers=2), copy.deepcopy(config)).eval()
    model = hotlap.tune(copy.deepcopy(stock), strategy="fused")
    batch = prompts(70 if "dora" in kind else 6, 4)  # The longer one goes to the kernels for many rows.
    batch["input_ids"][:, -2:] = torch.tensor([3, 50])
    runners, found = model.get_base_model().generate.plan.runners, []
    for one in (model, stock):
        found.append([logits_of(train(one, seed), 2, **batch) for seed in (1, 2)])
        assert model.get_base_model().generate.plan.runners is runners or one is stock
        with one.disable_adapter():
            found[-1].append(logits_of(one, 2, **batch))
    torch.testing.assert_close(found[0], found[1], **CLOSE)
    assert not torch.allclose(found[1][0], found[1][1], atol=0.01)
    assert (winners(model), calls(model)) == (["fused", "fused"], (3, 0)), reasons(model)


def test_an_adapter_on_the_table_of_positions_rules_fused_out():
    model = get_peft_model(tiny("gpt2"), lora(target_modules=["wpe"])).eval()
    with pytest.raises(HotlapError, match="table of positions"):
        hotlap.tune(model, strategy="fused", batch_sizes=[1])


def test_a_hot_swap_changes_the_adapters_scaling_too(tmp_path):
    train(get_peft_model(tiny(num_hidden_layers=1), lora(lora_alpha=2)), 0).save_pretrained(tmp_path)
    stock = get_peft_model(tiny(num_hidden_layers=1), lora(lora_alpha=16))
    prepare_model_for_compiled_hotswap(stock)
    model = hotlap.tune(copy.deepcopy(stock.eval()), backends=["fused"], batch_sizes=[1])
    assert "scaling is a tensor" in candidates(model)["fused"]["reason"]
    for one in (model, stock):
        hotswap_adapter(one, str(tmp_path), "default")
    torch.testing.assert_close(logits_of(model, **prompts(5)), logits_of(stock, **prompts(5)), **CLOSE)


def with_three(**first):
    model = get_peft_model(tiny(num_hidden_layers=1), lora(**{"target_modules": "all-linear"} | first), "a")
    model.add_adapter("b", lora(r=19, lora_alpha=30, target_modules=["v_proj", "down_proj"]))
    model.add_adapter("c", lora(r=5, target_modules=["q_proj", "up_proj"]))
    model.set_adapter("b")
    return train(model, 0).eval()


NAMES = ["c", "__base__", "a", "b", "c"]


def stocks_answer(stock, request):
    request = dict(request)
    name = request.pop("adapter", "b")
    return alone(stock, request | {"adapter_names": [name]})


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_row_gets_its_adapter(backend):
    model, stock, batch = hotlap.tune(with_three(), strategy=backend), with_three(), prompts(6, 2, 5, 1, 4)
    for seed, names in enumerate((NAMES, ["a"] * 5)):
        got, want = (logits_of(train(one, seed), 2, **batch, adapter_names=names) for one in (model, stock))
        torch.testing.assert_close(got, want, **CLOSE)
    torch.testing.assert_close(logits_of(model, 2, **batch), logits_of(stock, 2, **batch), **CLOSE)
    assert calls(model) == (3, 0) and ("run in eager" in notes(model)) == (backend == "eager"), reasons(model)


@pytest.mark.parametrize("backend", BACKENDS)
def test_requests_with_one_prompt_and_different_adapters_share_no_prefix(backend):
    model, stock = hotlap.tune(with_three(), strategy=backend), with_three()
    plain = {"input_ids": prompts(18)["input_ids"][0].tolist(), "max_new_tokens": 3}
    requests = [plain, *(plain | {"adapter": name} for name in NAMES[:4])]
    want = [stocks_answer(stock, request) for request in requests]
    assert [one.tokens for one in hotlap.generate(model, requests)] == want and len(set(map(str, want))) > 2
    assert calls(model) == (1, 0)

    with model.get_base_model().lm_head.register_forward_hook(lambda *_: None):
        assert [one.tokens for one in hotlap.generate(model, requests)] == want
    assert calls(model) == (1, 1)


def test_the_dropout_of_an_adapter_that_is_not_the_active_one_is_left_to_stock():
    found = []
    for one in (model := hotlap.tune(with_three(), backends=["eager"]), with_three()):
        torch.manual_seed(0)
        one.add_adapter("new", lora(lora_dropout=0.5, init_lora_weights=False))  # It starts in training mode.
        logits_of(one, **prompts(5))
        torch.manual_seed(0)
        found.append(logits_of(one, **prompts(5), adapter_names=["new"]))
    assert torch.equal(*found) and calls(model) == (1, 1) and "lora_dropout.new.p=0.5" in reasons(model)
    logits_of(model.eval(), **prompts(5), adapter_names=["new"])
    assert calls(model) == (2, 1)


def test_a_stream_takes_other_adapters_while_it_runs():
    model, stock = hotlap.tune(with_three(), backends=["eager"]), with_three()
    plain = {"input_ids": prompts(18)["input_ids"][0].tolist(), "max_new_tokens": 9}
    requests, got = [plain, plain | {"adapter": "__base__"}, plain, plain | {"adapter": "a"}], {}
    with open_stream(model, None, {}, finished_only=True) as stream:
        for request in requests:
            stream.submit(stream.read(request))
            got |= {one.id: one.tokens for one in stream.step()}
        while stream.num_open:
            got |= {one.id: one.tokens for one in stream.step()}
    assert got == {index: stocks_answer(stock, request) for index, request in enumerate(requests)}
    assert calls(model) == (4, 0)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["a planted bug", "an adapter on the head"])
def test_what_fused_cannot_mix_runs_in_eager_with_a_note(monkeypatch, cause):
    def with_the_first(choice, *args, of=mixed_low_rank.MixedLowRank.of):
        return of(torch.zeros_like(choice), *args)

    first = {} if cause == "a planted bug" else {"target_modules": ["lm_head"]}
    if not first:
        monkeypatch.setattr(mixed_low_rank.MixedLowRank, "of", with_the_first)
    model, stock, batch = hotlap.tune(with_three(**first), strategy="fused"), with_three(**first), prompts(*[4] * 5)
    got, want = (logits_of(one, 2, **batch, adapter_names=NAMES) for one in (model, stock))
    torch.testing.assert_close(got, want, **CLOSE)
    assert calls(model) == (1, 0) and ("lm_head" if first else "failed its verification") in notes(model)


@pytest.mark.slow
def test_quantised_weights_mix_adapters_too():
    model = hotlap.tune(with_three(), strategy="fused", quantize="int8")
    batch = {"input_ids": prompts(4)["input_ids"].repeat(2, 1)}
    mixed = logits_of(model, 2, **batch, adapter_names=["a", "b"])
    torch.testing.assert_close(mixed[1], logits_of(model, 2, **batch)[1], **CLOSE)
    assert not torch.allclose(mixed[0], mixed[1], atol=0.01) and calls(model) == (2, 0) and "eager" not in notes(model)


def test_only_lora_can_be_switched_off_by_a_request():
    model = get_peft_model(tiny(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).eval()
    with pytest.raises(HotlapError, match="no LoRA adapters to choose from"):
        hotlap.generate(hotlap.tune(model, backends=["eager"]), [[5]], adapter="__base__")


def test_a_bad_choice_is_refused():
    model = hotlap.tune(with_three(), backends=["eager"])
    with pytest.raises(
        HotlapError, match="request 0: the model has no LoRA adapter 'd': choose from b, __base__, a, c"
    ):
        hotlap.generate(model, [{"input_ids": [5], "adapter": "d"}])
    model.merge_adapter()
    with pytest.raises(HotlapError, match="unmerge"):
        hotlap.generate(model, [[5]], adapter="a")
    model.unmerge_adapter()
    with pytest.raises(ValueError, match="Length of `adapter_names`"):
        model.generate(**prompts(3, 3), adapter_names=["a"], max_new_tokens=1)
    assert calls(model) == (0, 1)


@pytest.mark.parametrize(("active", "chosen"), [("a", "b"), ("b", "a")])
def test_adapters_with_different_trained_copies_are_not_mixed(active, chosen):
    """PEFT raises a KeyError for the one, and silently skips the chosen adapter's head for the other."""
    model = get_peft_model(tiny(num_hidden_layers=1), lora(modules_to_save=["lm_head"]), "a")
    model.add_adapter("b", lora())
    model.set_adapter(active)
    hotlap.tune(model.eval(), backends=["eager"])
    with pytest.raises(HotlapError, match="'b' has other modules_to_save"):
        hotlap.generate(model, [[5]], adapter=chosen)


def test_trainable_tokens_are_left_out_by_row_only_beside_lora():
    plain = {"input_ids": [5, 6, 5], "max_new_tokens": 3}
    beside_lora, by_themselves = (
        hotlap.tune(train(get_peft_model(tiny(), config), 0).eval(), backends=["eager"], batch_sizes=[1])
        for config in (lora(trainable_token_indices=[5]), TrainableTokensConfig("CAUSAL_LM", token_indices=[5]))
    )
    assert hotlap.generate(beside_lora, [plain], adapter="__base__")[0].tokens == alone(tiny(), plain)
    with pytest.raises(HotlapError, match="no LoRA adapters to choose from"):
        hotlap.generate(by_themselves, [plain], adapter="__base__")

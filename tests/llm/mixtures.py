"""Small mixtures of experts, right stand-ins for them, and wrong ones."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hotlap.hf.experts import experts_of
from tests.models import BASE, DEVICE, sharpen

WINDOW = 12
SHAPES = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": WINDOW},
    "qwen2_moe": {
        "num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 48,
    },
    "qwen3_moe": {
        "num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 24, "norm_topk_prob": True,
        "head_dim": 16, "use_sliding_window": True, "sliding_window": WINDOW,
    },
    "olmoe": {"num_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 24},
    "gpt_oss": {
        "num_local_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 48, "head_dim": 16,
        "sliding_window": WINDOW, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
    "gemma4_text": {
        "enable_moe_block": True, "num_experts": 32, "top_k_experts": 4, "moe_intermediate_size": 24, "head_dim": 16,
        "global_head_dim": 32, "sliding_window": WINDOW, "hidden_size_per_layer_input": 0,
    },
}  # fmt: skip


def mixture(name, dtype=torch.float32, seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(name, **copy.deepcopy(BASE | SHAPES[name] | changes))
    model = sharpen(AutoModelForCausalLM.from_config(config, dtype=dtype)).eval()
    if name == "gemma4_text":  # Its attention has no scale: trained norms hold that.
        for layer in model.model.layers:
            layer.layer_scalar.fill_(1.0)  # Less would let each layer amplify the rounding of those before it.
            if hasattr(layer.self_attn, "k_norm"):
                layer.self_attn.k_norm.weight.data *= 1.5 / layer.self_attn.head_dim**0.5
    return model.to(DEVICE)


def with_other_kernels(model):
    """It rounds differently, and so breaks near-ties in another way."""
    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    model.set_experts_implementation("batched_mm")
    return model


def _drop_last(chosen, weights):
    kept = weights.scatter(1, weights.argmin(1, keepdim=True), 0.0)
    return chosen, kept * weights.sum(1, keepdim=True) / kept.sum(1, keepdim=True)


ROUTING_BUGS = {
    "top_k one less": _drop_last,
    # The chosen experts hold about this much of a softmax over all.
    "not renormalised": lambda chosen, weights: (chosen, weights * 0.6),
    "two experts swapped": lambda chosen, weights: (torch.where(chosen < 2, 1 - chosen, chosen), weights),
    "one expert zeroed": lambda chosen, weights: (chosen, weights * (chosen != 0)),
}
BUGS = [*ROUTING_BUGS, "a wrong window"]


def with_bug(model, bug):
    model = copy.deepcopy(model)
    if bug == "a wrong window":
        model.config.sliding_window -= 1
        return model
    for experts in experts_of(model):
        experts.register_forward_pre_hook(lambda _, args: (args[0], *ROUTING_BUGS[bug](*args[1:])))
    return model

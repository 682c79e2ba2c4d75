"""Small models with random weights that are sharp enough for a wrong rotation, mask or window to show."""

import copy
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import hotlap
from tests.conftest import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"

BASE = {
    "vocab_size": 101, "hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 700,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
MINISTRAL3_ROPE = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 100.0, "original_max_position_embeddings": 7,
    "llama_4_scaling_beta": 0.3,
}  # fmt: skip
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
GEMMA4 = MIXED | {"global_head_dim": 32, "final_logit_softcapping": 3.0, "hidden_size_per_layer_input": 0}
EXPERTS = {"num_experts": 5, "moe_intermediate_size": 24}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_key_heads": 1,
    "linear_num_value_heads": 2, "linear_key_head_dim": 12, "linear_value_head_dim": 20,
}  # fmt: skip
SHARED_EXPERT = EXPERTS | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 40}
SHAPES = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "num_key_value_heads": 1}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "phi3": ("phi3", {"num_key_value_heads": 4, "sliding_window": 11}),
    "mistral": ("mistral", {"sliding_window": 9, "head_dim": 16}),
    "ministral": ("ministral", MIXED),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": MINISTRAL3_ROPE}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "granite": (
        "granite",
        {"embedding_multiplier": 2.0, "residual_multiplier": 0.6, "attention_multiplier": 0.2, "logits_scaling": 1.5}
        | {"attention_bias": True},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", MIXED),
    "glm": ("glm", {"head_dim": 16}),
    "glm4": ("glm4", {"head_dim": 16}),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("gpt_neox", {"rotary_pct": 0.5}),
    "gpt_neox-serial": ("gpt_neox", {"use_parallel_residual": False, "hidden_act": "gelu_fast"}),
    "gemma": ("gemma", {"head_dim": 16}),
    "gemma2": (
        "gemma2",
        MIXED
        | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 30}
        | {"attn_implementation": "eager"},
    ),
    "gemma3": ("gemma3_text", MIXED),
    "gemma4": ("gemma4_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4-shared": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 101, "use_double_wide_mlp": True},
    ),
    "gemma4-moe": ("gemma4_text", GEMMA4 | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}),
    "gemma4-unified": ("gemma4_unified_text", MIXED | {"global_head_dim": 32, "attention_k_eq_v": True}),
    "mixtral": ("mixtral", {"num_local_experts": 3}),
    "qwen2_moe": ("qwen2_moe", SHARED_EXPERT),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"num_experts_per_tok": 3, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3_5": ("qwen3_5_text", HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | SHARED_EXPERT | {"layer_types": HYBRID["layer_types"][::-1]}),
    "qwen3_next": (
        "qwen3_next",
        HYBRID | SHARED_EXPERT | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mlp_only_layers": [1]},
    ),
    "olmoe": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "gpt_oss": ("gpt_oss", MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.0}),
    "opt": ("opt", {"ffn_dim": 72, "word_embed_proj_dim": 48}),
}
FUSED = [name for name in SHAPES if name != "opt"]


def sharpen(model, attention=1.5):
    """Weights that keep activations near unit size, and attention scores well away from uniform."""
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # Its state lasts for tens of tokens, and not for one.
                weight.uniform_(-4.0, -2.0)
            elif weight.dim() == 1:
                weight.normal_(0.0 if "bias" in name else 1.0, 0.2)
            elif "embed" in name or ".wte" in name:
                weight.normal_(0, 0.3 if model.config.tie_word_embeddings else 1.0)
            else:
                gain = attention if any(part in name for part in ("q_proj", "k_proj", "qkv_proj", "c_attn")) else 1.0
                weight.normal_(0, gain / weight.shape[-1] ** 0.5)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.6, 0.9)
    return model


def tiny(name="llama", dtype=torch.float32, seed=0, **changes):
    kind, shape = SHAPES.get(name, (name, {}))
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **copy.deepcopy(BASE | shape | changes))
    return sharpen(AutoModelForCausalLM.from_config(config, dtype=dtype)).eval().to(DEVICE)


def two_layers(name, dtype, device):
    """Of a real shape in benchmarks/, with one layer of each type."""
    shape = json.loads((Path(__file__).parents[1] / "benchmarks" / name / "config.json").read_text())
    changes = {"num_hidden_layers": 2}
    if types := getattr(AutoConfig.for_model(**shape), "layer_types", None):
        changes["layer_types"] = (list(dict.fromkeys(types)) * 2)[:2]
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape | changes), dtype=dtype).eval()


def prompts(*lengths, seed=0, vocabulary=101):
    """A batch that is padded on the left."""
    longest = max(lengths)
    mask = (torch.arange(longest) >= longest - torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(2, vocabulary, mask.shape, generator=torch.Generator().manual_seed(seed)) * mask
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}


def calls(model):
    counts = hotlap.report(model).to_dict()["calls"]
    return counts["tuned"], counts["fallback"]


def reasons(model):
    return " ".join(hotlap.report(model).to_dict()["fallback_reasons"])


def decode_graph(model):
    return next(graph for graph in hotlap.report(model).to_dict()["graphs"] if graph["name"] == "decode")


def winners(model):
    return [graph["winner"] for graph in hotlap.report(model).to_dict()["graphs"]]


def logits_of(model, new_tokens=3, **options):
    out = model.generate(**options, max_new_tokens=new_tokens, return_dict_in_generate=True, output_logits=True)
    return torch.stack(out.logits, 1)


def alone(model, request):
    """The new tokens that `generate()` gives for a request of `hotlap.generate`."""
    options = dict(request)
    ids = torch.tensor([options.pop("input_ids")], device=model.device)
    torch.manual_seed(options.pop("seed", 0))
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)[0, ids.shape[1] :].tolist()


def candidates(model):
    return {candidate["backend"]: candidate for candidate in decode_graph(model)["candidates"]}


class Collector:
    """A streamer."""

    def __init__(self):
        self.seen = []

    def put(self, tokens):
        assert tokens.device.type == "cpu"
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")

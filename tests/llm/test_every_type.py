"""Every causal language model in transformers that builds from a tiny config, past 256 tokens."""

import copy
import os
import random

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hotlap
from hotlap.errors import describe
from tests.models import DEVICE, calls, prompts, reasons, sharpen

# HOTLAP_TEST_TYPES=all walks them all, and -rA then prints each one's path.
TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
if os.environ.get("HOTLAP_TEST_TYPES") != "all":
    TYPES = sorted(TYPES, key=lambda name: random.Random(name).random())[:40]

SIZES = {
    101: "vocab_size vocab_size_per_layer_input",
    700: "max_position_embeddings n_positions max_seq_len max_target_positions",
    256: "sliding_window window_size attention_chunk_size attention_window_size sliding_window_size",
    64: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width",
    48: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner "
    "moe_intermediate_size shared_expert_intermediate_size intermediate_size_mlp shared_intermediate_size",
    16: "head_dim v_head_dim kv_lora_rank q_lora_rank kv_channels d_head global_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
MOST_WEIGHTS = 50e6


def shrunk(config):
    """The arguments for a tiny config of the same class."""
    found = {name: size for name, size in SMALL.items() if name in vars(config)}
    found = {name: size for name, size in found.items() if not ("window" in name and vars(config)[name] is None)}
    if "qk_rope_head_dim" in found:
        found.pop("head_dim", None)
    if "attention_types" in vars(config):
        found["attention_types"] = [[["global", "local"], 1]]
    for name in ("layer_types", "layers_block_type", "block_types"):
        if isinstance(kinds := vars(config).get(name), list) and "num_hidden_layers" in found:
            found[name] = sorted({*kinds}, key=kinds.index) * (2 if len({*kinds}) == 1 else 1)
            found["num_hidden_layers"] = len(found[name])
    if "is_decoder" in vars(config):
        found["is_decoder"] = True
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            found[name] = {"model_type": inner.model_type} | shrunk(inner)
    return found


def run(model, batch):
    options = {"do_sample": False, "eos_token_id": None, "forced_eos_token_id": None, "pad_token_id": 0}
    out = model.generate(**batch, **options, max_new_tokens=12, return_dict_in_generate=True, output_logits=True)
    return out.sequences, torch.stack(out.logits)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TYPES)
def test_stocks_tokens_or_a_counted_fallback(name):
    batches = [prompts(250), prompts(300, 251, 9)]
    try:
        config = AutoConfig.for_model(name, **shrunk(AutoConfig.for_model(name)))
        with torch.device("meta"):
            assert AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() < MOST_WEIGHTS
        torch.manual_seed(0)
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().to(DEVICE)
        if hasattr(stock.config, "tie_word_embeddings"):
            sharpen(stock)
        model = copy.deepcopy(stock)
        want = [run(stock, batch) for batch in batches]
        assert all(logits.isfinite().all() for _, logits in want)
    except Exception as error:
        pytest.skip(f"{name} does not run from a tiny config: {describe(error)}")

    hotlap.tune(model, backends=["eager"])
    runners = getattr(model.generate.plan, "runners", None)
    for batch, (tokens, logits) in zip(batches, want, strict=True):
        got_tokens, got_logits = run(model, batch)
        assert torch.equal(got_tokens, tokens)
        assert (got_logits - logits).norm() <= 1e-3 * logits.norm()
    tuned, fallback = calls(model)
    assert tuned + fallback == 2 and bool(fallback) == bool(reasons(model))
    assert fallback or model.generate.plan.runners is runners, "its own state was taken for a change"
    print(f"{name}: {tuned} tuned. {reasons(model)}")

"""Builds a model from its config alone, with weights that make it work as hard as trained ones would."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from hotlap.hf.experts import experts_of

_OUTPUTS = ("o_proj.weight", "out_proj.weight", "down_proj.weight", "down_proj")
_OUTPUT_NORMS = ("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")


def random_model(config: Any, dtype: torch.dtype, device: torch.device, auto_class: Any = AutoModelForCausalLM) -> Any:
    """Each weight is made where it stays, in its own dtype, because a mixture may fill the card."""
    torch.manual_seed(0)
    with device:
        model = auto_class.from_config(config, dtype=dtype)
    resemble_trained(model)
    return model


@torch.no_grad()
def resemble_trained(model: Any) -> None:
    _scale_scores(model)
    if experts_of(model):
        _keep_tokens_apart(model)


def _scale_scores(model: Any) -> None:
    """Gemma 4 leaves that to training. With its attention as sharp as it starts, rounding alone changes every logit."""
    for module in model.modules():
        scale = getattr(getattr(module, "k_norm", None), "weight", None)
        if scale is not None and getattr(module, "scaling", None) == 1:
            scale *= len(scale) ** -0.5
        if hasattr(module, "scalar_root_size"):  # Its router would find all experts equally likely.
            module.scale /= module.scalar_root_size


def _keep_tokens_apart(model: Any) -> None:
    """Untrained layers drown the embeddings in the text's average, so all its tokens would go to the same experts.

    With GPT-2's initialisation, all layers together add about as much as an embedding holds.
    """
    weights = dict(model.named_parameters())
    has_output_norms = any(name.endswith(_OUTPUT_NORMS[1]) for name in weights)
    for name, weight in weights.items():
        if name.endswith(_OUTPUT_NORMS if has_output_norms else _OUTPUTS):
            weight *= (2 * model.config.get_text_config().num_hidden_layers) ** -0.5

    embedding = model.get_input_embeddings()
    embedding.weight.normal_(0, 1 / float(getattr(embedding, "embed_scale", 1)))
    norm = getattr(model.get_decoder(), "norm", None)
    if norm is not None and model.get_output_embeddings().weight is embedding.weight:
        norm.weight[::2] *= -1  # A tied head would otherwise predict the token that it was given.

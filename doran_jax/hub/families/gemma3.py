"""Gemma 3's language model, alone or out of a multimodal checkpoint."""

from typing import Any

from doran_jax.hub.families import llama
from doran_jax.hub.family import Family, require_implemented
from doran_jax.models.llama import Llama, LlamaArchitecture

RENAMES = (
    (r"\.attention_output_norm\.", ".post_attention_layernorm."),
    (r"\.mlp_norm\.", ".pre_feedforward_layernorm."),
    (r"\.mlp_output_norm\.", ".post_feedforward_layernorm."),
    *llama.RENAMES,
)


def architecture(stored: dict[str, Any]) -> LlamaArchitecture:
    config = llama.completed(stored)
    require_implemented(config, "use_bidirectional_attention", False, None)
    for key in ("final_logit_softcapping", "attn_logit_softcapping"):
        require_implemented(config, key, None)
    ropes = config["rope_parameters"]
    for parameters in (ropes["full_attention"], ropes["sliding_attention"]):
        require_implemented(parameters, "partial_rotary_factor", 1.0, None)
    return LlamaArchitecture(
        **llama.decoder_settings(config, activation=("hidden_activation", "gelu_pytorch_tanh")),
        rope=llama.rope_of(ropes["full_attention"], config),
        sliding_rope=llama.rope_of(ropes["sliding_attention"], config),
        windows=llama.windows_by_layer_type(config),
        qkv_bias=config["attention_bias"],
        output_bias=config["attention_bias"],
        qk_norm=True,
        norm_offset=1.0,
        branch_norms=True,
        activation="gelu",
        embedding_scale=config["hidden_size"] ** 0.5,
        query_scale=(config["head_dim"] / config["query_pre_attn_scalar"]) ** 0.5,
    )


FAMILIES = [
    Family("language", ("gemma3_text",), architecture, Llama, RENAMES),
    Family(
        "language",
        ("gemma3",),
        architecture,
        Llama,
        renames=(*RENAMES, (r"^model\.", "model.language_model.")),
        stored_renames=((r"^model\.language_model\.", "language_model.model."), ("^lm_head", "language_model.lm_head")),
        is_multimodal=True,
    ),
]

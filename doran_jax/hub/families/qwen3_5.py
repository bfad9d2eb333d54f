"""Qwen3.5's dense language models, alone or out of a multimodal checkpoint."""

import dataclasses
from typing import Any

from doran_jax.hub.families import llama
from doran_jax.hub.family import Family, require_implemented
from doran_jax.models.delta_net import Hybrid, HybridArchitecture

RENAMES = (
    (r"\.delta_net\.(q|k|v)\.", ".delta_net.in_proj_qkv."),
    (r"\.delta_net\.gate\.", ".delta_net.in_proj_z."),
    (r"\.delta_net\.strength\.", ".delta_net.in_proj_b."),
    (r"\.delta_net\.time_step\.", ".delta_net.in_proj_a."),
    (r"\.delta_net\.o\.", ".delta_net.out_proj."),
    (r"\.convolution$", ".conv1d.weight"),
    (r"\.log_rate$", ".A_log"),
    (r"\.time_step_bias$", ".dt_bias"),
    (r"\.delta_net\.", ".linear_attn."),
    (r"\.attention\.gate\.", ".attention.q."),
    *llama.RENAMES,
)


def architecture(stored: dict[str, Any]) -> HybridArchitecture:
    config = llama.completed(stored)
    for kind in config["layer_types"]:
        require_implemented({"layer_types": kind}, "layer_types", "full_attention", "linear_attention")
    require_implemented(config, "attn_output_gate", True)
    return HybridArchitecture(
        **llama.decoder_settings(config),
        rope=llama.rope_of(config["rope_parameters"], config),
        windows=(None,) * config["num_hidden_layers"],
        qkv_bias=config["attention_bias"],
        output_bias=config["attention_bias"],
        qk_norm=True,
        norm_offset=1.0,
        output_gate=True,
        recurrent=tuple(kind == "linear_attention" for kind in config["layer_types"]),
        key_heads=config["linear_num_key_heads"],
        key_size=config["linear_key_head_dim"],
        value_heads=config["linear_num_value_heads"],
        value_size=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
    )


def interleaving(arch: HybridArchitecture, name: str) -> int:
    """Each head's query is followed by its gate."""
    return arch.heads if ".q_proj." in name else 1


STORED_RENAMES = ((r"^model\.", "model.language_model."),)
TEXT = Family("language", ("qwen3_5_text",), architecture, Hybrid, RENAMES, STORED_RENAMES, interleaving)
FAMILIES = [TEXT, dataclasses.replace(TEXT, model_types=("qwen3_5",), is_multimodal=True)]

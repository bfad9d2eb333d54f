"""LLaMA, Mistral, Qwen2, Qwen3 and SmolLM3 as transformers stores them, and what all decoders' configs share."""

import dataclasses
from typing import Any

from doran_jax.errors import require
from doran_jax.hub.family import Family, require_implemented
from doran_jax.lazy import import_transformers
from doran_jax.models.llama import Llama, LlamaArchitecture
from doran_jax.models.rope import Rope

RENAMES = (
    (r"^embedding$", "model.embed_tokens.weight"),
    (r"^unembedding$", "lm_head.weight"),
    (r"^norm\.", "model.norm."),
    (r"^layers_", "model.layers."),
    (r"\.attention_norm\.", ".input_layernorm."),
    (r"\.mlp_norm\.", ".post_attention_layernorm."),
    (r"\.attention\.", ".self_attn."),
    (r"\.(q|k|v|o|gate|up|down)\.", r".\1_proj."),
)
INERT_ROPE_SETTINGS = {"type", "mrope_section", "mrope_interleaved"}
"""An old spelling, and how an image's rows and columns share the frequencies."""


def architecture(stored: dict[str, Any]) -> LlamaArchitecture:
    config = completed(stored)
    kind = config["model_type"]
    require_implemented(config["rope_parameters"], "partial_rotary_factor", 1.0, None)
    biased = kind not in ("mistral", "qwen2") and config["attention_bias"]
    return LlamaArchitecture(
        **decoder_settings(config),
        rope=rope_of(config["rope_parameters"], config),
        qkv_bias=biased or kind == "qwen2",
        output_bias=biased,
        mlp_bias=kind in ("llama", "smollm3") and config["mlp_bias"],
        qk_norm=kind == "qwen3",
        windows=_windows(config),
        unrotated=_unrotated(config) if kind == "smollm3" else (),
    )


def completed(stored: dict[str, Any]) -> dict[str, Any]:
    """A language model's config, with its defaults filled in and old spellings updated."""
    config = import_transformers().AutoConfig.for_model(**stored).to_dict()
    if text := config.get("text_config"):
        return text | {"tie_word_embeddings": text["tie_word_embeddings"] or config["tie_word_embeddings"]}
    return config


def decoder_settings(
    config: dict[str, Any], activation: tuple[str, ...] = ("hidden_act", "silu", "swish")
) -> dict[str, Any]:
    """`activation` is the key that names the MLP's, followed by the values that are implemented."""
    require_implemented(config, *activation)
    require_implemented(config, "attention_dropout", 0.0)
    require_implemented(config, "rope_interleaved", False)
    require_implemented(config, "is_causal", True)
    return {
        "depth": config["num_hidden_layers"],
        "width": config["hidden_size"],
        "mlp_width": config["intermediate_size"],
        "heads": config["num_attention_heads"],
        "kv_heads": config["num_key_value_heads"],
        "head_size": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "norm_epsilon": config["rms_norm_eps"],
        "vocabulary": config["vocab_size"],
        "tied": config["tie_word_embeddings"],
    }


def rope_of(parameters: dict[str, Any], config: dict[str, Any]) -> Rope:
    require_implemented(parameters, "rope_type", "default", "linear", "llama3", "yarn", "longrope")
    given = {key: value for key, value in parameters.items() if value is not None and key not in INERT_ROPE_SETTINGS}
    unknown = set(given) - {field.name for field in dataclasses.fields(Rope)}
    require(not unknown, f"config.json has RoPE settings that are not implemented: {sorted(unknown)}.")
    if given["rope_type"] in ("yarn", "longrope"):
        given.setdefault("factor", config["max_position_embeddings"] / given["original_max_position_embeddings"])
    return Rope(**{key: tuple(value) if isinstance(value, list) else value for key, value in given.items()})  # type: ignore[arg-type]


def windows_by_layer_type(config: dict[str, Any]) -> tuple[int | None, ...]:
    for kind in config["layer_types"]:
        require_implemented({"layer_types": kind}, "layer_types", "full_attention", "sliding_attention")
    return tuple(config["sliding_window"] if kind == "sliding_attention" else None for kind in config["layer_types"])


def _windows(config: dict[str, Any]) -> tuple[int | None, ...]:
    if config["model_type"] in ("llama", "mistral"):
        return (config["sliding_window"] if config["model_type"] == "mistral" else None,) * config["num_hidden_layers"]
    return windows_by_layer_type(config)


def _unrotated(config: dict[str, Any]) -> tuple[int, ...]:
    """In `no_rope_layers`, 1 means that a layer has RoPE."""
    return tuple(layer for layer in range(config["num_hidden_layers"]) if not config["no_rope_layers"][layer])


FAMILIES = [Family("language", ("llama", "mistral", "qwen2", "qwen3", "smollm3"), architecture, Llama, RENAMES)]

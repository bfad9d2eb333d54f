"""ViT as transformers stores it. Version 5 renamed its modules, but still writes checkpoints with the old names."""

from typing import Any

import numpy as np

from doran_jax.hub.family import Family, require_implemented
from doran_jax.models.vit import ViT, ViTArchitecture

DEFAULTS: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-12,
    "image_size": 224,
    "patch_size": 16,
    "qkv_bias": True,
}
"""Those of `ViTConfig`. Asking transformers would import PyTorch, if installed, at a third of a run's memory."""


def architecture(stored: dict[str, Any]) -> ViTArchitecture:
    return ViTArchitecture(**encoder_settings(DEFAULTS | stored))


def encoder_settings(config: dict[str, Any]) -> dict[str, Any]:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    require_implemented(config, "hidden_act", "gelu")
    require_implemented(config, "num_channels", 3)
    require_implemented(config, "head_dim", width // heads)
    for key in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
        require_implemented(config, key, 0.0)
    for key in ("image_size", "patch_size"):
        require_implemented(config, key, int(np.max(config[key])))
    return {
        "depth": config["num_hidden_layers"],
        "width": width,
        "mlp_width": config["intermediate_size"],
        "heads": heads,
        "kv_heads": heads,
        "head_size": width // heads,
        "norm_epsilon": config["layer_norm_eps"],
        "image_size": config["image_size"],
        "patch_size": config["patch_size"],
        "qkv_bias": config["qkv_bias"],
    }


VIT = Family(
    task="vision",
    model_types=("vit",),
    model=ViT,
    architecture=architecture,
    export_settings={"architectures": ["ViTForImageClassification"]},
    renames=(
        (r"^class_token$", "vit.embeddings.cls_token"),
        (r"^positions$", "vit.embeddings.position_embeddings"),
        (r"^patches\.", "vit.embeddings.patch_embeddings.projection."),
        (r"^norm\.", "vit.layernorm."),
        (r"^head\.", "classifier."),
        (r"^layers_", "vit.layers."),
        (r"\.attention_norm\.", ".layernorm_before."),
        (r"\.mlp_norm\.", ".layernorm_after."),
        (r"\.(q|k|v|o)\.", r".\1_proj."),
        (r"\.up\.", ".fc1."),
        (r"\.down\.", ".fc2."),
    ),
    stored_renames=(
        (r"\.layers\.", ".encoder.layer."),
        (r"\.q_proj\.", ".attention.query."),
        (r"\.k_proj\.", ".attention.key."),
        (r"\.v_proj\.", ".attention.value."),
        (r"\.o_proj\.", ".output.dense."),
        (r"\.mlp\.fc1\.", ".intermediate.dense."),
        (r"\.mlp\.fc2\.", ".output.dense."),
    ),
)
FAMILIES = [VIT]

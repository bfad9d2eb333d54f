"""DINOv2 as transformers stores it. Its names on disk differ from those in memory."""

import dataclasses
from typing import Any

from doran_jax.hub.families import vit
from doran_jax.hub.family import Family, require_implemented
from doran_jax.models.dinov2 import Dinov2, Dinov2Architecture

DEFAULTS = vit.DEFAULTS | {"layer_norm_eps": 1e-6, "patch_size": 14, "mlp_ratio": 4, "use_swiglu_ffn": False}
"""Those of `Dinov2Config`."""


def architecture(stored: dict[str, Any]) -> Dinov2Architecture:
    config = DEFAULTS | stored
    require_implemented(config, "drop_path_rate", 0.0)
    mlp_width, swiglu = int(config["hidden_size"] * config["mlp_ratio"]), bool(config["use_swiglu_ffn"])
    if swiglu:  # Three matrices with about the parameters of two.
        mlp_width = -(-(2 * mlp_width // 3) // 8) * 8
    return Dinov2Architecture(**vit.encoder_settings(config | {"intermediate_size": mlp_width}), swiglu=swiglu)


WITH_GELU = Family(
    task="vision",
    model_types=("dinov2",),
    architecture=architecture,
    model=Dinov2,
    renames=(
        (r"^class_token$", "dinov2.embeddings.cls_token"),
        (r"^positions$", "dinov2.embeddings.position_embeddings"),
        (r"^patches\.", "dinov2.embeddings.patch_embeddings.projection."),
        (r"^norm\.", "dinov2.layernorm."),
        (r"^head\.", "classifier."),
        (r"^layers_", "dinov2.encoder.layer."),
        (r"\.attention_norm\.", ".norm1."),
        (r"\.mlp_norm\.", ".norm2."),
        (r"\.attention_gain$", ".layer_scale1.lambda1"),
        (r"\.mlp_gain$", ".layer_scale2.lambda1"),
        (r"\.(q|k|v|o|gate|up|down)\.", r".\1_proj."),
        (r"\.mlp\.up_proj\.", ".mlp.fc1."),
        (r"\.mlp\.down_proj\.", ".mlp.fc2."),
    ),
    stored_renames=(
        (r"\.q_proj\.", ".attention.query."),
        (r"\.k_proj\.", ".attention.key."),
        (r"\.v_proj\.", ".attention.value."),
        (r"\.o_proj\.", ".output.dense."),
        (r"\.(gate|up)_proj\.", ".weights_in."),
        (r"\.down_proj\.", ".weights_out."),
    ),
    export_settings={"architectures": ["Dinov2ForImageClassification"], "use_mask_token": False},
    applies=lambda config: not config.get("use_swiglu_ffn"),
)
FAMILIES = [
    WITH_GELU,
    dataclasses.replace(WITH_GELU, renames=WITH_GELU.renames[:-2], applies=lambda config: config["use_swiglu_ffn"]),
]

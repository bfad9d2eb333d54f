"""Phi-3 and Phi-4, whose checkpoints fuse q, k and v, and gate and up."""

from typing import Any

from doran_jax.hub.families import llama
from doran_jax.hub.family import Family, require_implemented
from doran_jax.models.llama import Llama, LlamaArchitecture

RENAMES = ((r"\.(q|k|v)\.", ".qkv_proj."), (r"\.(gate|up)\.", ".gate_up_proj."), *llama.RENAMES)


def architecture(stored: dict[str, Any]) -> LlamaArchitecture:
    config = llama.completed(stored)
    for key in ("resid_pdrop", "embd_pdrop"):
        require_implemented(config, key, 0.0)
    return LlamaArchitecture(
        **llama.decoder_settings(config),
        rope=llama.rope_of(config["rope_parameters"], config),
        windows=(config["sliding_window"],) * config["num_hidden_layers"],
    )


FAMILIES = [Family("language", ("phi3",), architecture, Llama, RENAMES)]

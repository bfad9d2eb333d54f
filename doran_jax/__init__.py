"""Weight-decomposed adapters for JAX: `W = m (W0 + BA) / (||W0 + BA|| + tau)`."""

import importlib
from typing import TYPE_CHECKING, Any

from doran_jax.config import AdapterConfig, Config
from doran_jax.errors import UserError

if TYPE_CHECKING:
    from doran_jax.adapters.masking import count_trainable, decay_mask, freeze, labels
    from doran_jax.adapters.transform import attach, init, merge
    from doran_jax.hub.pretrained import load_model
    from doran_jax.training.runs import load_run
    from doran_jax.training.train import train

__all__ = [
    "AdapterConfig",
    "Config",
    "UserError",
    "attach",
    "count_trainable",
    "decay_mask",
    "freeze",
    "init",
    "labels",
    "load_model",
    "load_run",
    "merge",
    "train",
]

_LAZY_MODULES = ("adapters.transform", "adapters.masking", "hub.pretrained", "training.runs", "training.train")


def __getattr__(name: str) -> Any:
    """Imports JAX on first use, so that the command line starts at once."""
    if name in __all__:
        for module in _LAZY_MODULES:
            if found := getattr(importlib.import_module(f"doran_jax.{module}"), name, None):
                return found
    raise AttributeError(f"module 'doran_jax' has no attribute {name!r}")

"""AdamW on the adapter, and the learning-rate schedule."""

import math
from typing import Any

import optax

from doran_jax.adapters.masking import decay_mask
from doran_jax.config import OptimConfig
from doran_jax.trees import Tree, map_by_path


def _init(adapter: Tree) -> optax.OptState:
    return _chain(0.0, 0.0, math.inf).init(adapter)


def _update(
    grads: Tree, state: Any, params: Tree = None, *, value: Any = None, tau_rate_factor: Any = 1.0, **hyperparams: Any
) -> Any:
    updates, state = _chain(**hyperparams).update(grads, state, params)
    return map_by_path(lambda path, u: u * tau_rate_factor if path.endswith("/log_tau") else u, updates), state


def _chain(learning_rate: Any, weight_decay: Any, clip_norm: Any) -> optax.GradientTransformation:
    update = optax.adamw(learning_rate, weight_decay=weight_decay, mask=decay_mask)
    return optax.chain(optax.clip_by_global_norm(clip_norm), update)


ADAMW = optax.GradientTransformationExtraArgs(_init, _update)
"""Its hyperparameters are arguments of the compiled step rather than constants in it, so a sweep compiles once."""


def hyperparams_at(step: int, steps: int, config: OptimConfig) -> dict[str, float]:
    """For steps from 1. The rate would be zero just before the first step and just after the last; none is wasted."""
    warmup = config.warmup(steps)
    if step <= warmup:
        factor = step / warmup
    else:
        progress = (step - 1 - warmup) / (steps - warmup)
        shapes = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
        factor = shapes[config.schedule or "constant"]
    return {
        "learning_rate": (config.learning_rate or 0.0) * factor,
        "weight_decay": config.weight_decay,
        "tau_rate_factor": config.tau_rate_factor,
        "clip_norm": config.clip_norm or math.inf,
    }

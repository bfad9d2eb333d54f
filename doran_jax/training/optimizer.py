"""AdamW on the adapter, and the learning-rate schedule."""

import math
from typing import Any, NamedTuple

import optax

from doran_jax.adapters.masking import decay_mask, freeze
from doran_jax.config import OptimConfig


class Rates(NamedTuple):
    """Arguments of the compiled step rather than constants in it, so that changing one compiles nothing."""

    learning_rate: Any = 0.0
    weight_decay: Any = 0.0
    clip_norm: Any = math.inf


def adamw(rates: Rates) -> optax.GradientTransformation:
    update = optax.adamw(rates.learning_rate, weight_decay=rates.weight_decay, mask=decay_mask)
    return freeze(optax.chain(optax.clip_by_global_norm(rates.clip_norm), update))


def rates_at(step: int, steps: int, config: OptimConfig) -> Rates:
    """For steps from 1. The rate would be zero just before the first step and just after the last; none is wasted."""
    warmup = config.warmup(steps)
    if step <= warmup:
        factor = step / warmup
    else:
        progress = (step - 1 - warmup) / (steps - warmup)
        shapes = {"linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2, "constant": 1.0}
        factor = shapes[config.schedule or "constant"]
    return Rates(
        (config.learning_rate or 0.0) * factor, float(config.weight_decay), float(config.clip_norm or math.inf)
    )

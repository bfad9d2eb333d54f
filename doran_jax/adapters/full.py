"""Full fine-tuning: the adapter is a float32 copy of every weight."""

import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.adapters.norm import at_least_float32
from doran_jax.adapters.targets import Weights
from doran_jax.config import AdapterConfig
from doran_jax.errors import require
from doran_jax.trees import Tree, is_quantized


def init(key: Array, weights: Weights, config: AdapterConfig) -> Tree:
    require(not any(map(is_quantized, weights.values())), "full cannot train a quantized model. Use an adapter.")
    floats = {path: weight for path, weight in weights.items() if jnp.issubdtype(weight.dtype, jnp.floating)}
    return {"weights": {path: jnp.copy(at_least_float32(weight)) for path, weight in floats.items()}}


def emit(weights: Weights, adapter: Tree, config: AdapterConfig) -> dict[str, Array]:
    """Nothing more: whatever the method, `adapter["weights"]` replaces the base's leaves."""
    return {}

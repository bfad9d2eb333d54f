"""The scaled parallel adapter (He et al., 2022): a bottleneck of `rank` units beside each MLP."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.adapters.targets import Weights, blocks_of_our_models, matrix_shape, uniform_factor
from doran_jax.config import AdapterConfig
from doran_jax.structs import ParallelAdapter
from doran_jax.trees import Tree, parent


def init(key: Array, weights: Weights, config: AdapterConfig) -> Tree:
    bottlenecks = {}
    for index, module in enumerate(blocks_of_our_models(weights, "mlp/down", config)):
        width = matrix_shape(weights, module, config)[1]
        bottlenecks[parent(module)] = {
            "down": uniform_factor(jax.random.fold_in(key, index), width, config.r),
            "down_bias": jnp.zeros(config.r),
            "up": jnp.zeros((config.r, width)),
            "up_bias": jnp.zeros(width),
        }
    return {"bottlenecks": bottlenecks}


def emit(weights: Weights, adapter: Tree, config: AdapterConfig) -> dict[str, ParallelAdapter]:
    return {
        f"{block}/branch": ParallelAdapter(
            leaves["down"], leaves["down_bias"], leaves["up"] * config.scale, leaves["up_bias"] * config.scale
        )
        for block, leaves in adapter["bottlenecks"].items()
    }

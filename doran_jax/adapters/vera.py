"""VeRA (Kopiczko et al., 2024): `W0 + A diag(d) B diag(b)`, with one frozen random `A` and `B` for all kernels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.adapters.targets import Weights, find_targets, matrix_shape, uniform_factor
from doran_jax.config import AdapterConfig
from doran_jax.structs import LowRankKernel
from doran_jax.trees import Tree

D_START = 0.1


def init(key: Array, weights: Weights, config: AdapterConfig) -> Tree:
    shapes = {module: matrix_shape(weights, module, config) for module in find_targets(weights, config.patterns)}
    (inputs, outputs), (a_key, b_key) = map(max, zip(*shapes.values(), strict=True)), jax.random.split(key)
    # Kaiming's uniform range is sqrt(6) times that of a LoRA factor.
    frozen = {
        "frozen_a": uniform_factor(a_key, inputs, config.r) * 6**0.5,
        "frozen_b": uniform_factor(b_key, config.r, outputs) * 6**0.5,
    }
    scales = {
        module: {"rank_scale": jnp.full(config.r, D_START, float), "output_scale": jnp.zeros(shape[1])}
        for module, shape in shapes.items()
    }
    return {"projections": frozen, "scales": scales}


def emit(weights: Weights, adapter: Tree, config: AdapterConfig) -> dict[str, LowRankKernel]:
    frozen, kernels = jax.lax.stop_gradient(adapter["projections"]), {}
    for module, leaves in adapter["scales"].items():
        outputs = len(leaves["output_scale"])
        inputs = weights[f"{module}/kernel"].size // outputs
        b = leaves["rank_scale"][:, None] * frozen["frozen_b"][:, :outputs] * leaves["output_scale"]
        kernels[f"{module}/kernel"] = LowRankKernel(None, frozen["frozen_a"][:inputs], b, dropout=config.dropout or 0.0)
    return kernels

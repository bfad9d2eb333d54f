"""What each adapted kernel looks like at one moment of training."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.adapters import magnitude, transform
from doran_jax.adapters.norm import column_norms, squared_column_norms
from doran_jax.config import AdapterConfig
from doran_jax.mesh import replicate
from doran_jax.structs import LowRankKernel
from doran_jax.trees import Tree, by_path, parent

RECORDS = 50
LEAST_INTERVAL = 10


def is_recorded(step: int, steps: int) -> bool:
    return step % max(steps // RECORDS, LEAST_INTERVAL) == 0 or step == steps


def layer_statistics(base: Tree, adapter: Tree, config: AdapterConfig) -> dict[str, dict[str, float]]:
    """For each low-rank kernel: its column norms, and its tau and gains if the method has them."""
    weights = by_path(base)
    measured = {
        parent(path): _measure(replace(kernel, w=weights[path]), adapter.get("kernels", {}).get(parent(path), {}))
        for path, kernel in transform.emit(weights, adapter, config).items()
        if isinstance(kernel, LowRankKernel)
    }
    return jax.tree.map(float, measured)


@jax.jit
def _measure(kernel: LowRankKernel, leaves: Tree) -> dict[str, Array]:
    norms = column_norms(kernel.w, squared_column_norms(kernel.w), kernel.a, kernel.b)
    measured = {"least_norm": norms.min(), "mean_norm": norms.mean()}
    if kernel.gain is not None:
        measured |= {"least_gain": kernel.gain.min(), "mean_gain": kernel.gain.mean(), "most_gain": kernel.gain.max()}
        measured["tau"] = jnp.asarray(magnitude.tau_of(leaves))
    return replicate(measured)

"""The weight decomposition of DoRA and DoRAN: `W = (W0 + a b) * m / (n + tau)`, the paper's section 3.1."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.adapters.norm import column_norms, safe_sqrt, squared_column_norms
from doran_jax.config import AdapterConfig


def init(w: Float[Array, "inputs outputs"], config: AdapterConfig) -> dict[str, Array]:
    """Starts `m` at `n + tau`, so that the gain is 1 and step 0 is the pretrained model."""
    squares = squared_column_norms(w)
    norms = safe_sqrt(squares)
    leaves = {"frozen_squared_norms": squares}
    if config.method != "dora" and config.tau != "none":
        tau = config.tau_init * jnp.maximum(norms.mean(), 1e-6)
        leaves["log_tau" if config.tau == "learned" else "frozen_log_tau"] = jnp.log(tau)
    return leaves | {"m": norms + tau_of(leaves)}


def tau_of(leaves: dict[str, Array]) -> Array | float:
    if "frozen_log_tau" in leaves:
        return jnp.exp(jax.lax.stop_gradient(leaves["frozen_log_tau"]))
    return jnp.exp(leaves["log_tau"]) if "log_tau" in leaves else 0.0


def gain(w: Array, a: Array, b: Array, leaves: dict[str, Array], config: AdapterConfig) -> Float[Array, " outputs"]:
    """`m / (n + tau)`. Without tau, an all-zero column has no direction to rescale and gets a gain of 1."""
    norms = column_norms(w, jax.lax.stop_gradient(leaves["frozen_squared_norms"]), a, b)
    if config.detaches_norm:
        norms = jax.lax.stop_gradient(norms)
    denominator = norms + tau_of(leaves)
    return jnp.where(denominator > 0, leaves["m"] / jnp.where(denominator > 0, denominator, 1), 1)

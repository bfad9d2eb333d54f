"""The weight decomposition of DoRA and DoRAN: `W = (W0 + a b) * m / (n + tau)`, the paper's section 3.1."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.adapters.norm import column_norms, safe_sqrt, squared_column_norms
from doran_jax.config import AdapterConfig


def init(w: Float[Array, "inputs outputs"], config: AdapterConfig) -> dict[str, Array]:
    """Starts `m` at `n + tau`, so that the gain is 1 and step 0 is the pretrained model."""
    squared_norms = squared_column_norms(w)
    learns_tau = config.method != "dora" and config.tau == "learned"
    leaves = {"log_tau": _first_log_tau(squared_norms, config)} if learns_tau else {}
    return leaves | {"m": safe_sqrt(squared_norms) + tau_of(leaves, squared_norms, config)}


def tau_of(leaves: dict[str, Array], squared_norms: Array, config: AdapterConfig) -> Array | float:
    """A fixed tau is no leaf, so that no optimizer can decay it."""
    if config.method == "dora" or config.tau == "none":
        return 0.0
    return jnp.exp(leaves["log_tau"] if config.tau == "learned" else _first_log_tau(squared_norms, config))


def gain(
    squared_norms: Array, overlap: Array, a: Array, b: Array, leaves: dict[str, Array], config: AdapterConfig
) -> Float[Array, " outputs"]:
    """`m / (n + tau)`. Without tau, an all-zero column has no direction to rescale and gets a gain of 1."""
    norms = column_norms(squared_norms, overlap, a, b)
    if config.detaches_norm:
        norms = jax.lax.stop_gradient(norms)
    denominator = norms + tau_of(leaves, squared_norms, config)
    return jnp.where(denominator > 0, leaves["m"] / jnp.where(denominator > 0, denominator, 1), 1)


def _first_log_tau(squared_norms: Array, config: AdapterConfig) -> Array:
    return jnp.log(config.tau_init * jnp.maximum(safe_sqrt(squared_norms).mean(), 1e-6))

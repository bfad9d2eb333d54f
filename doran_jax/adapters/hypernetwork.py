"""DoRAN's auxiliary networks: `A = W2A act(W1A A')` and `B = W2B act(W1B B')`, the paper's section 3.1.

The embeddings and first layers form a trunk that sibling kernels share. Each kernel has its own second layers.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.adapters.norm import exact_matmul
from doran_jax.adapters.targets import Weights, matching, matrix_shape
from doran_jax.config import AdapterConfig
from doran_jax.errors import UserError, require
from doran_jax.kan.bases import chebyshev
from doran_jax.trees import parent

EMBEDDING_SIZE = 64
KAN_DEGREES = 3


def init_trunk(key: Array, config: AdapterConfig, dtype: jnp.dtype) -> dict[str, Array]:
    heads, hidden = _sizes(config)
    embedding_key, layer_key = jax.random.split(key)
    identity, degrees = jnp.eye(config.r, dtype=dtype), (KAN_DEGREES,) if config.generator == "kan" else ()
    deviation = (2 / hidden) ** 0.5 * config.w1b_init
    return {
        "a_embedding": identity,
        "w1a": _kan_identity(identity) if degrees else identity,
        "b_embedding": jax.random.normal(embedding_key, (heads, EMBEDDING_SIZE), dtype) * EMBEDDING_SIZE**-0.5,
        "w1b": jax.random.normal(layer_key, (EMBEDDING_SIZE, *degrees, hidden), dtype) * deviation,
    }


def second_layer_shape(weights: Weights, module: str, config: AdapterConfig) -> tuple[int, int]:
    """The shape of `W2B`. The widest sibling, the query in attention, sets the size of a head.

    A kernel that cannot be cut into such heads gets as many equal blocks as divide the number of heads.
    """
    heads, hidden = _sizes(config)
    siblings = [other for other in matching(weights, config.shared) if parent(other) == parent(module)]
    widest = max(matrix_shape(weights, other, config)[1] for other in siblings)
    outputs = matrix_shape(weights, module, config)[1]
    require(widest % heads == 0, f"--adapter.heads {heads} does not divide the {widest} outputs at {module}.")
    has_such_heads = outputs % (widest // heads) == 0 and widest % outputs == 0
    return hidden, config.r * (widest // heads if has_such_heads else outputs // math.gcd(outputs, heads))


def emit_a(trunk: dict[str, Array], w2a: Float[Array, "inputs rank"]) -> Float[Array, "inputs rank"]:
    return exact_matmul(w2a, _hidden(trunk["a_embedding"].T, trunk["w1a"].T).T)


def emit_b(trunk: dict[str, Array], w2b: Float[Array, "hidden block"], outputs: int) -> Float[Array, "rank outputs"]:
    """One `[rank, head_size]` block per head. A grouped value head takes the mean code of its query heads."""
    rank = len(trunk["w1a"])
    heads = outputs * rank // w2b.shape[1]
    codes = _hidden(trunk["b_embedding"], trunk["w1b"])
    blocks = exact_matmul(codes.reshape(heads, -1, codes.shape[1]).mean(1), w2b)
    return blocks.reshape(heads, rank, -1).swapaxes(0, 1).reshape(rank, outputs)


def _hidden(x: Float[Array, "rows inputs"], w: Float[Array, "inputs *degrees outputs"]) -> Float[Array, "rows outputs"]:
    """`act(x w)`, or if `w` has an axis of degrees, the KAN layer `sum_p sum_k w_pk T_k(tanh(x_p))`.

    That has no constant term, as the other has no bias. It scales rows of norm 1 to entries of size 1, and back.
    """
    if w.ndim == 2:
        return jax.nn.leaky_relu(exact_matmul(x, w))
    features = chebyshev(jnp.tanh(x * len(w) ** 0.5), KAN_DEGREES + 1)[..., 1:].reshape(len(x), -1)
    return exact_matmul(features, w.reshape(-1, w.shape[-1])) / features.shape[1] ** 0.5


def _kan_identity(identity: Float[Array, "rank rank"]) -> Float[Array, "rank degrees rank"]:
    """Only the first degree, so that `a` starts as nearly `W2A`, as it does without a KAN."""
    return identity[:, None] * (jnp.arange(KAN_DEGREES) == 0)[:, None] * (len(identity) * KAN_DEGREES) ** 0.5


def _sizes(config: AdapterConfig) -> tuple[int, int]:
    if config.heads is None:
        raise UserError("doran needs AdapterConfig.heads: the attention heads, or 1 for a layer that has none.")
    return config.heads, config.hidden_width

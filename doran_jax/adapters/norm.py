"""Column norms of `W0 + a b` from the factors, with no `[inputs, outputs]` temporary."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

exact_matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def at_least_float32(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@jax.jit
def squared_column_norms(w: Float[Array, "inputs outputs"]) -> Float[Array, " outputs"]:
    return jnp.square(at_least_float32(w)).sum(0)


def column_norms(
    w: Float[Array, "inputs outputs"],
    w_squared_norms: Float[Array, " outputs"],
    a: Float[Array, "inputs rank"],
    b: Float[Array, "rank outputs"],
) -> Float[Array, " outputs"]:
    """`n^2 = colsum(W0^2) + 2 colsum((a^T W0) * b) + colsum(((a^T a) b) * b)`."""
    overlap = _times_bfloat16(a.T, w) if w.dtype == jnp.bfloat16 else exact_matmul(a.T, w)
    return safe_sqrt(w_squared_norms + ((2 * overlap + exact_matmul(exact_matmul(a.T, a), b)) * b).sum(0))


def safe_sqrt(squares: Array) -> Array:
    """Zero, with a zero gradient, where the plain root's derivative would overflow."""
    nonzero = squares > 1e-24
    return jnp.where(nonzero, jnp.sqrt(jnp.where(nonzero, squares, 1)), 0)


@jax.custom_vjp
def _times_bfloat16(x: Array, w: Array) -> Array:
    """`x @ w` to float32 accuracy without a float32 copy of `w`: three bfloat16 pieces hold all the bits of `x`."""
    high = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    middle = jax.lax.reduce_precision(x - high, exponent_bits=8, mantissa_bits=7)
    pieces = jnp.concatenate([high, middle, x - high - middle]).astype(w.dtype)
    return sum(jnp.split(exact_matmul(pieces, w, preferred_element_type=x.dtype), 3), start=jnp.zeros((), x.dtype))


_times_bfloat16.defvjp(lambda x, w: (_times_bfloat16(x, w), w), lambda w, g: (_times_bfloat16(g, w.T), None))

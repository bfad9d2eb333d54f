"""Column norms of `W0 + a b` from the factors, with no `[inputs, outputs]` temporary."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.ops.quantized import Weight, dequantize, operands
from doran_jax.trees import is_quantized

exact_matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def at_least_float32(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@jax.jit
def squared_column_norms(w: Weight) -> Float[Array, " outputs"]:
    return jnp.square(at_least_float32(dequantize(w))).sum(0)


def column_norms(
    w: Weight,
    w_squared_norms: Float[Array, " outputs"],
    a: Float[Array, "inputs rank"],
    b: Float[Array, "rank outputs"],
) -> Float[Array, " outputs"]:
    """`n^2 = colsum(W0^2) + 2 colsum((a^T W0) * b) + colsum(((a^T a) b) * b)`."""
    is_narrow = is_quantized(w) or w.dtype == jnp.bfloat16
    overlap = _times_narrow(a.T, w) if is_narrow else exact_matmul(a.T, w)  # type: ignore[arg-type]
    return safe_sqrt(w_squared_norms + ((2 * overlap + exact_matmul(exact_matmul(a.T, a), b)) * b).sum(0))


def safe_sqrt(squares: Array) -> Array:
    """Zero, with a zero gradient, where the plain root's derivative would overflow."""
    nonzero = squares > 1e-24
    return jnp.where(nonzero, jnp.sqrt(jnp.where(nonzero, squares, 1)), 0)


@jax.custom_vjp
def _times_narrow(x: Array, w: Weight) -> Array:
    """`x @ w`, which keeps `w` for the backward pass only as it is stored."""
    return _exact_product(*operands(x, w))


def _exact_product(x: Array, w: Array) -> Array:
    """`x @ w` to float32 accuracy without a float32 copy of `w`: three bfloat16 pieces hold all the bits of `x`."""
    if w.dtype != jnp.bfloat16:
        return exact_matmul(x, w)
    high = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    middle = jax.lax.reduce_precision(x - high, exponent_bits=8, mantissa_bits=7)
    pieces = jnp.concatenate([high, middle, x - high - middle]).astype(w.dtype)
    return sum(jnp.split(exact_matmul(pieces, w, preferred_element_type=x.dtype), 3), start=jnp.zeros((), x.dtype))


def _backward(w: Weight, grad: Array) -> tuple[Array, None]:
    grad, matrix = operands(grad, w)
    return _exact_product(grad, matrix.T), None


_times_narrow.defvjp(lambda x, w: (_times_narrow(x, w), w), _backward)

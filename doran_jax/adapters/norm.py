"""Column norms of `W0 + a b` from the factors, with no `[inputs, outputs]` temporary."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.ops.backend import wide
from doran_jax.ops.quantized import Weight, dequantize, operands
from doran_jax.structs import LowRankKernel
from doran_jax.trees import is_quantized

exact_matmul = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def at_least_float32(x: Array) -> Array:
    return x.astype(wide(x.dtype))


@jax.jit
def squared_column_norms(w: Weight) -> Float[Array, " outputs"]:
    return jnp.square(at_least_float32(dequantize(w))).sum(0)


def overlaps_of(a: Float[Array, "kernels inputs rank"], ws: Sequence[Weight]) -> Float[Array, "kernels rank outputs"]:
    """Each kernel's `a^T W0`, the only part of the norm that reads the frozen weights."""
    if all(is_quantized(w) or w.dtype == jnp.bfloat16 for w in ws):
        return _times_narrow(a.mT, ws)
    return _exact_products(a.mT, ws)


def overlap_of(a: Float[Array, "inputs rank"], w: Weight) -> Float[Array, "rank outputs"]:
    return overlaps_of(a[None], [w])[0]


def column_norms(
    w_squared_norms: Float[Array, " outputs"],
    overlap: Float[Array, "rank outputs"],
    a: Float[Array, "inputs rank"],
    b: Float[Array, "rank outputs"],
) -> Float[Array, " outputs"]:
    """`n^2 = colsum(W0^2) + 2 colsum((a^T W0) * b) + colsum(((a^T a) b) * b)`."""
    return safe_sqrt(w_squared_norms + ((2 * overlap + exact_matmul(exact_matmul(a.T, a), b)) * b).sum(0))


def norms_of(kernel: LowRankKernel) -> Float[Array, " outputs"]:
    return column_norms(squared_column_norms(kernel.w), overlap_of(kernel.a, kernel.w), kernel.a, kernel.b)


def safe_sqrt(squares: Array) -> Array:
    """Zero, with a zero gradient, where the plain root's derivative would overflow."""
    nonzero = squares > 1e-24
    return jnp.where(nonzero, jnp.sqrt(jnp.where(nonzero, squares, 1)), 0)


def _exact_products(x: Float[Array, "kernels rank n"], ws: Sequence[Weight], transposed: bool = False) -> Array:
    """Each `x @ w` to float32 accuracy without a float32 copy of `w`: three bfloat16 pieces hold all bits of `x`."""
    in_pieces = all(w.dtype == jnp.bfloat16 for w in ws)
    rows = jnp.unstack(_bfloat16_pieces(x) if in_pieces else x)
    pairs = (operands(row, w) for row, w in zip(rows, ws, strict=True))
    products = jnp.stack(
        [exact_matmul(row, w.T if transposed else w, preferred_element_type=x.dtype) for row, w in pairs]
    )
    return products.reshape(len(x), -1, x.shape[1], products.shape[2]).sum(1)


def _bfloat16_pieces(x: Float[Array, "kernels rank n"]) -> Float[Array, "kernels 3*rank n"]:
    high = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    middle = jax.lax.reduce_precision(x - high, exponent_bits=8, mantissa_bits=7)
    return jnp.concatenate([high, middle, x - high - middle], axis=1).astype(jnp.bfloat16)


@jax.custom_vjp
def _times_narrow(x: Array, ws: Sequence[Weight]) -> Array:
    """Keeps each `w` for the backward pass only as it is stored."""
    return _exact_products(x, ws)


_times_narrow.defvjp(
    lambda x, ws: (_times_narrow(x, ws), ws), lambda ws, grad: (_exact_products(grad, ws, transposed=True), None)
)

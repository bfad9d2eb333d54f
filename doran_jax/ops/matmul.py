"""Matrix products with narrow operands and a wide result, forwards and backwards.

XLA's CPU back end reaches its bfloat16 peak only for bfloat16 x bfloat16 -> float32. Ordinary autodiff would hand the
backward product a float32 operand and halve its speed.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float

from doran_jax.mesh import axis_size


def wide(dtype: Any) -> jnp.dtype:
    """The type in which products of `dtype` are accumulated."""
    return jnp.promote_types(dtype, jnp.float32)


def rounded(x: Array, dtype: Any) -> Array:
    """`x` in its own type, with the precision of `dtype`. XLA would remove a cast there and back."""
    info = jnp.finfo(dtype)
    return jax.lax.reduce_precision(x, info.nexp, info.nmant)


def contract(spec: str, x: Array, y: Array, dtype: Any) -> Array:
    """`einsum` on operands of `dtype`. Without HIGHEST, a GPU or TPU would round float32 operands."""
    precision = jax.lax.Precision.HIGHEST if wide(dtype) == dtype else None
    return jnp.einsum(spec, x.astype(dtype), y.astype(dtype), precision=precision, preferred_element_type=wide(dtype))


def product(x: Array, w: Array, dtype: Any, transposed: bool = False) -> Array:
    """`x @ w`, or `x @ w.T`, as one plain matrix product. Given more axes, XLA makes a transposed copy of `w`."""
    if axis_size("fsdp") > 1:
        # Ties the gathering of `w` to this use. It would otherwise be done once, for all layers, and kept.
        x, w = jax.lax.optimization_barrier((x, w))
    tokens = x.reshape(-1, x.shape[-1])
    flat = contract("ti,oi->to" if transposed else "ti,io->to", _at_least_two(tokens), w, dtype)
    return flat[: len(tokens)].reshape(*x.shape[:-1], -1)


def _at_least_two(tokens: Array) -> Array:
    """For a single token, XLA's CPU back end would keep a float32 copy of every weight."""
    return jnp.pad(tokens, ((0, 1), (0, 0))) if len(tokens) == 1 else tokens


def sum_over_tokens(
    x: Float[Array, "*batch tokens m"], y: Float[Array, "*batch tokens n"], dtype: Any
) -> Float[Array, "*batch m n"]:
    """`x^T y`. The CPU's fast kernel takes no transposed left operand, so there the narrower one is really moved."""
    if x.shape[-1] > y.shape[-1]:
        return sum_over_tokens(y, x, dtype).mT

    def fused(left: Array, right: Array) -> Array:
        return contract("...mt,...tn->...mn", left, right, dtype)

    def moved(left: Array, right: Array) -> Array:
        row_major = with_layout_constraint(left, Layout(tuple(range(left.ndim))))
        return jax.lax.optimization_barrier(fused(row_major, right))

    return jax.lax.platform_dependent(x.astype(dtype).mT, y.astype(dtype), cpu=moved, default=fused)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: Float[Array, "... inputs"], w: Float[Array, "inputs outputs"], dtype: Any) -> Float[Array, "... outputs"]:
    """`x @ w`. For a frozen `w`, the backward pass neither keeps `x` nor forms a weight gradient."""
    return product(x, w, dtype)


def _forward(x: Any, w: Any, dtype: Any) -> tuple[Array, Any]:
    return matmul(x.value, w.value, dtype), (x.value.astype(dtype) if w.perturbed else None, w.value)


def _backward(dtype: Any, saved: Any, g: Array) -> tuple[Array, Array | None]:
    x, w = saved
    dx = product(g, w, dtype, transposed=True)
    if x is None:
        return dx, None
    return dx, sum_over_tokens(x.reshape(-1, w.shape[0]), g.reshape(-1, w.shape[1]), dtype).astype(w.dtype)


matmul.defvjp(_forward, _backward, symbolic_zeros=True)

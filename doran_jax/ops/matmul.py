"""Matrix products with narrow operands, forwards and backwards.

Ordinary autodiff would hand the backward product a float32 operand, which halves a CPU's speed and a GPU's.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jaxtyping import Array, Float

from doran_jax.mesh import axis_size, replicate, share_rows_over_fsdp
from doran_jax.ops import backend, workarounds
from doran_jax.ops.backend import wide
from doran_jax.ops.quantized import Weight, operands
from doran_jax.structs import QuantizedKernel


def rounded(x: Array, dtype: Any) -> Array:
    """`x` in its own type, with the precision of `dtype`. XLA would remove a cast there and back."""
    info = jnp.finfo(dtype)
    return jax.lax.reduce_precision(x, info.nexp, info.nmant)


def stored_as(arrays: Any, dtype: Any) -> Any:
    """Casts what the backward pass will read. A GPU would otherwise keep the wider arrays that it was made from."""
    arrays = jax.tree.map(lambda x: x.astype(dtype), arrays)
    return jax.lax.optimization_barrier(arrays) if backend.current().narrow_activations else arrays


def contract(spec: str, x: Array, y: Array, dtype: Any, result: Any = None) -> Array:
    """`einsum` on operands of `dtype`, by default with a wide result. Without HIGHEST, a GPU or TPU rounds float32."""
    precision = jax.lax.Precision.HIGHEST if wide(dtype) == dtype else None
    result = wide(dtype) if result is None else result
    accumulated = jnp.promote_types(dtype, result)
    out = jnp.einsum(spec, x.astype(dtype), y.astype(dtype), precision=precision, preferred_element_type=accumulated)
    return out.astype(result)


def product(x: Array, w: Weight, dtype: Any, result: Any = None, transposed: bool = False) -> Array:
    """`x @ w`, or `x @ w.T`, as one plain matrix product. Given more axes, XLA makes a transposed copy of `w`."""

    def multiply(tokens: Array, w: Weight) -> Array:
        spec = "ti,oi->to" if transposed else "ti,io->to"
        left, right = operands(workarounds.at_least_two(tokens).astype(dtype), w)
        left, right = workarounds.widened(left, right.astype(dtype))
        return contract(spec, left, right, left.dtype, result)[: len(tokens)]

    tokens = x.reshape(-1, x.shape[-1])
    if axis_size("fsdp") == 1:
        flat = multiply(tokens, w)
    elif len(tokens) // axis_size("data") * sum(w.shape) < w.size:
        # Few tokens, as in decoding: they travel, and the weight stays where it is.
        flat = share_rows_over_fsdp(multiply(share_rows_over_fsdp(tokens), w))
    else:
        # Ties the gathering of `w` to this use. It would otherwise be done once, for all layers, and kept.
        tokens, w = jax.lax.optimization_barrier((tokens, w))
        # A quantized weight travels as its codes. Left alone, XLA would gather it once it is dequantized.
        flat = multiply(tokens, replicate(w) if isinstance(w, QuantizedKernel) and axis_size("tensor") == 1 else w)
    return flat.reshape(*x.shape[:-1], -1)


def sum_over_tokens(
    x: Float[Array, "*batch tokens m"], y: Float[Array, "*batch tokens n"], dtype: Any, result: Any = None
) -> Float[Array, "*batch m n"]:
    """`x^T y`, with the narrower operand as the transposed one."""
    if x.shape[-1] > y.shape[-1]:
        return sum_over_tokens(y, x, dtype, result).mT
    multiply = functools.partial(contract, "...mt,...tn->...mn", dtype=dtype, result=result)
    return workarounds.with_row_major_left(multiply, x.astype(dtype).mT, y.astype(dtype))


def matmul(x: Float[Array, "... inputs"], w: Weight, dtype: Any, result: Any = None) -> Float[Array, "... outputs"]:
    """`x @ w` on operands of `dtype`, by default with a result of `x`'s own type.

    For a frozen `w`, the backward pass neither keeps `x` nor forms a weight gradient.
    """
    return _matmul(x, w, dtype, x.dtype, x.dtype if result is None else result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def _matmul(x: Array, w: Weight, dtype: Any, x_type: Any, result: Any) -> Array:
    return product(x, w, dtype, result)


def _forward(x: Any, w: Any, dtype: Any, x_type: Any, result: Any) -> tuple[Array, Any]:
    is_trained = getattr(w, "perturbed", False)  # A quantized kernel never is.
    x, w = custom_vjp_primal_tree_values((x, w))
    return product(x, w, dtype, result), (x.astype(dtype) if is_trained else None, w)


def _backward(dtype: Any, x_type: Any, result: Any, saved: Any, grad: Array) -> tuple[Array, Array | None]:
    x, w = saved
    x_grad = product(grad, w, dtype, x_type, transposed=True)
    if x is None:
        return x_grad, None
    return x_grad, sum_over_tokens(x.reshape(-1, w.shape[0]), grad.reshape(-1, w.shape[1]), dtype).astype(w.dtype)


_matmul.defvjp(_forward, _backward, symbolic_zeros=True)

"""Dropout and the gain, written so that each fuses into its neighbours and keeps little for the backward pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.ops.backend import wide
from doran_jax.ops.matmul import stored_as

LEAST_GAIN = 2.0**-60
"""Stands for a gain of zero, from whose product no gradient could be recovered."""


def dropout(x: Array, rate: float, seed: Array) -> Array:
    """Draws the mask from a seeded integer hash of each index, which fuses as Threefry does not."""
    first, second = seed
    bits = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape) + first
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) + second
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x9E3779B1)
    scaled = (x.astype(wide(x.dtype)) * (1 / (1 - rate))).astype(x.dtype)
    return jnp.where(bits >= jnp.uint32(rate * (2**32 - 1)), scaled, 0)


def times_gain(y: Float[Array, "... outputs"], gain: Float[Array, " outputs"], result: Any) -> Array:
    """`y * gain`, rounded once to `result`."""
    return y * gain if y.dtype == result else _narrowed_product(y, gain, result)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _narrowed_product(y: Array, gain: Array, result: Any) -> Array:
    """The gain's gradient is taken from the narrow result, so the wide `y` is not kept."""
    return (y * gain).astype(result)


def _forward(y: Array, gain: Array, result: Any) -> tuple[Array, Any]:
    gain = jnp.where(gain == 0, LEAST_GAIN, gain)
    out = stored_as(y * gain, result)
    return out, (out, gain)


def _backward(result: Any, saved: Any, grad: Array) -> tuple[Array, Array]:
    out, gain = saved
    grad = grad.astype(wide(result))
    return grad * gain, ((grad * out).sum(range(out.ndim - 1)) / gain).astype(gain.dtype)


_narrowed_product.defvjp(_forward, _backward)

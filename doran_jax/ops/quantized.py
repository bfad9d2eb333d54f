"""Frozen kernels in 4 or 8 bits, with the same values as bitsandbytes gives them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from doran_jax.errors import require
from doran_jax.ops import workarounds
from doran_jax.structs import QuantizedKernel

BLOCK = 64
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
"""Quantiles of a normal distribution, from appendix E of QLoRA (Dettmers et al., 2023)."""
TINY = 2.0**-126
"""Stands for the largest magnitude among zeros."""

Weight = Float[Array, "inputs outputs"] | QuantizedKernel


def quantize(w: Float[Array, "inputs outputs"], kind: str, dtype: Any) -> QuantizedKernel:
    """`int8` has one scale for each output. `nf4` has one for each 64 weights, counted output by output."""
    if kind == "int8":
        w = w.astype(jnp.float16)  # As bitsandbytes does.
        scales = jnp.abs(w).max(0, keepdims=True).astype(jnp.float32)
        steps = jax.lax.optimization_barrier(1 / jnp.where(scales > 0, scales, 1)) * 127
        return QuantizedKernel(jnp.round(w * steps).astype(jnp.int8), scales, None, jnp.dtype(dtype))
    require(len(w) % 2 == 0, f"A kernel with an odd number of inputs, {len(w)}, cannot be stored in 4 bits.")
    magnitudes = jnp.pad(jnp.abs(w).T.ravel(), (0, -w.size % BLOCK))
    scales = scales_by_group(magnitudes.reshape(-1, BLOCK).max(1).astype(jnp.float32), w.shape, BLOCK)
    scaled = w * _for_each_input(1 / jnp.maximum(scales, TINY), len(w))
    codebook = np.array(NF4, np.float32)
    codes = jnp.zeros(w.shape, jnp.uint8)
    for midpoint in (codebook[:-1] + codebook[1:]) / 2:
        codes += scaled > midpoint
    return QuantizedKernel(codes[::2] << 4 | codes[1::2], scales, NF4, jnp.dtype(dtype))


def scales_by_group(block_scales: Any, shape: tuple[int, ...], block: int) -> Any:
    """Where blocks run on from one output into the next, they are cut into smaller groups that do not."""
    inputs, outputs = shape
    group = math.gcd(inputs, block)
    return block_scales.repeat(block // group)[: inputs * outputs // group].reshape(outputs, -1).T


def operands(x: Array, w: Weight) -> tuple[Array, Float[Array, "inputs outputs"]]:
    """The two sides of a product, with `w` dequantized no sooner than `x` exists.

    XLA would otherwise dequantize once for both passes, or before a loop, and so keep a 16-bit copy of the model.
    """
    if not isinstance(w, QuantizedKernel):
        return x, w
    x, codes, scales = jax.lax.optimization_barrier((x, w.codes, w.scales))
    return x, dequantize(QuantizedKernel(workarounds.after(x, codes), scales, w.codebook, w.dtype))


def dequantize(w: Weight) -> Float[Array, "inputs outputs"]:
    """An array stays as it is."""
    if not isinstance(w, QuantizedKernel):
        return w
    if w.codebook is None:
        values = w.codes * w.scales * (1 / 127)
    else:
        nibbles = w.codes[:, None].astype(jnp.int32) >> np.array([[4], [0]], np.int32)
        values = _look_up(w.codebook, nibbles.reshape(w.shape)) * _for_each_input(w.scales, w.shape[0])
    if w.dtype == jnp.bfloat16:  # XLA would drop this rounding before a float32 product.
        values = jax.lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    return values.astype(w.dtype)


def _for_each_input(scales: Float[Array, "groups outputs"], inputs: int) -> Float[Array, "inputs outputs"]:
    return jnp.repeat(scales, inputs // len(scales), axis=0)


def _look_up(codebook: tuple[float, ...], codes: Int[Array, "*shape"]) -> Any:
    """By halving on the codes' low bits. Unlike a gather, that fuses and vectorises on every device."""
    half = len(codebook) // 2
    if not half:
        return np.float32(codebook[0])
    return jnp.where(codes & half, _look_up(codebook[half:], codes), _look_up(codebook[:half], codes))

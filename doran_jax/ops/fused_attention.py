"""Fused attention for GPUs and TPUs, with the arguments of `attention.portable`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.errors import require
from doran_jax.ops.backend import wide
from doran_jax.ops.mask import Mask, TreeMask

SPLASH_BLOCK = 128


def cudnn(
    q: Array, k: Array, v: Array, mask: Mask, dtype: Any, implementation: Literal["cudnn", "xla"] = "cudnn"
) -> Array:
    """cuDNN takes the mask as a dense bias, and lengths that are even. It skips only what `is_causal` hides."""
    require(dtype == "bfloat16" or implementation == "xla", "--compute.attention cudnn needs --dtype bfloat16.")
    is_causal = isinstance(mask, TreeMask) and q.shape[1] == k.shape[2]
    padded_q, k, v, dense = _padded(q.swapaxes(1, 2), k, v, mask, multiple=2)
    query, key, value = (x.swapaxes(1, 2).astype(dtype) for x in (padded_q, k, v))
    out = jax.nn.dot_product_attention(
        query, key, value, mask=dense[:, None], is_causal=is_causal, implementation=implementation
    )
    return out[:, : q.shape[1]].astype(q.dtype)


def splash(q: Array, k: Array, v: Array, mask: Mask, dtype: Any, interpret: bool = False) -> Array:
    """Splash attention skips the blocks that a row's mask hides. It takes one row at a time."""
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernel

    def one_row(q: Array, k: Array, v: Array, dense: Array) -> Array:
        attention = kernel.make_splash_mha(dense[None], head_shards=1, q_seq_shards=1, interpret=interpret)
        # JAX 0.10 turns this flag into an array and then branches on it, which fails under jit.
        attention.fwd_mask_info = attention.fwd_mask_info._replace(is_dynamic_mask=True)
        return attention(q.astype(dtype), k.astype(dtype), v.astype(dtype))

    scaled = q.swapaxes(1, 2).astype(wide(q.dtype)) * q.shape[-1] ** -0.5
    out = jax.lax.map(lambda row: one_row(*row), _padded(scaled, k, v, mask, SPLASH_BLOCK))
    return out.swapaxes(1, 2)[:, : q.shape[1]].astype(q.dtype)


def _padded(q: Array, k: Array, v: Array, mask: Mask, multiple: int) -> tuple[Array, Array, Array, Array]:
    """For `[rows, heads, tokens, size]` operands. Added keys are hidden; added queries see all, to stay finite."""
    more_queries, more_keys = -q.shape[2] % multiple, -k.shape[2] % multiple
    if mask is None:
        mask = jnp.ones((len(q), q.shape[2], k.shape[2]), bool)
    dense = jnp.pad(mask.dense() if isinstance(mask, TreeMask) else mask, ((0, 0), (0, 0), (0, more_keys)))
    dense = jnp.pad(dense, ((0, 0), (0, more_queries), (0, 0)), constant_values=True)

    def pad(x: Array, more: int) -> Array:
        return jnp.pad(x, ((0, 0), (0, 0), (0, more), (0, 0)))

    return pad(q, more_queries), pad(k, more_keys), pad(v, more_keys), dense

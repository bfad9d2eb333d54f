"""Fused attention for GPUs and TPUs, with the arguments of `attention.portable`."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.errors import require

SPLASH_BLOCK = 128


def cudnn(
    q: Array,
    k: Array,
    v: Array,
    visible: Array | None,
    dtype: str,
    causal: bool,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Array:
    """cuDNN takes the mask as a dense bias, and lengths that are even."""
    require(dtype == "bfloat16" or implementation == "xla", "--compute.attention cudnn needs --dtype bfloat16.")
    padded_q, k, v, mask = _padded(q.swapaxes(1, 2), k, v, visible, multiple=2)
    query, key, value = (x.swapaxes(1, 2).astype(dtype) for x in (padded_q, k, v))
    out = jax.nn.dot_product_attention(query, key, value, mask=mask[:, None], implementation=implementation)
    return out[:, : q.shape[1]].astype(q.dtype)


def splash(
    q: Array, k: Array, v: Array, visible: Array | None, dtype: str, causal: bool, interpret: bool = False
) -> Array:
    """Splash attention skips the blocks that a row's mask hides. It takes one row at a time."""
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as kernel

    def one_row(q: Array, k: Array, v: Array, mask: Array) -> Array:
        heads = jnp.broadcast_to(mask, (len(q), *mask.shape))
        attention = kernel.make_splash_mha(heads, head_shards=1, q_seq_shards=1, interpret=interpret)
        # JAX 0.10 turns this flag into an array and then branches on it, which fails under jit.
        attention.fwd_mask_info = attention.fwd_mask_info._replace(is_dynamic_mask=True)
        return attention(q.astype(dtype), k.astype(dtype), v.astype(dtype))

    operands = _padded(q.swapaxes(1, 2) * q.shape[-1] ** -0.5, k, v, visible, SPLASH_BLOCK)
    out = jax.lax.map(lambda row: one_row(*row), operands)
    return out.swapaxes(1, 2)[:, : q.shape[1]].astype(q.dtype)


def _padded(q: Array, k: Array, v: Array, visible: Array | None, multiple: int) -> tuple[Array, Array, Array, Array]:
    """For `[rows, heads, tokens, size]` operands. Added keys are hidden; added queries see all, to stay finite."""
    more_queries, more_keys = -q.shape[2] % multiple, -k.shape[2] % multiple
    mask = jnp.ones((len(q), q.shape[2], k.shape[2]), bool) if visible is None else visible
    mask = jnp.pad(mask, ((0, 0), (0, 0), (0, more_keys)))
    mask = jnp.pad(mask, ((0, 0), (0, more_queries), (0, 0)), constant_values=True)

    def pad(x: Array, more: int) -> Array:
        return jnp.pad(x, ((0, 0), (0, 0), (0, more), (0, 0)))

    return pad(q, more_queries), pad(k, more_keys), pad(v, more_keys), mask

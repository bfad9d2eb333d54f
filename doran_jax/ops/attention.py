"""Attention under an arbitrary mask, behind one function."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float

from doran_jax.mesh import AXES, ROW_AXES, axis_size
from doran_jax.models.settings import Compute
from doran_jax.ops import fused_attention
from doran_jax.ops.matmul import contract, sum_over_tokens

HIDDEN_SCORE = -1e30  # Finite, so that a padding token that sees nothing gives no NaN.


def attend(
    q: Float[Array, "rows queries heads size"],
    k: Float[Array, "rows kv_heads keys size"],
    v: Float[Array, "rows kv_heads keys size"],
    visible: Bool[Array, "rows queries keys"] | None,
    compute: Compute,
    causal: bool = False,
) -> Float[Array, "rows queries heads size"]:
    """`softmax(q k^T / sqrt(size)) v` over the visible keys.

    `causal` promises that the queries are the last keys and see nothing later, so those scores are never computed.
    """
    function = {"portable": portable, "cudnn": fused_attention.cudnn, "splash": fused_attention.splash}[
        compute.attention
    ]
    return by_row_and_head(functools.partial(function, dtype=compute.dtype, causal=causal))(q, k, v, visible)


def by_row_and_head(function: Callable[..., Array]) -> Callable[..., Array]:
    """On a mesh, each device attends for its own rows and heads, with no communication."""
    if axis_size(*AXES) == 1:
        return function
    queries, keys = P(ROW_AXES, None, "tensor"), P(ROW_AXES, "tensor")
    return jax.shard_map(function, in_specs=(queries, keys, keys, P(ROW_AXES)), out_specs=queries, check_vma=False)


def portable(q: Array, k: Array, v: Array, visible: Array | None, dtype: str, causal: bool) -> Array:
    rows, queries, heads, size = q.shape
    kv_heads, keys = k.shape[1:3]
    group = heads // kv_heads
    # The heads that share a key head become extra queries of it, which makes fewer and larger products.
    q = (q * size**-0.5).reshape(rows, queries, kv_heads, group, size).swapaxes(1, 2)
    q, k, v = (x.reshape(rows * kv_heads, -1, size) for x in (q, k, v))
    bias = None if visible is None else jnp.repeat(jnp.where(visible, 0, HIDDEN_SCORE), group, axis=1)[:, None]
    edges = block_edges(queries) if causal else [(0, queries)]
    blocks = tuple((start * group, stop * group, keys - queries + stop) for start, stop in edges)
    out = _blockwise(q, k, v, bias, blocks, dtype)
    return out.reshape(rows, kv_heads, queries, group, size).swapaxes(1, 2).reshape(rows, queries, heads, size)


def block_edges(queries: int) -> list[tuple[int, int]]:
    """More blocks skip more of the upper triangle, but each is a smaller product and adds to compile time."""
    count = min(max(queries // 160, 1), 8)
    edges = [queries * block // count // 16 * 16 for block in range(count)] + [queries]
    return list(itertools.pairwise(edges))


Blocks = tuple[tuple[int, int, int], ...]
"""For each block of queries: its start, its stop, and how many keys it may see."""


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _blockwise(q: Array, k: Array, v: Array, bias: Array | None, blocks: Blocks, dtype: str) -> Array:
    return _forward(q, k, v, bias, blocks, dtype)[0]


def _forward(q: Array, k: Array, v: Array, bias: Array | None, blocks: Blocks, dtype: str) -> tuple[Array, Any]:
    q, k, v = (x.astype(dtype) for x in (q, k, v))
    outs, weights, totals = [], [], []
    for start, stop, keys in blocks:
        scores = contract("hqd,hkd->hqk", q[:, start:stop], k[:, :keys], dtype)
        if bias is not None:
            by_row = scores.reshape(len(bias), -1, stop - start, keys) + bias[:, :, start:stop, :keys]
            scores = by_row.reshape(scores.shape)
        weights.append(jnp.exp(scores - scores.max(-1, keepdims=True)).astype(dtype))
        totals.append(_row_sums(weights[-1]))
        outs.append(contract("hqk,hkd->hqd", weights[-1], v[:, :keys], dtype) / totals[-1])
    out = jnp.concatenate(outs, axis=1)
    return out, (q, k, v, out, weights, jnp.concatenate(totals, axis=1))


def _row_sums(x: Float[Array, "heads queries keys"]) -> Float[Array, "heads queries 1"]:
    """As a product with ones, which reads `x` as it is. For a reduction, a CPU would keep it in float32 as well."""
    return contract("hqk,hkd->hqd", x, jnp.ones((len(x), x.shape[2], 2), x.dtype), x.dtype)[..., :1]


def _backward(blocks: Blocks, dtype: str, saved: Any, g: Array) -> tuple[Array, Array, Array, None]:
    """Softmax's derivative with its row sum taken as `g . out`, which is one pass over the scores instead of three."""
    q, k, v, out, weights, totals = saved
    g = g / totals
    mean = (g * out).sum(-1, keepdims=True)
    dq, dk, dv = [], jnp.zeros(k.shape, g.dtype), jnp.zeros(v.shape, g.dtype)
    for (start, stop, keys), weight in zip(blocks, weights, strict=True):
        g_block, unseen = g[:, start:stop], ((0, 0), (0, k.shape[1] - keys), (0, 0))
        d_scores = weight * (contract("hqd,hkd->hqk", g_block, v[:, :keys], dtype) - mean[:, start:stop])
        dq.append(contract("hqk,hkd->hqd", d_scores, k[:, :keys], dtype))
        dk += jnp.pad(sum_over_tokens(d_scores, q[:, start:stop], dtype), unseen)
        dv += jnp.pad(sum_over_tokens(weight, g_block, dtype), unseen)
    return jnp.concatenate(dq, axis=1), dk, dv, None


_blockwise.defvjp(_forward, _backward)

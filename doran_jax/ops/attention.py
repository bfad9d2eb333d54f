"""Attention behind one function, and its portable kernel, whose memory is linear in the row."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from doran_jax.mesh import AXES, ROW_AXES, axis_size
from doran_jax.ops import backend, fused_attention, workarounds
from doran_jax.ops.mask import Mask, TreeMask
from doran_jax.ops.matmul import contract, stored_as, sum_over_tokens

MASKED_SCORE = -1e30  # Finite, so that a padding token that sees nothing gives no NaN.
BLOCK_SCORES = 2**20
"""The most scores of one head in a block, unless that would leave it fewer than `LEAST_BLOCK` queries."""
LEAST_BLOCK = 128


def attend(
    q: Float[Array, "rows queries heads size"],
    k: Float[Array, "rows kv_heads keys size"],
    v: Float[Array, "rows kv_heads keys size"],
    mask: Mask,
    dtype: Any,
    kernel: str | None = None,
) -> Float[Array, "rows queries heads size"]:
    """`softmax(q k^T / sqrt(size)) v` over the keys that `mask` allows, with products in `dtype`."""
    function = functools.partial(KERNELS[kernel] if kernel and q.shape[1] > 1 else portable, dtype=dtype)
    if axis_size(*AXES) == 1:
        return function(q, k, v, mask)
    # Each device attends for its own rows and heads, with no communication.
    queries, keys = P(ROW_AXES, None, "tensor"), P(ROW_AXES, "tensor")
    in_specs = queries, keys, keys, P(ROW_AXES)
    return jax.shard_map(function, in_specs=in_specs, out_specs=queries, check_vma=False)(q, k, v, mask)


def portable(q: Array, k: Array, v: Array, mask: Mask, dtype: Any) -> Array:
    rows, queries, heads, size = q.shape
    kv_heads, keys = k.shape[1:3]
    group = heads // kv_heads
    scaled = (q.astype(backend.wide(q.dtype)) * size**-0.5).astype(q.dtype)
    # The heads that share a key head become extra queries of it, which makes fewer and larger products.
    grouped = scaled.reshape(rows, queries, kv_heads, group, size).swapaxes(1, 2)
    grouped, k, v = (x.reshape(rows * kv_heads, -1, size) for x in (grouped, k, v))
    spec = _Spec(bands(queries, keys, causal=isinstance(mask, TreeMask)), group, dtype, stores_weights(keys))
    out = _blockwise(grouped, k, v, mask, spec)
    return out.reshape(rows, kv_heads, queries, group, size).swapaxes(1, 2).reshape(q.shape)


KERNELS: dict[str, Callable[..., Array]] = {
    "portable": portable,
    "cudnn": fused_attention.cudnn,
    "splash": fused_attention.splash,
}


class Band(NamedTuple):
    """A stretch of queries that are all scored against the first `keys` keys, `block` of them at a time."""

    start: int
    stop: int
    block: int
    keys: int


def bands(queries: int, keys: int, causal: bool) -> tuple[Band, ...]:
    """More bands skip more of the upper triangle, but each has smaller products and adds to compile time."""
    block = max(BLOCK_SCORES // keys // LEAST_BLOCK, 1) * LEAST_BLOCK
    count = min(max(queries // backend.current().attention_band, 1), 8) if causal else 1
    if queries <= count * block:
        edges = [queries * index // count // 16 * 16 for index in range(count)] + [queries]
        block = queries
    else:  # Each band is a loop over whole blocks, and what is left over is a band of its own.
        count = min(count, 4)
        edges = sorted({queries // block * index // count * block for index in range(count + 1)} | {queries})
    return tuple(
        Band(start, stop, min(block, stop - start), keys - queries + stop if causal else keys)
        for start, stop in itertools.pairwise(edges)
    )


def stores_weights(keys: int) -> bool:
    return keys <= backend.current().stored_attention_keys


class _Spec(NamedTuple):
    bands: tuple[Band, ...]
    group: int
    dtype: Any
    stores_weights: bool


def _scores(q: Array, k: Array, mask: Mask, first: Any, spec: _Spec) -> Float[Array, "heads queries keys"]:
    """For a block of queries that starts at `first`."""
    scores = contract("hqd,hkd->hqk", q, k, spec.dtype)
    if mask is None:
        return scores
    queries = q.shape[1] // spec.group
    if isinstance(mask, TreeMask):
        mask = mask.block(first + jnp.arange(queries), k.shape[1])
    else:
        mask = jax.lax.dynamic_slice_in_dim(mask, first, queries, 1)
    bias = jnp.repeat(jnp.where(mask, 0, MASKED_SCORE), spec.group, axis=1)[:, None]
    return (scores.reshape(len(bias), -1, *scores.shape[1:]) + bias).reshape(scores.shape)


def _in_band(x: Float[Array, "heads queries n"], band: Band, group: int) -> Array:
    return x[:, band.start * group : band.stop * group]


def _over_blocks(function: Callable[..., Any], state: Any, by_query: Any, band: Band, group: int) -> tuple[Any, Any]:
    """`scan` of `function(state, first query, blocks)` over a band's `[heads, queries, n]` arrays."""
    if band.block == band.stop - band.start:
        return function(state, band.start, by_query)
    blocks = jax.tree.map(lambda x: x.reshape(len(x), -1, band.block * group, x.shape[2]).swapaxes(0, 1), by_query)
    count = (band.stop - band.start) // band.block

    def on_block(index: Any, state: Any) -> Any:
        return function(state, band.start + index * band.block, jax.tree.map(lambda x: x[index], blocks))

    def write_block(index: Array, carry: Any) -> Any:
        state, result = on_block(index, carry[0])
        return state, jax.tree.map(lambda whole, part: whole.at[index].set(part), carry[1], result)

    empty = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), jax.eval_shape(on_block, 0, state)[1])
    # A GPU would allocate plain zeros for all layers at once, so these are made to depend on this layer's queries.
    zero = 0 * jax.tree.leaves(by_query)[0][0, 0, 0]
    start = jax.tree.map(lambda x: x + zero.astype(x.dtype), (state, empty))
    state, results = jax.lax.fori_loop(0, count, write_block, start)
    return state, jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, x.shape[3]), results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _blockwise(q: Array, k: Array, v: Array, mask: Mask, spec: _Spec) -> Array:
    return _forward(q, k, v, mask, spec._replace(stores_weights=False))[0]


def _forward(q: Array, k: Array, v: Array, mask: Mask, spec: _Spec) -> tuple[Array, Any]:
    result = q.dtype
    q, k, v = stored_as((q, k, v), spec.dtype)

    def block(keys: int, _: None, first: Any, q: Array) -> Any:
        scores = _scores(q, k[:, :keys], mask, first, spec)
        max_score = scores.max(-1, keepdims=True)
        weights = stored_as(jnp.exp(scores - max_score), spec.dtype)
        total = workarounds.row_sums(weights)
        out = contract("hqk,hkd->hqd", weights, v[:, :keys], spec.dtype) / total
        return None, (out, total, weights if spec.stores_weights else max_score)

    by_band = [
        _over_blocks(functools.partial(block, band.keys), None, _in_band(q, band, spec.group), band, spec.group)[1]
        for band in spec.bands
    ]
    outs, totals, weights_or_max = zip(*by_band, strict=True)
    out = stored_as(jnp.concatenate(outs, axis=1), result)
    return out, (q, k, v, mask, out, jnp.concatenate(totals, axis=1), weights_or_max)


def _backward(spec: _Spec, saved: Any, grad: Array) -> tuple[Array, Array, Array, None]:
    """Softmax's derivative with its row sum taken as `grad . out`: one pass over the scores instead of three."""
    q, k, v, mask, out, totals, weights_or_max = saved
    if not spec.stores_weights:  # XLA would otherwise see the forward pass's scores again, and keep those.
        q, k, mask, grad = jax.lax.optimization_barrier((q, k, mask, grad))
    grad = grad / totals
    mean = (grad * out).sum(-1, keepdims=True)

    def block(keys: int, sums: tuple[Array, Array], first: Any, inputs: Any) -> Any:
        q, grad, mean, stored = inputs
        if spec.stores_weights:
            weights = stored
        else:
            weights = jnp.exp(_scores(q, k[:, :keys], mask, first, spec) - stored).astype(spec.dtype)
        scores_grad = weights * (contract("hqd,hkd->hqk", grad, v[:, :keys], spec.dtype, out.dtype) - mean)
        k_grad = sums[0] + sum_over_tokens(scores_grad, q, spec.dtype, out.dtype)
        v_grad = sums[1] + sum_over_tokens(weights, grad, spec.dtype, out.dtype)
        return (k_grad, v_grad), contract("hqk,hkd->hqd", scores_grad, k[:, :keys], spec.dtype, out.dtype)

    q_grads = []
    sums: tuple[Array, ...] = (jnp.zeros_like(k[:, :0], grad.dtype),) * 2
    for band, stored in zip(spec.bands, weights_or_max, strict=True):
        sums = tuple(jnp.pad(x, ((0, 0), (0, band.keys - x.shape[1]), (0, 0))) for x in sums)
        inputs = *(_in_band(x, band, spec.group) for x in (q, grad, mean)), stored
        sums, q_grad = _over_blocks(functools.partial(block, band.keys), sums, inputs, band, spec.group)
        q_grads.append(q_grad)
    return jnp.concatenate(q_grads, axis=1), sums[0].astype(out.dtype), sums[1].astype(out.dtype), None


_blockwise.defvjp(_forward, _backward)

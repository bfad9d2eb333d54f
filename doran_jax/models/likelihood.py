"""Log-probabilities of target tokens, a chunk at a time, so that a row's logits never exist at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from doran_jax.models.matmul import contract, sum_over_tokens

CHUNK = 128


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def target_log_probs(
    hidden: Float[Array, "rows slots width"],
    table: Float[Array, "vocabulary width"],
    targets: Int[Array, "rows slots"],
    count: Int[Array, ""],
    dtype: str,
) -> Float[Array, "rows slots"]:
    """`log_softmax(hidden @ table.T)[target]` for the first `count` slots of each row. Later slots mean nothing."""
    return _by_chunk(lambda h, t: _softmax(h, table, t, dtype)[0], count, hidden, targets)


def _softmax(hidden: Array, table: Array, targets: Array, dtype: str) -> tuple[Array, Array, Array]:
    """The targets' log-probabilities, and all probabilities as a numerator and a denominator."""
    logits = contract("rsd,vd->rsv", hidden, table, dtype)
    peak = logits.max(-1, keepdims=True)
    exponentials = jnp.exp(logits - peak)
    total = exponentials.sum(-1, keepdims=True)
    chosen = contract("rsd,rsd->rs", hidden, table[targets], dtype)
    return chosen - (peak + jnp.log(total))[..., 0], exponentials, total


def _by_chunk(function: Callable[..., Any], count: Array, *arrays: Array) -> Any:
    """Maps `function` over the chunks of axis 1 that reach `count`. A ragged last chunk overlaps the one before."""
    slots = arrays[0].shape[1]
    size = min(CHUNK, slots)

    def one_chunk(index: Array, results: Any) -> Any:
        parts = function(*(jax.lax.dynamic_slice_in_dim(x, index * size, size, axis=1) for x in arrays))
        return jax.tree.map(lambda r, p: jax.lax.dynamic_update_slice_in_dim(r, p, index * size, 1), results, parts)

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays))
    return jax.lax.fori_loop(0, -(-count // size), one_chunk, empty)


def _forward(hidden: Any, table: Any, targets: Any, count: Any, dtype: str) -> tuple[Array, Any]:
    """Takes the slope in `hidden` while a chunk's probabilities are at hand, so a frozen table is read only twice."""

    def with_slope(h: Array, t: Array) -> tuple[Array, Array]:
        log_probs, exponentials, total = _softmax(h, table.value, t, dtype)
        return log_probs, table.value[t] - contract("rsv,vd->rsd", exponentials, table.value, dtype) / total

    log_probs, slope = _by_chunk(with_slope, count.value, hidden.value, targets.value)
    return log_probs, (slope, (hidden.value, table.value, targets.value) if table.perturbed else None)


def _backward(dtype: str, saved: Any, g: Array) -> tuple[Array, Array | None, None, None]:
    slope, inputs = saved
    return g[..., None] * slope, None if inputs is None else _table_gradient(*inputs, g, dtype), None, None


def _table_gradient(hidden: Array, table: Array, targets: Array, g: Array, dtype: str) -> Array:
    weighted = g[..., None] * hidden
    gradient = jnp.zeros(table.shape, g.dtype).at[targets].add(weighted)
    for start in range(0, hidden.shape[1], CHUNK):
        h, t, w = (x[:, start : start + CHUNK] for x in (hidden, targets, weighted))
        _, exponentials, total = _softmax(h, table, t, dtype)
        gradient -= sum_over_tokens(exponentials.reshape(-1, len(table)), (w / total).reshape(-1, h.shape[-1]), dtype)
    return gradient.astype(table.dtype)


target_log_probs.defvjp(_forward, _backward, symbolic_zeros=True)

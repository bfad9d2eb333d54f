"""Log-probabilities of target tokens, a chunk of the vocabulary at a time, so that the logits never exist at once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from doran_jax.ops.matmul import product, sum_over_tokens

CHUNK = 1024


def target_log_probs(
    hidden: Float[Array, "rows slots width"],
    table: Float[Array, "vocabulary width"],
    targets: Int[Array, "rows slots"],
    count: Int[Array, ""],
    dtype: str,
) -> Float[Array, "rows slots"]:
    """`log_softmax(hidden @ table.T)[target]` for the first `count` slots of each row. Later slots mean nothing."""
    chosen = (hidden.astype(dtype).astype(hidden.dtype) * table[targets].astype(dtype)).sum(-1)
    return chosen - _log_partition(hidden, table, count, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _log_partition(hidden: Array, table: Array, count: Array, dtype: str) -> Float[Array, "rows slots"]:
    return _on_first(count, functools.partial(_online_softmax, _as_bits(table), dtype, False), hidden)[0]


def _as_bits(table: Array) -> Array:
    """XLA's CPU back end would convert the whole of a bfloat16 table to float32 in order to slice it."""
    return table.view(jnp.uint16) if table.dtype == jnp.bfloat16 else table


def _on_first(count: Array, function: Callable[[Array], Any], hidden: Array) -> Any:
    """Runs `function` on the smallest of a few fixed numbers of slots that covers `count`, and pads its results."""
    rows, slots, width = hidden.shape
    sizes = sorted({-(-slots * eighths // 8) for eighths in (1, 2, 4, 6, 8)})

    def on(size: int) -> Any:
        def padded(x: Array) -> Array:
            x = x.reshape(rows, size, *x.shape[1:])
            return jnp.pad(x, [(0, 0), (0, slots - size)] + [(0, 0)] * (x.ndim - 2))

        return jax.tree.map(padded, function(hidden[:, :size].reshape(-1, width)))

    return jax.lax.switch((count > jnp.array(sizes)).sum(), [functools.partial(on, size) for size in sizes])


def _over_chunks(hidden: Array, table: Array, dtype: str, fold: Callable[..., Any], state: Any) -> Any:
    """Folds `fold(state, logits, chunk, start)` over the table. A ragged last chunk overlaps, with repeats masked."""
    size, hidden = min(CHUNK, len(table)), hidden.astype(dtype)

    def one_chunk(index: Array, state: Any) -> Any:
        start = jnp.minimum(index * size, len(table) - size)
        chunk = jax.lax.dynamic_slice_in_dim(table, start, size)
        chunk = chunk.view(jnp.bfloat16) if chunk.dtype == jnp.uint16 else chunk
        logits = product(hidden, chunk, dtype, transposed=True)
        if len(table) % size:
            logits = jnp.where(start + jnp.arange(size) >= index * size, logits, -jnp.inf)
        return fold(state, logits, chunk, start)

    return jax.lax.fori_loop(0, -(-len(table) // size), one_chunk, state)


def _online_softmax(table: Array, dtype: str, with_slope: bool, hidden: Array) -> tuple[Array, Array | None]:
    """`logsumexp` of the logits, and its slope in `hidden`: the table's rows averaged under the softmax."""

    def fold(state: Any, logits: Array, chunk: Array, _: Array) -> Any:
        old_peak, total, slope = state
        peak = jnp.maximum(old_peak, logits.max(-1, keepdims=True))
        exponentials, fade = jnp.exp(logits - peak), jnp.exp(old_peak - peak)
        slope = slope * fade + product(exponentials, chunk, dtype) if with_slope else None
        return peak, total * fade + exponentials.sum(-1, keepdims=True), slope

    zero = jnp.zeros_like(hidden[:, :1])
    start = zero - jnp.inf, zero, jnp.zeros_like(hidden) if with_slope else None
    peak, total, slope = _over_chunks(hidden, table, dtype, fold, start)
    return (peak + jnp.log(total))[:, 0], slope / total if with_slope else None


def _forward(hidden: Any, table: Any, count: Any, dtype: str) -> tuple[Array, Any]:
    """Takes the slope while a chunk's probabilities are at hand, so the backward pass need not recompute them."""
    out, slope = _on_first(
        count.value, functools.partial(_online_softmax, _as_bits(table.value), dtype, True), hidden.value
    )
    used = jnp.arange(out.shape[1]) < count.value
    return out, (slope, (hidden.value, table.value, jnp.where(used, out, jnp.inf)) if table.perturbed else None)


def _backward(dtype: str, saved: Any, g: Array) -> tuple[Array, Array | None, None]:
    slope, inputs = saved
    return g[..., None] * slope, None if inputs is None else _table_gradient(g, dtype, *inputs), None


def _table_gradient(g: Array, dtype: str, hidden: Array, table: Array, log_partition: Array) -> Array:
    hidden = hidden.reshape(-1, hidden.shape[-1])

    def fold(gradient: Array, logits: Array, chunk: Array, start: Array) -> Array:
        part = sum_over_tokens(jnp.exp(logits - log_partition.reshape(-1, 1)), g.reshape(-1, 1) * hidden, dtype)
        so_far = jax.lax.dynamic_slice_in_dim(gradient, start, len(chunk))
        return jax.lax.dynamic_update_slice_in_dim(gradient, so_far + part, start, 0)

    return _over_chunks(hidden, table, dtype, fold, jnp.zeros(table.shape, g.dtype)).astype(table.dtype)


_log_partition.defvjp(_forward, _backward, symbolic_zeros=True)

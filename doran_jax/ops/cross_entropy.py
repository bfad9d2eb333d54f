"""Log-probabilities of target tokens, a chunk of the vocabulary at a time, so that the logits never exist at once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from doran_jax.ops import backend, workarounds
from doran_jax.ops.backend import wide
from doran_jax.ops.embedding import Table, find_rows, unembed
from doran_jax.ops.matmul import product, rounded, sum_over_tokens
from doran_jax.structs import TrainedRows

MASKED_LOGIT = -1e30  # Finite, so that a chunk with every column masked gives no NaN.


def target_log_probs(
    hidden: Float[Array, "rows slots width"],
    table: Table,
    targets: Int[Array, "rows slots"],
    count: Int[Array, ""],
    dtype: str,
) -> Float[Array, "rows slots"]:
    """`log_softmax(hidden @ table.T)[target]` for the first `count` slots of each row. Later slots mean nothing."""
    if not isinstance(table, TrainedRows):
        target_logit, log_partition = _softmax_terms(hidden, table, targets, count, (), dtype)
        return target_logit - log_partition
    frozen = jax.lax.stop_gradient(table.w)
    target_logit, log_partition = _softmax_terms(hidden, frozen, targets, count, table.ids, dtype)
    logits = unembed(table.rows, hidden, dtype)
    is_trained, row = find_rows(table, targets)
    target_logit = jnp.where(is_trained, jnp.take_along_axis(logits, row[..., None], -1)[..., 0], target_logit)
    return target_logit - jnp.logaddexp(log_partition, jax.nn.logsumexp(logits, -1))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _softmax_terms(
    hidden: Array, table: Array, targets: Array, count: Array, skipped: tuple[int, ...], dtype: str
) -> tuple[Float[Array, "rows slots"], Float[Array, "rows slots"]]:
    """The target's logit, and the `logsumexp` of all logits but those of the `skipped` tokens.

    Both are read from the same products, so no rounding can make the first exceed the second.
    """
    softmax = functools.partial(_online_softmax, table, skipped, dtype, False)
    return _on_first(count, softmax, hidden, targets)[0]


def chunk_size(vocabulary: int) -> int:
    """Even shares of the vocabulary, rounded up to a multiple of 128."""
    chunks = math.ceil(vocabulary / backend.current().vocabulary_chunk)
    return min(math.ceil(vocabulary / chunks / 128) * 128, vocabulary)


def _on_first(count: Array, function: Callable[[Array, Array], Any], hidden: Array, targets: Array) -> Any:
    """Runs `function` on the smallest of a few fixed numbers of slots that covers `count`, and pads its results."""
    rows, slots, width = hidden.shape
    sizes = sorted({-(-slots * eighths // 8) for eighths in (1, 2, 4, 6, 8)})

    def on(size: int) -> Any:
        def padded(x: Array) -> Array:
            x = x.reshape(rows, size, *x.shape[1:])
            return jnp.pad(x, [(0, 0), (0, slots - size)] + [(0, 0)] * (x.ndim - 2))

        return jax.tree.map(padded, function(hidden[:, :size].reshape(-1, width), targets[:, :size].reshape(-1, 1)))

    return jax.lax.switch((count > jnp.array(sizes)).sum(), [functools.partial(on, size) for size in sizes])


def _over_chunks(
    hidden: Array, table: Array, skipped: tuple[int, ...], dtype: str, fold: Callable[..., Any], state: Any
) -> Any:
    """Folds `fold(state, logits, chunk, start)` over the table. A ragged last chunk overlaps, with repeats masked."""
    size = chunk_size(len(table))
    hidden = hidden.astype(dtype)

    def one_chunk(index: Array, state: Any) -> Any:
        start = jnp.minimum(index * size, len(table) - size)
        chunk = workarounds.slice_rows(table, start, size)
        logits = product(hidden, chunk, dtype, transposed=True)
        if len(table) % size or skipped:
            ids = start + jnp.arange(size)
            mask = (ids >= index * size) & ~jnp.isin(ids, jnp.array(skipped, int))
            logits = jnp.where(mask, logits, MASKED_LOGIT)
        return fold(state, logits, chunk, start)

    return jax.lax.fori_loop(0, -(-len(table) // size), one_chunk, state)


def _online_softmax(
    table: Array, skipped: tuple[int, ...], dtype: str, with_grad: bool, hidden: Array, targets: Array
) -> tuple[tuple[Array, Array], Array | None]:
    """The two terms, and the second's gradient in `hidden`: the table's rows averaged under the softmax."""

    def fold(state: Any, logits: Array, chunk: Array, start: Array) -> Any:
        target_logit, old_max, total, grad = state
        found = jnp.take_along_axis(logits, targets - start, 1, fill_value=MASKED_LOGIT, wrap_negative_indices=False)
        new_max = jnp.maximum(old_max, logits.max(-1, keepdims=True))
        exponentials = jnp.exp(logits - new_max)
        rescale = jnp.exp(old_max - new_max)
        grad = grad * rescale + product(exponentials, chunk, dtype) if with_grad else None
        return jnp.maximum(target_logit, found), new_max, total * rescale + exponentials.sum(-1, keepdims=True), grad

    zero = jnp.zeros_like(hidden[:, :1], wide(dtype))
    start = zero + MASKED_LOGIT, zero + MASKED_LOGIT, zero, jnp.zeros_like(hidden, wide(dtype)) if with_grad else None
    target_logit, max_logit, total, grad = _over_chunks(hidden, table, skipped, dtype, fold, start)
    return (target_logit[:, 0], (max_logit + jnp.log(total))[:, 0]), grad / total if with_grad else None


def _forward(hidden: Any, table: Any, targets: Any, count: Any, skipped: tuple[int, ...], dtype: str) -> Any:
    """Takes the gradient while a chunk's probabilities are at hand, so the backward pass need not recompute them."""
    softmax = functools.partial(_online_softmax, table.value, skipped, dtype, True)
    terms, mean_row = _on_first(count.value, softmax, hidden.value, targets.value)
    log_partition = jnp.where(jnp.arange(mean_row.shape[1]) < count.value, terms[1], jnp.inf)
    return terms, (hidden.value, table.value, targets.value, mean_row, log_partition if table.perturbed else None)


def _backward(skipped: tuple[int, ...], dtype: str, saved: Any, grads: Any) -> tuple[Array, Array | None, None, None]:
    hidden, table, targets, mean_row, log_partition = saved
    target_grad, partition_grad = grads
    # For a confident prediction the two rows cancel, but only if they were rounded alike.
    target_row = rounded(table[targets].astype(mean_row.dtype), dtype)
    hidden_grad = (target_grad[..., None] * target_row + partition_grad[..., None] * mean_row).astype(hidden.dtype)
    if log_partition is None:
        return hidden_grad, None, None, None
    hidden = hidden.reshape(-1, hidden.shape[-1])

    def fold(table_grad: Array, logits: Array, chunk: Array, start: Array) -> Array:
        is_target = (targets.reshape(-1, 1) == start + jnp.arange(len(chunk))) & (logits > MASKED_LOGIT)
        probabilities = jnp.exp(logits - log_partition.reshape(-1, 1))
        logits_grad = target_grad.reshape(-1, 1) * is_target + partition_grad.reshape(-1, 1) * probabilities
        so_far = jax.lax.dynamic_slice_in_dim(table_grad, start, len(chunk))
        updated = so_far + sum_over_tokens(logits_grad, hidden, dtype)
        return jax.lax.dynamic_update_slice_in_dim(table_grad, updated, start, 0)

    table_grad = _over_chunks(hidden, table, skipped, dtype, fold, jnp.zeros(table.shape, wide(dtype)))
    return hidden_grad, table_grad.astype(table.dtype), None, None


_softmax_terms.defvjp(_forward, _backward, symbolic_zeros=True)

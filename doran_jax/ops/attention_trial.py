"""Tries a fused attention kernel against the portable one, on this device and at a run's own shapes."""

import logging
import timeit
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from doran_jax.ops.attention import attend
from doran_jax.ops.backend import activation_type
from doran_jax.ops.mask import Mask, TreeMask, with_prefix_keys

log = logging.getLogger(__name__)

TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-4}
"""Of the relative error in the result and in each gradient."""
BRANCHES = 4


def beats_portable(kernel: str, q_shape: tuple[int, ...], kv_shape: tuple[int, ...], causal: bool, dtype: str) -> bool:
    """Whether `kernel` runs, agrees and is faster, forwards and backwards, for operands of `attend`'s shapes."""
    shapes = q_shape, kv_shape, kv_shape, q_shape
    q, k, v, upstream = (
        jax.random.normal(jax.random.key(seed), shape, activation_type(dtype)) for seed, shape in enumerate(shapes)
    )
    mask = with_prefix_keys(_branching_rows(*q_shape[:2]), kv_shape[2] - q_shape[1]) if causal else None
    try:
        (expected, portable_seconds), (actual, seconds) = (
            _measure(name, dtype, (q, k, v), mask, upstream) for name in ("portable", kernel)
        )
    except Exception as error:  # Each library has its own ways to refuse a device, a type or a shape.
        log.info(f"Attention stays portable, since {kernel} does not run here: {str(error)[:200]}")
        return False
    error_size = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(actual, expected, strict=True)])
    wins = bool(error_size < TOLERANCES[dtype] and seconds < portable_seconds)
    log.info(
        f"Attention is {kernel if wins else 'portable'} for rows of {q_shape[1]}: {kernel} takes "
        f"{seconds / portable_seconds:.2f} of the portable kernel's time, and differs by {error_size:.1e}."
    )
    return wins


def _branching_rows(rows: int, length: int) -> TreeMask:
    """A shared prefix with branches of about its own length."""
    size = -(-length // (1 + BRANCHES))
    part, offset = np.divmod(np.arange(length), size)
    subtree_end = np.where(part == 0, length, (part + 1) * size)
    positions = offset + size * (part > 0)
    return TreeMask(jnp.tile(subtree_end, (rows, 1)), jnp.tile(positions, (rows, 1)))


def _measure(kernel: str, dtype: str, qkv: Any, mask: Mask, upstream: jax.Array) -> tuple[list[np.ndarray], float]:
    @jax.jit
    def both_ways(qkv: Any, mask: Mask, upstream: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda q, k, v: attend(q, k, v, mask, dtype, kernel), *qkv)
        return out, *pull_back(upstream)

    results = [np.asarray(x, np.float32) for x in both_ways(qkv, mask, upstream)]
    return results, min(timeit.repeat(lambda: jax.block_until_ready(both_ways(qkv, mask, upstream)), number=1))

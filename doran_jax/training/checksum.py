"""Checksums of trees, taken on the devices, and the same on any mesh."""

import hashlib
import json
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.structs import LowRankKernel, QuantizedKernel
from doran_jax.trees import Tree, is_quantized, path_name


def digest(value: Any) -> str:
    """Of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def checksum(tree: Tree) -> str:
    arrays = {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    # Each sum is read before the next is queued. See `backend.spare_cpu_threads`.
    return digest({path: int(_weighted_sum(leaf)) for path, leaf in arrays.items()})


def base_checksum(base: Tree) -> str:
    """Leaves out what was computed while loading, whose last bits may differ on another device or JAX version."""

    def stored(node: Any) -> Any:
        node = node.w if isinstance(node, LowRankKernel) else node
        return node.scales if is_quantized(node) else node

    return checksum(jax.tree.map(stored, base, is_leaf=lambda node: isinstance(node, LowRankKernel | QuantizedKernel)))


@jax.jit
def _weighted_sum(array: Array) -> Array:
    """Of the array's words, modulo 2^32. Each has an odd weight of its own, so a change to any one word shows."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if array.dtype != bool:
        array = jax.lax.bitcast_convert_type(array, f"uint{min(8 * array.dtype.itemsize, 32)}")
    index = jnp.uint32(0)
    for axis, size in enumerate(array.shape):
        index = index * size + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    return (array.astype(jnp.uint32) * (2 * index + 1)).sum(dtype=jnp.uint32)

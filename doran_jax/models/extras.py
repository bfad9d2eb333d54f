"""Optional parameters that a block uses when its tree has them."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.ops.mask import Mask, with_prefix_keys
from doran_jax.ops.matmul import matmul
from doran_jax.structs import ParallelAdapter, PrefixKV


def with_prefix(block: nn.Module, k: Array, v: Array, mask: Mask) -> tuple[Array, Array, Mask]:
    """Puts the block's `PrefixKV` before its `[rows, kv_heads, keys, size]` keys and values."""
    memory: PrefixKV | None = block.get_variable("params", "memory")
    if memory is None:
        return k, v, mask
    rows, heads, _, size = k.shape
    slots = len(memory.keys)

    def prepend(extra: Array, x: Array) -> Array:
        by_head = extra.reshape(slots, heads, size).swapaxes(0, 1).astype(x.dtype)
        return jnp.concatenate([jnp.broadcast_to(by_head, (rows, heads, slots, size)), x], axis=2)

    return prepend(memory.keys, k), prepend(memory.values, v), with_prefix_keys(mask, slots)


def with_parallel_adapter(
    block: nn.Module, x: Float[Array, "tokens width"], y: Float[Array, "tokens width"], dtype: str
) -> Array:
    """Adds the block's `ParallelAdapter` of its input `x` to its output `y`."""
    branch: ParallelAdapter | None = block.get_variable("params", "branch")
    if branch is None:
        return y
    hidden = nn.relu(matmul(x, branch.down, dtype) + branch.down_bias)
    return (y + matmul(hidden, branch.up, dtype) + branch.up_bias).astype(y.dtype)

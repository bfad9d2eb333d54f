"""Optional parameters that a block uses when its tree has them."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.ops.matmul import matmul
from doran_jax.structs import ParallelAdapter, PrefixKV


def with_prefix(block: nn.Module, k: Array, v: Array, visible: Array | None) -> tuple[Array, Array, Array | None]:
    """Puts the block's `PrefixKV` before its `[rows, kv_heads, keys, size]` keys and values."""
    memory: PrefixKV | None = block.get_variable("params", "memory")
    if memory is None:
        return k, v, visible
    (rows, heads, _, size), slots = k.shape, len(memory.keys)

    def prepend(extra: Array, own: Array) -> Array:
        by_head = extra.reshape(slots, heads, size).swapaxes(0, 1).astype(own.dtype)
        return jnp.concatenate([jnp.broadcast_to(by_head, (rows, heads, slots, size)), own], axis=2)

    visible = None if visible is None else jnp.pad(visible, ((0, 0), (0, 0), (slots, 0)), constant_values=True)
    return prepend(memory.keys, k), prepend(memory.values, v), visible


def with_parallel_adapter(
    block: nn.Module, x: Float[Array, "tokens width"], y: Float[Array, "tokens width"], dtype: str
) -> Array:
    """Adds the block's `ParallelAdapter` of its input `x` to its output `y`."""
    branch: ParallelAdapter | None = block.get_variable("params", "branch")
    if branch is None:
        return y
    return y + matmul(nn.relu(matmul(x, branch.down, dtype) + branch.down_bias), branch.up, dtype) + branch.up_bias

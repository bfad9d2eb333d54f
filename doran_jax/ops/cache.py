"""The key-value cache of one attention layer."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from doran_jax.ops import workarounds


@struct.dataclass
class Cache:
    """Laid out as attention's two products read it. In any other layout, XLA copies the cache at each step."""

    keys: Float[Array, "rows*kv_heads size slots"]
    values: Float[Array, "rows*kv_heads slots size"]

    @classmethod
    def empty(cls, heads: int, slots: int, size: int, dtype: str) -> "Cache":
        stored = workarounds.cache_type(dtype)
        return cls(jnp.zeros((heads, size, slots), stored), jnp.zeros((heads, slots, size), stored))

    def reordered(self, parents: Array) -> "Cache":
        """Beams share it, and each sees its own slots through its mask."""
        return self

    def branched(self, slots: int, branches: int) -> "Cache":
        """With room for the branches that grow from the prompts."""
        same, more = (0, 0), (0, slots - self.values.shape[1])
        return Cache(jnp.pad(self.keys, (same, same, more)), jnp.pad(self.values, (same, more, same)))

    def reading_type(self, tokens: int, dtype: str) -> str:
        """Narrowing a float32 cache to `dtype` pays only when many tokens read it."""
        return dtype if tokens >= 16 else self.keys.dtype.name

    def extend(self, k: Array, v: Array, slot: Int[Array, ""]) -> tuple["Cache", Array, Array]:
        """Writes `[rows, kv_heads, tokens, size]` keys and values at `slot`, and returns all of them in that layout."""
        new_keys, new_values = (x.reshape(-1, *x.shape[2:]).astype(self.keys.dtype) for x in (k, v))
        keys = jax.lax.dynamic_update_slice_in_dim(self.keys, new_keys.mT, slot, 2)
        values = jax.lax.dynamic_update_slice_in_dim(self.values, new_values, slot, 1)
        shape = (*k.shape[:2], *values.shape[1:])
        return Cache(keys, values), keys.mT.reshape(shape), values.reshape(shape)

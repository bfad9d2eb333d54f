"""The key-value cache of one attention layer."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int


@struct.dataclass
class Cache:
    """Rows and heads share an axis, as they do in attention's products. With two, XLA copies the cache at each step."""

    keys: Float[Array, "rows*kv_heads slots size"]
    values: Float[Array, "rows*kv_heads slots size"]

    @classmethod
    def empty(cls, shape: tuple[int, int, int], dtype: str) -> "Cache":
        # XLA's CPU back end rewrites the whole of a bfloat16 array to update one slot of it.
        zeros = jnp.zeros(shape, jnp.float32 if dtype == "bfloat16" and jax.default_backend() == "cpu" else dtype)
        return cls(zeros, zeros)

    def extend(self, k: Array, v: Array, slot: Int[Array, ""]) -> tuple["Cache", Array, Array]:
        """Writes `[rows, kv_heads, tokens, size]` keys and values at `slot`, and returns all of them in that layout."""

        def written(old: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(old, new.reshape(-1, *new.shape[2:]).astype(old.dtype), slot, 1)

        keys, values = written(self.keys, k), written(self.values, v)
        shape = (*k.shape[:2], *keys.shape[1:])
        return Cache(keys, values), keys.reshape(shape), values.reshape(shape)

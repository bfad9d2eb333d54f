"""The key-value cache of one attention layer."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int


@struct.dataclass
class Cache:
    keys: Float[Array, "rows kv_heads slots size"]
    values: Float[Array, "rows kv_heads slots size"]

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: str) -> "Cache":
        # XLA's CPU back end rewrites the whole of a bfloat16 array to update one slot of it.
        zeros = jnp.zeros(shape, jnp.float32 if dtype == "bfloat16" and jax.default_backend() == "cpu" else dtype)
        return cls(zeros, zeros)

    def write(self, k: Array, v: Array, slot: Int[Array, ""]) -> "Cache":
        return Cache(
            jax.lax.dynamic_update_slice_in_dim(self.keys, k.astype(self.keys.dtype), slot, axis=2),
            jax.lax.dynamic_update_slice_in_dim(self.values, v.astype(self.values.dtype), slot, axis=2),
        )

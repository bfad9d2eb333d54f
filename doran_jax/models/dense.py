"""The project's one linear layer."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.ops.matmul import matmul
from doran_jax.structs import LowRankKernel


class Dense(nn.Module):
    """`x @ kernel + bias`, or for a `LowRankKernel`, `(x @ w + (dropout(x) @ a) @ b) * gain + bias`."""

    features: int
    use_bias: bool
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        if isinstance(kernel, LowRankKernel):
            kept = x if kernel.seed is None else dropout(x, kernel.dropout, kernel.seed)
            y = matmul(x, kernel.w, self.dtype) + matmul(matmul(kept, kernel.a, self.dtype), kernel.b, self.dtype)
            y = y if kernel.gain is None else y * kernel.gain
        else:
            y = matmul(x, kernel, self.dtype)
        return y + self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else y


def dropout(x: Array, rate: float, seed: Array) -> Array:
    """Draws the mask from a seeded integer hash of each index, which fuses into its neighbours as Threefry does not."""
    first, second = seed
    bits = jnp.arange(x.size, dtype=jnp.uint32).reshape(x.shape) + first
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) + second
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x9E3779B1)
    return jnp.where(bits >= jnp.uint32(rate * (2**32 - 1)), x * (1 / (1 - rate)), 0)

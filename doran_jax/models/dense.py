"""The project's one linear layer."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array, Float

from doran_jax.ops.backend import wide
from doran_jax.ops.elementwise import dropout, times_gain
from doran_jax.ops.matmul import matmul
from doran_jax.structs import LowRankKernel


class Dense(nn.Module):
    """`x @ kernel + bias`, or for a `LowRankKernel`, `(x @ w + (dropout(x) @ a) @ b) * gain + bias`."""

    features: int
    use_bias: bool
    dtype: str

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... features"]:
        kernel: Any = self.get_variable("params", "kernel")  # `param` would refuse a quantized one for its shape.
        if kernel is None:
            kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[-1], self.features))
        bias = self.param("bias", nn.initializers.zeros, (self.features,)) if self.use_bias else None
        if not isinstance(kernel, LowRankKernel):
            y = matmul(x, kernel, self.dtype)
        else:
            # Wide until after the gain. Added to a rounded product, a small update would be rounded away again.
            dropped = x if kernel.seed is None else dropout(x, kernel.dropout, kernel.seed)
            y = matmul(x, kernel.w, self.dtype, wide(x.dtype))
            y += matmul(matmul(dropped, kernel.a, self.dtype), kernel.b, self.dtype)
            y = y if kernel.gain is None else times_gain(y, kernel.gain, x.dtype)
        return (y if bias is None else y + bias).astype(x.dtype)

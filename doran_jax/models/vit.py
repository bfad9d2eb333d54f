"""The Vision Transformer."""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from doran_jax.models.dense import Dense
from doran_jax.models.extras import with_parallel_adapter, with_prefix
from doran_jax.models.settings import Architecture, Compute
from doran_jax.models.stack import run_layer
from doran_jax.ops.attention import attend
from doran_jax.ops.backend import activation_type, wide
from doran_jax.ops.matmul import contract, matmul
from doran_jax.ops.workarounds import fork, gelu


@dataclass(frozen=True)
class ViTArchitecture(Architecture):
    image_size: int
    """The size that the position embeddings were trained for."""
    patch_size: int
    qkv_bias: bool

    @property
    def features(self) -> int:
        """What the head reads."""
        return self.width


def layer_norm(arch: Architecture, name: str, x: Array) -> Array:
    return nn.LayerNorm(arch.norm_epsilon, use_fast_variance=False, name=name)(x).astype(x.dtype)


class Attention(nn.Module):
    arch: ViTArchitecture
    compute: Compute

    @nn.compact
    def __call__(self, asking: Array, x: Array, rows: int) -> Array:
        arch, dtype = self.arch, self.compute.dtype

        def project(name: str, tokens: Array) -> Array:
            y = Dense(arch.width, arch.qkv_bias, dtype, name=name)(tokens)
            return y.reshape(rows, -1, arch.heads, arch.head_size)

        q, k, v = project("q", asking), project("k", x).swapaxes(1, 2), project("v", x).swapaxes(1, 2)
        out = attend(q, *with_prefix(self, k, v, None), dtype, self.compute.attention)
        return Dense(arch.width, True, dtype, name="o")(out.reshape(asking.shape))


class MLP(nn.Module):
    arch: ViTArchitecture
    compute: Compute

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dtype = self.compute.dtype
        hidden = jax.checkpoint(gelu)(Dense(self.arch.mlp_width, True, dtype, name="up")(x))  # Cheap to recompute.
        return with_parallel_adapter(self, x, Dense(self.arch.width, True, dtype, name="down")(hidden), dtype)


class Layer(nn.Module):
    arch: ViTArchitecture
    compute: Compute
    rows: int
    class_token_only: bool
    """Nothing reads the last layer's other outputs, so they are not computed."""

    @nn.compact
    def __call__(self, x: Float[Array, "tokens width"]) -> Array:
        asking = slice(None, None, len(x) // self.rows if self.class_token_only else 1)
        x, branch = fork(x)
        normed = layer_norm(self.arch, "attention_norm", branch)
        x = x[asking] + Attention(self.arch, self.compute, name="attention")(normed[asking], normed, self.rows)
        return x + MLP(self.arch, self.compute, name="mlp")(layer_norm(self.arch, "mlp_norm", x))


class Patches(nn.Module):
    arch: ViTArchitecture
    compute: Compute

    @nn.compact
    def __call__(self, pixels: Float[Array, "rows size size 3"]) -> Float[Array, "rows patches width"]:
        rows, size, width = len(pixels), self.arch.patch_size, self.arch.width
        grid = pixels.shape[1] // size
        # A checkpoint's convolution, with its axes reversed, runs over a patch's columns and then its rows.
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (size, size, 3, width))
        patches = pixels.reshape(rows, grid, size, grid, size, 3).transpose(0, 1, 3, 4, 2, 5).reshape(rows, grid**2, -1)
        bias = self.param("bias", nn.initializers.zeros, (width,))
        return matmul(patches, kernel.reshape(-1, width), self.compute.dtype) + bias


class ViT(nn.Module):
    arch: ViTArchitecture
    compute: Compute

    @nn.compact
    def __call__(self, pixels: Float[Array, "rows size size 3"]) -> Float[Array, "rows outputs"]:
        """Logits for normalised pixels if the parameters have a `head`, and otherwise the class token's features."""
        arch, x = self.arch, self.embed(pixels)
        for index in range(arch.depth):
            x = run_layer(self, index, Layer(arch, self.compute, len(pixels), index == arch.depth - 1, parent=None), x)
        return self.classify(layer_norm(arch, "norm", x.astype(wide(x.dtype))))

    @nn.nowrap
    def embed(self, pixels: Float[Array, "rows size size 3"]) -> Float[Array, "rows*tokens width"]:
        arch, rows, dtype = self.arch, len(pixels), wide(self.compute.dtype)
        small, trained_grid = nn.initializers.normal(0.02), arch.image_size // arch.patch_size
        class_token = jnp.broadcast_to(self.param("class_token", small, (1, 1, arch.width)), (rows, 1, arch.width))
        positions = self.param("positions", small, (1, 1 + trained_grid**2, arch.width)).astype(dtype)
        x = jnp.concatenate([class_token, Patches(arch, self.compute, name="patches")(pixels.astype(dtype))], axis=1)
        x = (x + resize_positions(positions, pixels.shape[1] // arch.patch_size)).reshape(-1, arch.width)
        return x.astype(activation_type(self.compute.dtype))

    @nn.nowrap
    def classify(self, x: Float[Array, "rows features"]) -> Array:
        head: dict[str, Array] | None = self.get_variable("params", "head")
        return x if head is None else Dense(len(head["bias"]), True, x.dtype.name, name="head")(x)


def resize_positions(positions: Float[Array, "1 tokens width"], grid: int) -> Float[Array, "1 new_tokens width"]:
    """Interpolates the patches' embeddings as transformers does, so that exports agree with it."""
    old = math.isqrt(positions.shape[1] - 1)
    if old == grid:
        return positions
    along_one_axis = _bicubic(old, grid)
    resized = contract("no,bod->bnd", jnp.kron(along_one_axis, along_one_axis), positions[:, 1:], positions.dtype)
    return jnp.concatenate([positions[:, :1], resized], axis=1)


def _bicubic(old: int, new: int) -> np.ndarray:
    """PyTorch's resampling matrix: Keys' kernel with a = -0.75 and repeated edges. `jax.image` has a = -0.5."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    t, a, matrix = np.abs(taps - centres), -0.75, np.zeros((new, old))
    weights = np.where(t <= 1, (a + 2) * t**3 - (a + 3) * t**2 + 1, a * (t**3 - 5 * t**2 + 8 * t - 4))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix

"""DINOv2: a ViT with a learned scale on each branch, whose head also reads the mean of the patches."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.models import vit
from doran_jax.models.llama import GatedMLP
from doran_jax.models.settings import Compute, Footprint
from doran_jax.models.stack import run_layer
from doran_jax.ops.backend import wide
from doran_jax.ops.workarounds import fork


@dataclass(frozen=True)
class Dinov2Architecture(vit.ViTArchitecture):
    swiglu: bool

    @property
    def features(self) -> int:
        return 2 * self.width

    @property
    def footprint(self) -> Footprint:
        return Footprint(residual=2 * self.width, mlp=self.mlp_width * (2 if self.swiglu else 1))


class Layer(nn.Module):
    arch: Dinov2Architecture
    compute: Compute
    rows: int

    @nn.compact
    def __call__(self, x: Float[Array, "tokens width"]) -> Array:
        arch = self.arch

        def scaled(name: str, y: Array) -> Array:
            return (y * self.param(name, nn.initializers.ones, (arch.width,))).astype(y.dtype)

        x, branch = fork(x)
        normed = vit.layer_norm(arch, "attention_norm", branch)
        x += scaled("attention_gain", vit.Attention(arch, self.compute, name="attention")(normed, normed, self.rows))
        if arch.swiglu:
            mlp: nn.Module = GatedMLP(arch.mlp_width, True, "silu", self.compute.dtype, name="mlp")
        else:
            mlp = vit.MLP(arch, self.compute, name="mlp")
        return x + scaled("mlp_gain", mlp(vit.layer_norm(arch, "mlp_norm", x)))


class Dinov2(vit.ViT):
    arch: Dinov2Architecture

    @nn.compact
    def __call__(self, pixels: Float[Array, "rows size size 3"]) -> Float[Array, "rows outputs"]:
        """Logits if the parameters have a `head`, and otherwise the features that it would read."""
        x = self.embed(pixels)
        for index in range(self.arch.depth):
            x = run_layer(self, index, Layer(self.arch, self.compute, len(pixels), parent=None), x)
        x = vit.layer_norm(self.arch, "norm", x.astype(wide(x.dtype))).reshape(len(pixels), -1, self.arch.width)
        return self.classify(jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], axis=-1))

"""Rotary position embeddings, in the half-split layout of Hugging Face checkpoints."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from doran_jax.ops.workarounds import cos_and_sin

Rotation = tuple[Float[Array, "rows tokens 1 half"], Float[Array, "rows tokens 1 half"]]


@dataclass(frozen=True)
class Rope:
    """The fields are those of a checkpoint's `rope_parameters`."""

    rope_theta: float = 10000.0
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def frequencies(self, head_size: int) -> np.ndarray:
        """`linear` slows every frequency by `factor`; `llama3` slows the low ones and blends in the middle ones."""
        plain = self.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
        if self.rope_type == "default":
            return plain
        if self.rope_type == "linear":
            return plain / self.factor
        turns = plain * self.original_max_position_embeddings / (2 * np.pi)
        unscaled = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return plain * (unscaled + (1 - unscaled) / self.factor)

    def rotation(self, positions: Int[Array, "rows tokens"], head_size: int, dtype: jnp.dtype) -> Rotation:
        angles = positions[..., None, None].astype(dtype) * self.frequencies(head_size).astype(dtype)
        return cos_and_sin(angles)


def rotate(x: Float[Array, "rows tokens heads size"], rotation: Rotation) -> Float[Array, "rows tokens heads size"]:
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)

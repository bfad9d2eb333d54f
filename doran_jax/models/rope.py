"""Rotary position embeddings, in the half-split layout of Hugging Face checkpoints."""

import math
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
    partial_rotary_factor: float = 1.0
    factor: float = 1.0
    original_max_position_embeddings: int = 8192
    attention_factor: float | None = None
    # llama3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # yarn
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    # longrope
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()

    @property
    def switch_length(self) -> float:
        """With LongRoPE, every token of a sequence longer than this has other frequencies."""
        return self.original_max_position_embeddings if self.rope_type == "longrope" else math.inf

    def rotation(
        self,
        positions: Int[Array, "rows tokens"],
        lengths: Int[Array, "rows tokens_or_1"],
        head_size: int,
        dtype: jnp.dtype,
    ) -> Rotation:
        """`lengths` are those of the tokens' sequences."""
        size = int(head_size * self.partial_rotary_factor)
        plain = self.rope_theta ** -(np.arange(0, size, 2) / size)
        if self.rope_type == "longrope":
            is_long = lengths[..., None, None] > self.switch_length
            frequencies = jnp.where(is_long, plain / self.long_factor, plain / self.short_factor)
        else:
            unscaled = self._unscaled_share(plain)
            frequencies = jnp.asarray(plain * (unscaled + (1 - unscaled) / self.factor), dtype)
        cos, sin = cos_and_sin(positions[..., None, None].astype(dtype) * frequencies.astype(dtype))
        return (cos, sin) if self._amplitude == 1 else (cos * self._amplitude, sin * self._amplitude)

    def _unscaled_share(self, frequencies: np.ndarray) -> np.ndarray | float:
        """`linear` slows every frequency by `factor`. `llama3` and `yarn` slow the low ones and blend the middle."""
        turns = frequencies * self.original_max_position_embeddings / (2 * np.pi)
        if self.rope_type == "llama3":
            return np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        if self.rope_type == "yarn":
            pairs = len(frequencies)
            first, last = (
                pairs * np.log(turns[0] / np.array([self.beta_fast, self.beta_slow])) / np.log(self.rope_theta)
            )
            first, last = (np.floor(first), np.ceil(last)) if self.truncate else (first, last)
            first, last = max(first, 0), min(last, 2 * pairs - 1)
            return 1 - np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return float(self.rope_type == "default")

    @property
    def _amplitude(self) -> float:
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        stretch = math.log(max(self.factor, 1))
        by_yarn, by_longrope = (
            1 + 0.1 * stretch,
            math.sqrt(1 + stretch / math.log(self.original_max_position_embeddings)),
        )
        return self.attention_factor or (by_yarn if self.rope_type == "yarn" else by_longrope)


def rotate(x: Float[Array, "rows tokens heads size"], rotation: Rotation) -> Float[Array, "rows tokens heads size"]:
    """Features past those that the rotation covers stay as they are."""
    cos, sin = rotation
    first, second, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(x.dtype)

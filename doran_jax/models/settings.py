"""What every transformer here is described by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    depth: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float


@dataclass(frozen=True)
class Compute:
    """How a model is run. Activations are float32 or wider whatever the matmuls' `dtype`."""

    dtype: str = "float32"
    remat: bool = False
    attention: str = "portable"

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
    """How a model is run. `dtype` is that of the products' operands; the back end decides the activations' type."""

    dtype: str = "float32"
    remat: bool = False
    attention: str | None = None
    """The kernel's name. The default is the portable one."""

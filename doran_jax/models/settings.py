"""What every transformer here is described by."""

from dataclasses import dataclass
from typing import NamedTuple


class Footprint(NamedTuple):
    """What a layer keeps for the backward pass, in activations for each token."""

    residual: int
    """Of the residual stream. The others are split along `tensor`."""
    mlp: int
    attention: int = 0
    """Beyond the queries, keys, values, weights and output that every attention keeps."""
    kept_outputs: tuple[str, ...] = ("v", "up")
    """The projections whose outputs are among these, so that a gain's gradient needs no copy of them."""
    recurrent_share: float = 0.0
    """Of the layers, which keep `recurrent` in place of all that attention keeps."""
    recurrent: int = 0
    recurrent_working: int = 0
    """In bytes: what such a layer uses while it runs, for each of up to `recurrent_span` tokens of a row."""
    recurrent_span: int = 0


@dataclass(frozen=True)
class Architecture:
    depth: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float

    @property
    def footprint(self) -> Footprint:
        return Footprint(residual=2 * self.width, mlp=self.mlp_width)


@dataclass(frozen=True)
class Compute:
    """How a model is run. `dtype` is that of the products' operands; the back end decides the activations' type."""

    dtype: str = "float32"
    remat: bool = False
    attention: str | None = None
    """The kernel's name. The default is the portable one."""

"""What an adapter may put into a parameter tree, and all that a model has to know about it."""

from typing import Any

from flax import struct
from jaxtyping import Array, Float, UInt32


@struct.dataclass
class LowRankKernel:
    """Stands for the kernel `(w + a b) * gain` without forming it."""

    w: Any  # First, because Linen checks a parameter's shape against its first leaf.
    a: Float[Array, "inputs rank"]
    b: Float[Array, "rank outputs"]
    gain: Float[Array, " outputs"] | None = None
    seed: UInt32[Array, "2"] | None = None
    """Of the dropout mask. Without one, nothing is dropped."""
    dropout: float = struct.field(pytree_node=False, default=0.0)

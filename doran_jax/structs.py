"""What may stand in a parameter tree besides arrays, and all that a model has to know about it."""

import math
from typing import Any

from flax import struct
from jaxtyping import Array, Float, Int, UInt32

TABLES = ("embedding", "unembedding")
"""The paths of a language model's tables of tokens. A tied model has only the first."""


@struct.dataclass
class QuantizedKernel:
    """Stands for a frozen `[inputs, outputs]` kernel, and answers for its shape and type as an array would."""

    codes: Int[Array, "rows outputs"]
    """An int8 for each weight, or a uint8 for each two neighbouring inputs, with the first in the high bits."""
    scales: Float[Array, "groups outputs"]
    """The largest magnitude in each group of neighbouring inputs."""
    codebook: tuple[float, ...] | None = struct.field(pytree_node=False)
    """The value of each 4-bit code."""
    dtype: Any = struct.field(pytree_node=False)
    """What the weights are rounded to."""

    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        rows, outputs = self.codes.shape
        return rows * (2 if self.codebook else 1), outputs

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@struct.dataclass
class LowRankKernel:
    """Stands for the kernel `(w + a b) * gain` without forming it."""

    w: Any
    a: Float[Array, "inputs rank"]
    b: Float[Array, "rank outputs"]
    gain: Float[Array, " outputs"] | None = None
    seed: UInt32[Array, "2"] | None = None
    """Of the dropout mask. Without one, nothing is dropped."""
    dropout: float = struct.field(pytree_node=False, default=0.0)


@struct.dataclass
class TrainedRows:
    """Stands for the embedding table `w.at[ids].set(rows)` without forming it, or a gradient of its size."""

    w: Any  # First, because Linen checks a parameter's shape against its first leaf.
    rows: Float[Array, "tokens width"]
    ids: tuple[int, ...] = struct.field(pytree_node=False)


@struct.dataclass
class PrefixKV:
    """Keys and values that every query of an attention block sees. It stands under the name `memory`."""

    keys: Float[Array, "slots kv_width"]
    values: Float[Array, "slots kv_width"]


@struct.dataclass
class ParallelAdapter:
    """A ReLU bottleneck beside an MLP, whose output is added to the MLP's. It stands under the name `branch`."""

    down: Float[Array, "width rank"]
    down_bias: Float[Array, " rank"]
    up: Float[Array, "rank width"]
    up_bias: Float[Array, " width"]

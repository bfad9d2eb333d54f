"""Where a decoder's tokens stand, and what they see."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from doran_jax.ops.mask import TreeMask


class Context(NamedTuple):
    """The keys are the tokens themselves, or the slots of a cache."""

    positions: Int[Array, "rows tokens"]
    key_positions: Int[Array, "rows keys"]
    mask: TreeMask | Bool[Array, "rows tokens keys"]
    lengths: Int[Array, "rows tokens_or_1"]
    """Of each token's sequence. It is right only where sequences share no prefix."""
    slot: Int[Array, ""] | None = None
    """The first cache slot that these tokens are written to."""
    counts: Int[Array, " rows"] | None = None
    """How many tokens of each row are no padding, where that is not all. Only a recurrent state needs to know."""

    @classmethod
    def of_trees(cls, positions: Any, subtree_end: Any) -> "Context":
        """From `[rows, tokens]` arrays, as `packing.Rows` has them."""
        positions, subtree_end = jnp.asarray(positions), jnp.asarray(subtree_end)
        lengths = positions + subtree_end - jnp.arange(positions.shape[1])
        return cls(positions, positions, TreeMask(subtree_end, positions), lengths)

    def within(self, window: int | None) -> "Context":
        """Each token then sees only the last `window` positions."""
        if window is None:
            return self
        if isinstance(self.mask, TreeMask):
            return self._replace(mask=self.mask._replace(position_end=self.key_positions + window))
        return self._replace(mask=self.mask & (self.positions[:, :, None] < self.key_positions[:, None, :] + window))

"""Which keys a query sees, in a row that holds prefix trees laid out depth first."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

NEVER = 2**30
"""An end that no slot or position reaches."""


def ancestors(
    slots: Int[Array, "*rows tokens"], subtree_end: Int[Array, "rows keys"]
) -> Bool[Array, "rows tokens keys"]:
    """The token in slot `q` sees those with `k <= q < subtree_end[k]`."""
    return (jnp.arange(subtree_end.shape[1]) <= slots[..., None]) & (slots[..., None] < subtree_end[:, None, :])


class TreeMask(NamedTuple):
    """A causal mask in memory linear in the row. The queries are the last keys, and each sees its `ancestors`."""

    subtree_end: Int[Array, "rows keys"]
    positions: Int[Array, "rows queries"]
    position_end: Int[Array, "rows keys"] | None = None
    """With a sliding window, the first position that no longer sees each key."""

    def block(self, queries: Int[Array, " block"], keys: int) -> Bool[Array, "rows block keys"]:
        """For some of the queries, and the first `keys` keys."""
        first_slot = self.subtree_end.shape[1] - self.positions.shape[1]
        mask = ancestors(first_slot + queries, self.subtree_end[:, :keys])
        if self.position_end is None:
            return mask
        return mask & (self.positions[:, queries, None] < self.position_end[:, None, :keys])

    def dense(self) -> Bool[Array, "rows queries keys"]:
        return self.block(jnp.arange(self.positions.shape[1]), self.subtree_end.shape[1])


Mask = TreeMask | Bool[Array, "rows queries keys"] | None
"""A dense one is for the few queries of a decoding step. None hides nothing."""


def with_prefix_keys(mask: Mask, count: int) -> Mask:
    """For `count` more keys in front, which every query sees."""
    if not isinstance(mask, TreeMask):
        return None if mask is None else jnp.pad(mask, ((0, 0), (0, 0), (count, 0)), constant_values=True)

    def padded(ends: Array) -> Array:
        return jnp.pad(ends, ((0, 0), (count, 0)), constant_values=NEVER)

    position_end = None if mask.position_end is None else padded(mask.position_end)
    return TreeMask(padded(mask.subtree_end + count), mask.positions, position_end)

"""Class-stratified parts of a training set."""

from collections.abc import Hashable, Sequence

import numpy as np

from doran_jax.data.order import shuffled

VALIDATION_EVERY = 10


def validation_part(labels: Sequence[str], keys: Sequence[Hashable]) -> np.ndarray:
    """A mask of every tenth example of each class. Examples with equal keys count as one, and go together.

    It takes no seed, so that all runs are validated alike.
    """
    first_with_key: dict[Hashable, int] = {}
    firsts = [first_with_key.setdefault(key, index) for index, key in enumerate(keys)]
    distinct = np.array(list(first_with_key.values()), int)
    order = np.concatenate(_by_class([labels[index] for index in distinct], seed=0))
    return np.isin(firsts, distinct[order[VALIDATION_EVERY - 1 :: VALIDATION_EVERY]])


def training_part(labels: Sequence[str], available: np.ndarray | None, fraction: float, seed: int) -> np.ndarray:
    """A mask of `fraction` of each class, and at least one example. For one seed, it holds all smaller fractions."""
    chosen = np.zeros(len(labels), bool)
    for members in _by_class(labels, seed):
        members = members if available is None else members[available[members]]
        chosen[members[: max(round(fraction * len(members)), 1)]] = True
    return chosen


def overlap_note(overlap: int | None, examples: int, what: str) -> list[str]:
    return [f"{overlap:,} of the {examples:,} held-out {what} are in the training data too."] if overlap else []


def _by_class(labels: Sequence[str], seed: int) -> list[np.ndarray]:
    order = shuffled(len(labels), seed, 0)
    _, ids, counts = np.unique(np.array(labels, object)[order], return_inverse=True, return_counts=True)
    return np.split(order[np.argsort(ids, kind="stable")], np.cumsum(counts)[:-1])

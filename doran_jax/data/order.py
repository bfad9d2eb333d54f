"""Which examples a step takes: a pure function of the seed and the step, so that a run resumes exactly."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np


class Batch(NamedTuple):
    """One optimizer step's data."""

    micro_batches: list[Any]
    """Trees of arrays with rows on axis 0. Each new shape is compiled once."""
    counts: dict[str, int]
    """Such as `examples` and `tokens`, for the step's metrics."""


def steps_per_epoch(examples: int, batch_size: int) -> int:
    return math.ceil(examples / batch_size)


def batch_indices(examples: int, batch_size: int, seed: int, step: int) -> np.ndarray:
    """For steps from 1. An epoch visits each example once, so its last batch may be short."""
    epoch, position = divmod(step - 1, steps_per_epoch(examples, batch_size))
    return shuffled(examples, seed, epoch)[position * batch_size :][:batch_size]


def sample(examples: int, limit: int | None, seed: int) -> list[int]:
    """At most `limit` indices, in order. A file's first rows are often its shortest."""
    return sorted(shuffled(examples, seed, 0)[:limit].tolist())


@functools.lru_cache(maxsize=2)
def shuffled(examples: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy freezes RandomState's streams and not Generator's, and a stored run must resume under a later NumPy.
    return np.random.RandomState([seed % 2**32, seed >> 32, epoch]).permutation(examples)

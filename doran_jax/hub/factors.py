"""A kernel's low-rank factors, and those of a matrix that transformers fuses and this project keeps apart."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Factors(NamedTuple):
    """In Flax's orientation, and without the scale alpha / rank."""

    a: Any
    b: Any
    magnitude: Any | None


def joined(parts: Sequence[Factors], rows: Sequence[np.ndarray], rank: int) -> Factors:
    """One pair with the same product: the `a`s side by side, each with its own block of `b`, then zeros to `rank`."""
    a = np.concatenate([part.a for part in parts], axis=1)
    b = np.zeros((rank, sum(map(len, rows))), np.float32)
    magnitude = None if parts[0].magnitude is None else np.zeros(b.shape[1], np.float32)
    start = 0
    for part, outputs in zip(parts, rows, strict=True):
        b[start : start + len(part.b), outputs] = part.b
        start += len(part.b)
        if magnitude is not None:
            magnitude[outputs] = part.magnitude
    return Factors(np.pad(a, ((0, 0), (0, rank - start))), b, magnitude)


def part_of(fused: Factors, rows: np.ndarray) -> Factors:
    return Factors(fused.a, fused.b[:, rows], None if fused.magnitude is None else fused.magnitude[rows])

"""Finds the tokens that a pretrained model never learned."""

import itertools
from collections.abc import Iterable

import numpy as np

from doran_jax.hub.pretrained import Pretrained
from doran_jax.structs import TABLES

UNTRAINED_SHARE = 0.05
"""Of a row's length. Weight decay and rounding leave rows that were never trained only nearly zero, or equal."""


def untrained_tokens(pretrained: Pretrained, ids: Iterable[int]) -> tuple[int, ...]:
    """Those whose row, in either embedding table, is as good as zero or as good as another token's."""
    ids = sorted(ids)
    tensors, names = pretrained.tensors, pretrained.names
    untrained = np.zeros(len(ids), bool)
    for name in (names[table] for table in TABLES if ids and table in names):
        rows = np.concatenate([tensors.read(name, slice(id, id + 1)) for id in ids]).astype(np.float32)
        squares, size = np.square(rows).sum(1), tensors.shapes[name][0]
        twins, mean_square = np.zeros(len(ids), int), 0.0
        for start in range(0, size, 4096):
            others = tensors.read(name, slice(start, min(start + 4096, size))).astype(np.float32)
            other_squares = np.square(others).sum(1, keepdims=True)
            twins += (other_squares + squares - 2 * others @ rows.T <= UNTRAINED_SHARE**2 * squares).sum(0)
            mean_square += other_squares.sum() / size
        untrained |= (twins > 1) | (squares < UNTRAINED_SHARE**2 * mean_square)
    return tuple(itertools.compress(ids, untrained))

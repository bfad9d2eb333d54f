"""Rows of the embedding tables that are trained beside any method, for tokens that the base never learned."""

import jax.numpy as jnp

from doran_jax.adapters.norm import at_least_float32
from doran_jax.adapters.targets import Weights
from doran_jax.errors import require
from doran_jax.structs import TABLES, TrainedRows
from doran_jax.trees import Tree


def init(weights: Weights, ids: tuple[int, ...]) -> Tree:
    """`{table: {id: row}}`. A row is a vector of its own, so it gets no weight decay."""
    require(TABLES[0] in weights, "--adapter.tokens needs one of this project's language models.")
    size = len(weights[TABLES[0]])
    require(all(0 <= id < size for id in ids), f"--adapter.tokens must be from 0 to {size - 1}, not {ids}.")
    return {name: {str(id): at_least_float32(weights[name][id]) for id in ids} for name in TABLES if name in weights}


def emit(tables: Tree) -> dict[str, TrainedRows]:
    emitted = {}
    for name, rows in tables.items():
        ids = tuple(sorted(map(int, rows)))
        emitted[name] = TrainedRows(None, jnp.stack([rows[str(id)] for id in ids]), ids)
    return emitted

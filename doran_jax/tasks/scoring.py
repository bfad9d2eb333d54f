"""Running a model's forward pass over many batches of rows."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from doran_jax.data.prefetch import map_ahead
from doran_jax.mesh import put_rows, replicate
from doran_jax.ops import backend
from doran_jax.trees import Tree

Forward = Callable[[Any, Tree, Any], Array]


def score_batches(forward: Forward, model: Any, params: Tree, batches: Iterable[Tree]) -> Iterator[np.ndarray]:
    """`forward(model, params, rows)` for batches of one shape, each of which is made while the one before it runs."""
    placed = map(put_rows, batches)
    first = next(placed)
    compiled = _jitted(forward).lower(model, params, first).compile()
    return map_ahead(lambda rows: np.asarray(compiled(params, rows)), itertools.chain([first], placed), _at_once())


def _at_once() -> int:
    """Several devices must take their calls in one order."""
    return backend.current().calls_at_once if jax.device_count() == 1 else 1


@functools.cache
def _jitted(forward: Forward) -> Any:
    def score_rows(model: Any, params: Tree, rows: Tree) -> Array:
        return replicate(forward(model, params, rows))

    return jax.jit(score_rows, static_argnums=0, compiler_options=backend.current().compiler_options)

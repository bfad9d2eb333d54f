"""The train step."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from doran_jax.adapters.transform import emit, overlay
from doran_jax.config import AdapterConfig
from doran_jax.mesh import put_rows, shard_rows
from doran_jax.ops import backend
from doran_jax.tasks.task import Batch
from doran_jax.training.optimizer import Rates, adamw
from doran_jax.training.sharding import constrain
from doran_jax.trees import Tree, by_path


class State(NamedTuple):
    adapter: Tree
    optimizer: optax.OptState


class Recipe(NamedTuple):
    """All that the compiled step depends on, apart from shapes."""

    model: Any
    loss: Callable[[Any, Tree, Tree], Array]
    adapter: AdapterConfig


class MicroBatches(NamedTuple):
    """Room for the most micro-batches that a step could need, so that every step has one shape."""

    rows: Tree
    count: Any
    weight: Any
    halves: Any
    """1 if a half-filled micro-batch follows the `count` full ones, and otherwise 0. None compiles no code for one."""

    @classmethod
    def of(cls, batch: Batch, rows: int, batch_size: int, halves: bool = False) -> "MicroBatches":
        room = -(-batch_size // rows)

        def stack(array: np.ndarray) -> np.ndarray:
            unused = [(0, room * rows - len(array))] + [(0, 0)] * (array.ndim - 1)
            return np.pad(array, unused).reshape(room, rows, *array.shape[1:])

        count, left = divmod(len(jax.tree.leaves(batch.rows)[0]), rows)
        assert left in (0, halves * rows / 2)
        weight = np.float32(max(batch.weight, 1))
        return cls(jax.tree.map(stack, batch.rows), np.int32(count), weight, np.int32(left > 0) if halves else None)

    def on_devices(self) -> "MicroBatches":
        """Waits for the copy. A step with an input still in flight runs in another thread; see `reuse_pages`."""
        return self._replace(rows=jax.block_until_ready(put_rows(self.rows, row_axis=1)))


def loss_and_gradient(recipe: Recipe, base: Tree, adapter: Tree, batch: MicroBatches, key: Array) -> tuple[Array, Tree]:
    """The mean loss of a whole batch. Hypernetworks and norms run once, outside the loop over micro-batches."""
    changes, pull_back = jax.vjp(lambda adapter: constrain(emit(by_path(base), adapter, recipe.adapter)), adapter)

    def micro_loss(changes: Tree, index: Array, parts: int) -> Array:
        rows = jax.tree.map(lambda stacked: shard_rows(stacked[index, : stacked.shape[1] // parts]), batch.rows)
        return recipe.loss(recipe.model, overlay(base, changes, jax.random.fold_in(key, index)), rows) / batch.weight

    def accumulate(index: Array, total: Tree, parts: int = 1) -> Tree:
        return jax.tree.map(jnp.add, total, jax.value_and_grad(micro_loss)(changes, index, parts))

    total = (jnp.zeros((), jnp.float32), jax.tree.map(jnp.zeros_like, changes))
    total = jax.lax.fori_loop(0, batch.count, accumulate, total)
    if batch.halves is not None:
        total = jax.lax.fori_loop(
            batch.count, batch.count + batch.halves, functools.partial(accumulate, parts=2), total
        )
    loss, gradient = total
    return loss, pull_back(gradient)[0]


def train_step(
    recipe: Recipe, base: Tree, state: State, batch: MicroBatches, rates: Rates, seed_and_step: Array
) -> tuple[State, dict[str, Array]]:
    key = jax.random.fold_in(jax.random.key(seed_and_step[0]), seed_and_step[1])
    loss, gradient = loss_and_gradient(recipe, base, state.adapter, batch, key)
    updates, optimizer = adamw(rates).update(gradient, state.optimizer, state.adapter)
    state = constrain(State(optax.apply_updates(state.adapter, updates), optimizer))
    return state, {"loss": loss, "gradient_norm": optax.tree.norm(gradient)}


@functools.cache
def compiled_step() -> Any:
    return jax.jit(
        train_step, static_argnums=0, donate_argnames="state", compiler_options=backend.current().compiler_options
    )

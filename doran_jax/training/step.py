"""The train step, as three programs: emit the factors, add one micro-batch's gradient to theirs, and update.

Hypernetworks and norms then run outside the loop over micro-batches, each of which may have its own shape.
"""

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from doran_jax.adapters import transform
from doran_jax.adapters.masking import freeze
from doran_jax.config import AdapterConfig
from doran_jax.mesh import ROW_AXES, put_rows
from doran_jax.ops import allocator, backend
from doran_jax.trees import Tree, count_rows

Loss = Callable[[Tree, Tree, Array], tuple[Array, Mapping[str, Array]]]
"""From parameters, one micro-batch and a random key, to the loss and any metrics, each summed over the micro-batch."""
SUMS = ("loss", "weight")
"""The metrics that the update reads."""


class State(NamedTuple):
    adapter: Tree
    optimizer: optax.OptState


class Totals(NamedTuple):
    """Sums over micro-batches."""

    grads: Tree
    """Of what the adapter emits, by path."""
    metrics: dict[str, Array]
    overlaps: Any = None
    """What emitting leaves for its backward pass."""


def emit_step(config: AdapterConfig, weights: Tree, adapter: Tree) -> tuple[Tree, Tree, Any]:
    """The changes that the adapter makes, zeros for their gradients, and the overlaps."""
    changes, overlaps = transform.emit_stacked(weights, adapter, config)
    return changes, jax.tree.map(jnp.zeros_like, changes), overlaps


def micro_step(loss: Loss, base: Tree, changes: Tree, grads: Tree, rows: Tree, counters: Array) -> Totals:
    """`counters` are the seed, the step and the micro-batch's index."""
    key = _rekeyed(jax.random.key(counters[0]), counters[1:])
    # An NNX model carries its own keys, which would otherwise draw the same masks at each call.
    base = jax.tree.map(lambda leaf: _rekeyed(leaf, counters) if _is_key(leaf) else leaf, base)

    def summed_loss(changes: Tree) -> Any:
        return loss(transform.overlay(base, changes, key), rows, jax.random.fold_in(key, 1))

    (total, metrics), new_grads = jax.value_and_grad(summed_loss, has_aux=True)(changes)
    metrics = {"weight": count_rows(rows), **metrics, "loss": total}
    return Totals(jax.tree.map(jnp.add, grads, new_grads), {n: jnp.asarray(v, total.dtype) for n, v in metrics.items()})


def update_step(
    config: AdapterConfig,
    optimizer: optax.GradientTransformation,
    weights: Tree,
    state: State,
    totals: Totals,
    hyperparams: Mapping[str, Any],
) -> tuple[State, Array]:
    """Pulls the gradients of the changes back to the adapter, and updates it. Also returns the gradient's norm."""
    weight = _nonzero(totals.metrics["weight"])

    def emit(adapter: Tree) -> Tree:
        return transform.emit_stacked(weights, adapter, config, totals.overlaps)[0]

    (grads,) = jax.vjp(emit, state.adapter)[1](jax.tree.map(lambda grad: grad / weight, totals.grads))
    updates, optimizer_state = freeze(optimizer).update(
        grads, state.optimizer, state.adapter, value=totals.metrics["loss"] / weight, **hyperparams
    )
    return State(optax.apply_updates(state.adapter, updates), optimizer_state), optax.tree.norm(grads)


def trace_micro_step(loss: Loss, base: Tree, changes: Tree, rows: Tree) -> jax.stages.Traced:
    """The program that decides a step's time and memory. Its arguments may be shapes with shardings."""
    by_row = jax.NamedSharding(jax.sharding.get_mesh(), jax.P(ROW_AXES))
    rows = jax.tree.map(lambda x: _shaped(x, by_row), rows)  # Arrays and shapes then give the same program.
    jitted = _jit(micro_step, 1, 3, Totals(shardings_of(changes), None))  # type: ignore[arg-type]
    return jitted.trace(loss, base, changes, changes, rows, np.zeros(3, np.uint32))


def shardings_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


class Step:
    """Compiles each program when it is first needed, and the three of the first step side by side."""

    def __init__(self, loss: Loss, base: Tree, config: AdapterConfig, optimizer: Any, adapter: Tree) -> None:
        self.loss, self.base, self.config, self.optimizer = loss, base, config, optimizer
        self.weights = transform.weights_for_emit(base, adapter)
        self.programs: dict[Any, Future[jax.stages.Compiled]] = {}
        self.called: list[jax.stages.Compiled] = []
        self.compile_seconds = 0.0

    def compile(self, state: State, rows: Tree, hyperparams: Mapping[str, Any]) -> None:
        start = time.perf_counter()
        mesh = jax.sharding.get_mesh()
        everywhere = jax.NamedSharding(mesh, jax.P())
        emitting, whole = transform.split_whole(state.adapter)
        with ThreadPoolExecutor(3) as pool:
            emit = _jit(emit_step, 1, (), everywhere).lower(self.config, self.weights, emitting)
            self.programs["emit"] = pool.submit(emit.compile)
            changes, _, overlaps = jax.tree.map(lambda x: _shaped(x, everywhere), emit.out_info)
            changes |= whole
            self.programs[_signature(rows)] = pool.submit(
                trace_micro_step(self.loss, self.base, changes, put_rows(rows)).lower().compile
            )
            jitted = _jit(update_step, 2, 3, (shardings_of(state), everywhere))
            totals = Totals(changes, dict.fromkeys(SUMS, _shaped(jnp.zeros(()), everywhere)), overlaps)
            update = jitted.lower(self.config, self.optimizer, self.weights, state, totals, hyperparams)
            self.programs["update"] = pool.submit(update.compile)
        allocator.release_pages()
        self.compile_seconds += time.perf_counter() - start

    def accumulate(self, adapter: Tree, micro_batches: Iterable[Tree], seed: int, step: int) -> Totals:
        emitting, whole = transform.split_whole(adapter)
        changes, grads, overlaps = self.programs["emit"].result()(self.weights, emitting)
        changes |= whole
        grads |= jax.tree.map(jnp.zeros_like, whole)
        sums = []
        for index, rows in enumerate(micro_batches):
            placed = put_rows(rows)
            if not backend.current().runs_ahead:
                jax.block_until_ready((placed, grads))  # See `allocator.reuse_pages` and `backend.spare_cpu_threads`.
            counters = np.array([seed % 2**32, step, index], np.uint32)
            program = self._micro_program(changes, placed)
            grads, metrics, _ = program(self.base, changes, grads, placed, counters)
            sums.append(metrics)
            if program not in self.called:  # What a first call leaves on the heap often moves the next one's scratch.
                self.called.append(program)
                allocator.release_pages()
        return Totals(grads, jax.tree.map(lambda *values: functools.reduce(jnp.add, values), *sums), overlaps)

    def update(self, state: State, totals: Totals, hyperparams: Mapping[str, Any]) -> tuple[State, dict[str, Array]]:
        """The new state, for which the old one's memory is used, and the step's mean metrics."""
        sums = totals._replace(metrics={name: totals.metrics[name].astype(float) for name in SUMS})
        state, norm = self.programs["update"].result()(self.weights, state, sums, hyperparams)
        metrics = dict(totals.metrics)
        weight = metrics.pop("weight")
        return state, {name: total / _nonzero(weight) for name, total in metrics.items()} | {"gradient_norm": norm}

    def _micro_program(self, changes: Tree, rows: Tree) -> jax.stages.Compiled:
        if (signature := _signature(rows)) not in self.programs:
            start = time.perf_counter()
            allocator.release_pages()  # The compiler can then use the room that the other shape's scratch memory had.
            with ThreadPoolExecutor(1) as pool:
                self.programs[signature] = pool.submit(
                    trace_micro_step(self.loss, self.base, changes, rows).lower().compile
                )
            allocator.release_pages()
            self.compile_seconds += time.perf_counter() - start
        return self.programs[signature].result()


def _jit(function: Callable[..., Any], static: int, donated: Any, out_shardings: Tree) -> Any:
    options = backend.current().compiler_options
    return jax.jit(
        function,
        static_argnums=range(static),
        donate_argnums=donated,
        out_shardings=out_shardings,
        compiler_options=options,
    )


def _signature(rows: Tree) -> Any:
    leaves, structure = jax.tree.flatten(rows)
    return structure, tuple(map(np.shape, leaves))


def _shaped(like: Any, sharding: jax.NamedSharding) -> Any:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def _nonzero(weight: Array) -> Array:
    return jnp.where(weight > 0, weight, 1)


def _is_key(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _rekeyed(key: Array, counters: Array) -> Array:
    return functools.reduce(jax.random.fold_in, counters, key)

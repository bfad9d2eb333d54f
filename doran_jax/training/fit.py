"""The training loop, for any model, loss and optimizer."""

import contextlib
import logging
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import optax

from doran_jax.adapters.masking import freeze
from doran_jax.adapters.stacking import stack, unstack
from doran_jax.config import AdapterConfig
from doran_jax.data.order import Batch
from doran_jax.data.prefetch import map_ahead
from doran_jax.errors import DivergedError, require
from doran_jax.mesh import ROW_AXES, axis_size
from doran_jax.ops import allocator, backend
from doran_jax.training import cluster, placement
from doran_jax.training.checkpoints import Checkpoints
from doran_jax.training.hooks import Hook, Progress
from doran_jax.training.optimizer import ADAMW
from doran_jax.training.step import Loss, State, Step
from doran_jax.trees import Tree, count_rows, split_rows

log = logging.getLogger(__name__)


def fit(
    loss: Loss,
    base: Tree,
    adapter: Tree,
    optimizer: optax.GradientTransformation,
    batches: Callable[[int], Tree | Batch],
    *,
    config: AdapterConfig,
    steps: int,
    hooks: Sequence[Hook] = (),
    micro_batch_size: int | None = None,
    mesh: jax.sharding.Mesh | Mapping[str, int] | None = None,
    hyperparams: Callable[[int], Mapping[str, Any]] = lambda step: {},
    seed: int = 0,
) -> Progress:
    """Trains `adapter` over the frozen `base`, and returns the run as it ends. No argument is changed.

    Args:
        loss: `loss(params, batch, key)` gets `attach(base, adapter, config)`, and returns the loss and a dict of
            metrics, all summed over the batch. They are divided by the metric `weight`, or else by the rows.
        base: Linen parameters, or an NNX model.
        adapter: What `init` made.
        optimizer: Any from optax. Frozen leaves are hidden from it.
        batches: From a step, counted from 1, to a tree of arrays with rows on axis 0. Resuming is exact if it is pure.
        config: The one that made `adapter`.
        steps: How many a whole run has.
        hooks: Functions of `Progress`, called in order after each step. `Checkpoints` is called last.
        micro_batch_size: The rows taken at once, over all devices. Default: the whole batch.
        mesh: Sizes such as `{"fsdp": 4}`. Devices that they leave split the batch.
        hyperparams: From a step to keyword arguments of `optimizer.update`, which can change without a compilation.
        seed: Of dropout, and of the keys that `loss` gets.

    >>> import numpy as np, doran_jax
    >>> base, config = {"layer": {"kernel": np.eye(2, dtype="f4")}}, AdapterConfig("dora", targets=("layer",))
    >>> def loss(params, x, key):
    ...     return ((x @ doran_jax.merge(params)["layer"]["kernel"] - 2 * x) ** 2).sum(), {}
    >>> adapter = doran_jax.init(jax.random.key(0), base, config)
    >>> run = fit(loss, base, adapter, optax.sgd(0.1), lambda step: np.eye(2), config=config, steps=50)
    >>> run.metrics["loss"] < 1e-3
    True
    """
    require(steps > 0, f"steps must be above 0, not {steps}.")
    hooks = sorted(hooks, key=lambda hook: isinstance(hook, Checkpoints))
    with contextlib.ExitStack() as contexts:
        contexts.enter_context(jax.set_mesh(placement.mesh_of(mesh)))
        base = placement.place(base)
        # Copies, because each step reuses the memory of both, and an optimizer's state may hold a caller's array.
        adapter = placement.place(adapter, copy=True)
        state = State(adapter, placement.place(freeze(optimizer).init(adapter), copy=True))
        progress = Progress(base, config, state, steps)
        del adapter, state  # A restored one takes its place.
        contexts.enter_context(allocator.reuse_pages())
        signals = contexts.enter_context(cluster.StopRequests())
        for hook in reversed(hooks):  # So that a checkpoint is restored before any other hook starts.
            if hasattr(hook, "running"):
                contexts.enter_context(hook.running(progress))

        shards = axis_size(*ROW_AXES)
        remaining = range(progress.step + 1, 0 if progress.stop else steps + 1)
        prepared = map_ahead(lambda step: _micro_batched(batches(step), micro_batch_size, shards), remaining)
        step = Step(loss, base, config, optimizer, progress.adapter)
        if optimizer is ADAMW:  # Another might not treat a stack as it treats each of its rows.
            progress.state = stack(progress.state)
        for _ in _take_steps(step, progress, prepared, hyperparams, seed, signals):
            for hook in hooks:
                hook(progress)
        progress.state = unstack(progress.state)
    if signals.agreed:
        saved = any(isinstance(hook, Checkpoints) for hook in hooks)
        log.info(f"Stopped and saved at step {progress.step}. The same command resumes." if saved else "Stopped.")
        raise KeyboardInterrupt if signals.agreed == signal.SIGINT else SystemExit(128 + signals.agreed)
    return progress


def _take_steps(
    step: Step,
    progress: Progress,
    batches: Iterator[Batch],
    hyperparams: Callable[[int], Mapping[str, Any]],
    seed: int,
    signals: cluster.StopRequests,
) -> Iterator[None]:
    """Brings `progress` up to date, and yields, after each step.

    An accelerator is given the next step's gradient first. That leaves the state as it is, so it works while hooks run.
    """
    runs_ahead = backend.current().runs_ahead
    clock = time.perf_counter()
    if (batch := next(batches, None)) is None:
        return
    state = progress.state
    step.compile(state, batch.micro_batches[0], hyperparams(progress.step + 1))
    totals = step.accumulate(state.adapter, batch.micro_batches, seed, progress.step + 1)
    while batch is not None:
        number, counts = progress.step + 1, batch.counts
        state, measured = step.update(state, totals, hyperparams(number))
        del totals
        signals.poll()
        batch = next(batches, None)
        if runs_ahead and batch:
            totals = step.accumulate(state.adapter, batch.micro_batches, seed, number + 1)

        metrics = {name: float(value) for name, value in measured.items()}
        if not all(map(math.isfinite, metrics.values())):
            raise DivergedError(
                f"Step {number} is not finite ({metrics}), so training stopped. The last good checkpoint is kept. "
                "Try a lower learning rate."
            )
        now = time.perf_counter()
        metrics["seconds"] = now - clock
        if step.compile_seconds:
            metrics["compile_seconds"] = step.compile_seconds
            step.compile_seconds = 0.0
        progress.state = state
        progress.step, progress.metrics, progress.stop = number, metrics | counts, bool(signals.read())
        yield
        if progress.stop:
            return
        clock = now if runs_ahead else time.perf_counter()
        if not runs_ahead and batch:
            totals = step.accumulate(state.adapter, batch.micro_batches, seed, number + 1)


def _micro_batched(batch: Tree | Batch, size: int | None, shards: int) -> Batch:
    if isinstance(batch, Batch):
        return batch
    rows = count_rows(batch)
    require(
        rows and {len(leaf) for leaf in jax.tree.leaves(batch)} == {rows}, "A batch's arrays need equally many rows."
    )
    parts = split_rows(batch, size or rows)
    for count in map(count_rows, parts):
        require(count % shards == 0, f"A micro-batch of {count} rows cannot be split evenly over {shards} devices.")
    return Batch(parts, {"examples": rows})

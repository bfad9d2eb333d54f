"""The training loop."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from doran_jax.data.order import batch_indices
from doran_jax.data.prefetch import map_ahead
from doran_jax.errors import DivergedError
from doran_jax.ops import allocator
from doran_jax.runs import adapter_stats
from doran_jax.runs.folder import RunFolder
from doran_jax.runs.metrics import Metrics
from doran_jax.tasks.task import Task, TrainingData
from doran_jax.training import cluster
from doran_jax.training.checkpoints import Saver, set_aside
from doran_jax.training.microbatch import MicroBatch
from doran_jax.training.optimizer import rates_at
from doran_jax.training.step import MicroBatches, Recipe, State, compiled_step
from doran_jax.trees import Tree

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loop:
    task: Task
    data: TrainingData
    micro: MicroBatch
    folder: RunFolder
    steps: int

    def run(self, base: Tree, state: State, done: int) -> State:
        """Takes the steps after `done`. On SIGTERM or Ctrl-C it saves, then exits with the signal's usual status."""
        config = self.task.config
        recipe = Recipe(self.task.model(self.micro.remat), self.task.loss, config.adapter)
        with contextlib.ExitStack() as stack:
            stop_signal = stack.enter_context(cluster.stop_requests())
            saver = stack.enter_context(Saver(self.folder.checkpoints))
            metrics = stack.enter_context(Metrics(self.folder, done, self.steps)) if cluster.is_leader() else None
            profiler = stack.enter_context(contextlib.ExitStack())
            clock = time.perf_counter()
            if not done:
                self._record_layers(0, base, state, metrics)
            for step, batch, counts in self._batches(done + 1):
                if config.profile and step == done + 3:
                    profiler.enter_context(jax.profiler.trace(os.fspath(self.folder.tensorboard)))
                rates = rates_at(step, self.steps, config.optim)
                batch, seeds = batch.on_devices(), np.array([config.seed % 2**32, step], np.uint32)
                if step == done + 1:
                    compiled_step().lower(recipe, base, state, batch, rates, seeds).compile()
                    allocator.release_pages()
                state, measured = compiled_step()(recipe, base, state, batch, rates, seeds)
                values = {name: float(value) for name, value in measured.items()}
                if not all(map(math.isfinite, values.values())):
                    stack.close()
                    if cluster.is_leader():
                        set_aside(self.folder.checkpoints, step - 1)
                    raise DivergedError(
                        f"Step {step} is not finite ({values}), so training stopped. The last good checkpoint is kept. "
                        "Try a lower --optim.learning-rate."
                    )
                self._record_layers(step, base, state, metrics)
                seconds, clock = time.perf_counter() - clock, time.perf_counter()
                if metrics is not None:
                    row = {"step": step, **values, "learning_rate": rates.learning_rate, "seconds": seconds, **counts}
                    metrics.report(row, logged=step % config.log_every == 0 or step == self.steps)
                if step == done + 5:
                    profiler.close()
                stopping = stop_signal()
                if stopping or step % config.checkpoint_every == 0 or step == self.steps:
                    if metrics is not None:
                        metrics.persist()
                    allocator.release_pages()  # Saving can then use the room that the step's scratch memory had.
                    saver.save(step, state)
                if stopping:
                    stack.close()
                    log.info(f"Stopped and saved at step {step}. The same command resumes.")
                    raise SystemExit(128 + stopping)
        return state

    def _record_layers(self, step: int, base: Tree, state: State, metrics: Metrics | None) -> None:
        if adapter_stats.is_recorded(step, self.steps):
            measured = adapter_stats.layer_statistics(base, state.adapter, self.task.config.adapter)
            if metrics is not None and measured:
                metrics.layers.add({"step": step, "kernels": measured})

    def _batches(self, first: int) -> Iterator[tuple[int, MicroBatches, dict[str, int]]]:
        """Prepares each batch while the one before it trains."""
        config, micro = self.task.config, self.micro

        def prepare(step: int) -> tuple[int, MicroBatches, dict[str, int]]:
            indices = batch_indices(len(self.data), config.batch_size, config.seed, step)
            batch = self.data.batch(indices, step, micro.row_multiple, micro.length)
            size = min(config.batch_size, len(self.data))
            return step, MicroBatches.of(batch, micro.total_rows, size, micro.halves), batch.counts

        return map_ahead(prepare, range(first, self.steps + 1))

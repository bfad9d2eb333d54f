"""`doran train`: starts or resumes a run, then evaluates it."""

import contextlib
import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import jax

from doran_jax.adapters.transform import overlay
from doran_jax.config import Config
from doran_jax.data.order import steps_per_epoch
from doran_jax.errors import require
from doran_jax.ops import allocator
from doran_jax.runs import lock
from doran_jax.runs.folder import RunFolder, results_of
from doran_jax.runs.identity import differences, model_identity
from doran_jax.runs.layout import KeptBase, Layout
from doran_jax.runs.loading import merge_in_place
from doran_jax.runs.loop import Loop
from doran_jax.tasks.registry import make_task
from doran_jax.tasks.resumable import UNSAVED
from doran_jax.tasks.task import Task, TrainingData
from doran_jax.training import checkpoints, cluster
from doran_jax.training.microbatch import MicroBatch, require_fit

log = logging.getLogger(__name__)


def train(config: Config, kept: KeptBase | None = None) -> dict[str, Any] | None:
    """Returns the contents of results.json, or None if there is no evaluation data.

    Runs that are given the same `kept` read their model's weights once.
    """
    require(config.model and config.data.train, "Give --model and --data.train, or a --config file that sets them.")
    cluster.start(config.cluster)
    config = config.with_defaults(workdir=f"runs/{Path(str(config.model)).name}-{config.adapter.method}")
    folder = RunFolder(str(config.workdir))
    with contextlib.ExitStack() as stack:
        with cluster.together():
            stored = folder.stored_record()
            if stored and stored["config"]["model"] == config.model:
                config = config.with_defaults(revision=stored["config"]["revision"])  # The hub's branch may have moved.
            task = make_task(config)
            layout = Layout(task)
            task.check_training_source()
            log.info(
                f"{layout.parameter_counts['trainable']:,} trainable parameters on {jax.device_count()} device(s)."
            )
            if cluster.is_leader():
                stack.enter_context(lock.exclusive(folder.path))
            data, held_out = task.training_data(), task.held_out_data()
            loop, done, results = _begin(layout, data, folder)

        if cluster.largest(results is not None) or (done == loop.steps and held_out is None):
            log.info(f"{folder.path} is finished, and is left as it is. `doran eval --run` evaluates it again.")
            return results

        stack.enter_context(jax.set_mesh(layout.devices))
        base = kept.load(layout) if kept else layout.load_base()
        stack.enter_context(allocator.reuse_pages())
        if done:
            log.info(f"Resuming after step {done}.")
            state = checkpoints.load_state(folder.checkpoints, done, layout.placed(layout.state))
        else:
            state = layout.initial_state(base)
            if held_out is not None and config.eval.before:
                log.info(
                    f"Before training: {task.evaluate(overlay(base, task.new_weights()), held_out, UNSAVED).summary}"
                )
        if done < loop.steps:
            state = loop.run(base, state, done)
        if held_out is None:
            log.info(f"Saved to {folder.path}. Nothing was evaluated: that takes --data.eval or --data.validate.")
            return None
        evaluation = task.evaluate(
            merge_in_place(base, state.adapter, task.config.adapter, bool(kept)), held_out, UNSAVED
        )
        results = results_of(evaluation, task.config, loop.steps)
        if cluster.is_leader():
            folder.write_evaluation(results, evaluation.predictions)
        log.info(f"After training: {evaluation.summary}\nSaved to {folder.path}.")
        return results


def total_steps(task: Task, data: TrainingData) -> int:
    config = task.config
    epochs = (config.epochs or 1) / config.data.fraction
    return config.steps or math.ceil(round(epochs * steps_per_epoch(len(data), config.batch_size), 6))


def _results_if_finished(folder: RunFolder, done: int) -> dict[str, Any] | None:
    """A run may lose all its checkpoints, to save space. If it has lost only the last, that one is made again."""
    results = folder.final_results()
    return results if results and done in (0, results["settings"]["step"]) else None


def _begin(layout: Layout, data: TrainingData, folder: RunFolder) -> tuple[Loop, int, dict[str, Any] | None]:
    """Checks this run against the folder's and records it. Returns it, the steps taken, and its results if finished."""
    task, micro = layout.task, layout.micro_batch(data)
    require_fit(micro, layout.memory, layout.capacity)
    record = {
        "config": dataclasses.asdict(task.config),
        "steps": total_steps(task, data),
        "parameters": layout.parameter_counts,
        "facts": task.metadata,
        "model": model_identity(task),
        "data": {"examples": len(data), "contents": data.fingerprint()},
    }
    stored, done = folder.stored_record(), checkpoints.latest_step(folder.checkpoints)
    results = _results_if_finished(folder, done)
    if stored and (done or results):
        changed = "\n".join(differences(stored, record))
        require(not changed, f"{folder.path} holds a different run:\n{changed}\nChoose another --workdir.")
        # Dropout's masks follow the micro-batches, so these are kept unless the devices or the overrides changed.
        same_overrides = Config.from_dict(stored["config"]).compute == task.config.compute
        if same_overrides and stored["micro_batch"]["shards"] == micro.shards:
            micro = MicroBatch(**stored["micro_batch"])
    loop = Loop(task, data, micro, folder, total_steps(task, data))
    if cluster.is_leader() and done < loop.steps and not results:
        folder.write_record(record | {"micro_batch": dataclasses.asdict(micro)})
    return loop, done, results

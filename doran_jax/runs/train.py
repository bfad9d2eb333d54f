"""`doran train`: starts or resumes a run, then evaluates it."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

from doran_jax.config import Config
from doran_jax.errors import require
from doran_jax.ops import allocator
from doran_jax.runs import lock, messages, reference, warm_start
from doran_jax.runs.batching import Batching
from doran_jax.runs.evaluation import evaluate_into
from doran_jax.runs.folder import RunFolder
from doran_jax.runs.layout import KeptBase, Layout
from doran_jax.runs.loading import Run, validated_rows
from doran_jax.runs.record import record_of, require_same_run, resolved_task, settings_to_train
from doran_jax.tasks.resumable import UNSAVED
from doran_jax.tasks.task import Task
from doran_jax.training import checkpoints, cluster
from doran_jax.training.adapter_stats import AdapterStats
from doran_jax.training.fit import fit
from doran_jax.training.hooks import Hook, Profile, Progress, Validation, validation_size
from doran_jax.training.metrics import Metrics
from doran_jax.training.optimizer import ADAMW, hyperparams_at
from doran_jax.trees import Tree

log = logging.getLogger(__name__)


def train(config: Config, kept: KeptBase | None = None) -> dict[str, Any] | None:
    """Does what `doran train` does. Returns the contents of results.json, or None if there is no evaluation data.

    Args:
        config: The run's settings.
        kept: Runs that are given the same one read their model's weights once.

    >>> settings = {"data.train": "builtin:bookings", "eval.limit": 2, "eval.loss_only": True}
    >>> train(Config("HuggingFaceTB/SmolLM2-135M", steps=1, batch_size=2).with_settings(settings))["examples"]
    2
    """
    cluster.start(config.cluster)
    allocator.release_programs()  # Those of earlier runs, as in a sweep.
    with contextlib.ExitStack() as stack:
        with cluster.together():
            given = settings_to_train(config)
            folder = RunFolder(given.run_folder)
            task = resolved_task(given.with_defaults(workdir=given.run_folder), folder.started_record())
            layout = Layout(task)
            check_lock = stack.enter_context(lock.exclusive(folder.path)) if cluster.is_leader() else lambda: None
            data, held_out = task.training_data(), task.held_out_data()
            config = task.config
            record = record_of(given, layout, data)
            if stored := folder.started_record():
                require_same_run(folder, stored, record)
            steps = record["steps"]
            size = validation_size(steps, config.eval.every, min(config.examples_per_step, len(data)))
            sample = None if config.eval.every == 0 else task.validation_sample(held_out, size)
            require(sample is not None or not config.eval.patience, "--eval.patience needs data to validate on.")

        results = cluster.from_leader(folder.final_results())
        if stored and _is_finished(folder, layout, steps, results, needs_results=held_out is not None):
            log.info(f"{folder.path} is finished, and is left as it is. `doran eval --run` evaluates it again.")
            return results
        log.info(messages.opening(layout, data, held_out, sample))
        batches = Batching.choose(layout, data, stored)
        with cluster.together():
            if cluster.is_leader():
                folder.write_record(record | batches.record)

        base = kept.load(layout) if kept else layout.load_base()
        if task.has_reference and config.init_from:
            _save_reference(folder, layout, base, resumes=bool(stored))
        hyperparams = functools.partial(hyperparams_at, steps=steps, config=config.optim)
        hooks: list[Hook] = [
            lambda progress: check_lock(),
            lambda progress: progress.metrics.update(learning_rate=hyperparams(progress.step)["learning_rate"]),
            *_hooks(task, folder, sample),
            _Start(task, folder, held_out),
        ]
        progress = fit(
            batches.loss,
            reference.with_reference(base, base, layout, folder),
            layout.initial_adapter(base),
            ADAMW,
            batches,
            config=config.adapter,
            steps=steps,
            hooks=hooks,
            mesh=layout.devices,
            hyperparams=hyperparams,
            seed=config.seed,
        )
        notes, results = progress.notes, None
        chosen_on = validated_rows(notes) if notes.get("stopped_early") else frozenset()
        run = Run(layout, progress.adapter, config.adapter, progress.step, chosen_on, base, folder)
        del progress  # Evaluation can use the optimizer's memory.
        if held_out is not None:
            evaluation = evaluate_into(folder, run, held_out, "train")
            results = evaluation.results
            log.info(f"After training: {evaluation.summary}")
        log.info("\n".join([*messages.closing(notes, folder.path), f"Saved to {folder.path}."]))
        return results


def _save_reference(folder: RunFolder, layout: Layout, base: Tree, resumes: bool) -> None:
    """The run keeps its own copy of an `--init-from` adapter, which may be deleted or trained further."""
    if not (resumes and cluster.from_leader(folder.reference.exists())):
        checkpoints.save_adapter(folder.reference, warm_start.warm_started(layout.initial_adapter(base), layout.task))


def _hooks(task: Task, folder: RunFolder, sample: Any) -> Iterator[Hook]:
    config = task.config
    if sample is not None:
        measure = functools.partial(task.validation_losses, sample=sample)
        yield Validation(measure, config.eval.every, config.eval.patience, task.row_digests(sample))
    yield Metrics(folder.path, config.log_every)
    yield AdapterStats(folder.layers)
    if config.profile:
        yield Profile(folder.tensorboard)
    yield checkpoints.Checkpoints(folder.checkpoints, config.checkpoint_every)


class _Start:
    """A hook that acts only at step 0, so that a resumed run does not need its `--init-from`."""

    def __init__(self, task: Task, folder: RunFolder, held_out: Any) -> None:
        self.task, self.folder, self.held_out = task, folder, held_out

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        task = self.task
        if not progress.step and task.config.init_from and task.has_reference:
            progress.adapter = checkpoints.load_adapter(self.folder.reference, progress.adapter)
        elif not progress.step and task.config.init_from:
            progress.adapter = warm_start.warm_started(progress.adapter, task)
        if not progress.step and task.config.eval.before and self.held_out is not None:
            log.info(f"Before training: {task.evaluate(progress.params, self.held_out, UNSAVED).summary}")
        yield

    def __call__(self, progress: Progress) -> None:
        pass


def _is_finished(
    folder: RunFolder, layout: Layout, steps: int, results: dict[str, Any] | None, needs_results: bool
) -> bool:
    """A run may lose all its checkpoints, to save space. If its last one is lost or damaged, that is made again."""
    if needs_results and not results:
        return False
    latest = cluster.from_leader(checkpoints.latest_step(folder.checkpoints))
    if not latest:
        return True
    try:
        stopped_early = checkpoints.read_notes(folder.checkpoints, latest).get("stopped_early")
        if latest < steps and not stopped_early:
            return False
        checkpoints.load_adapter(folder.checkpoints / str(latest), layout.placed(layout.adapter))
    except checkpoints.DamagedError:
        return False
    return True

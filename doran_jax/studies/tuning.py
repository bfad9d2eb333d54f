"""`doran tune`: finds a learning rate with a few short runs, and then trains at it."""

import logging
import math
from collections.abc import Callable
from typing import Any

from doran_jax.config import Config
from doran_jax.errors import DivergedError, require
from doran_jax.runs.batching import total_steps
from doran_jax.runs.folder import RunFolder
from doran_jax.runs.layout import KeptBase
from doran_jax.runs.record import resolved_task, settings_to_train
from doran_jax.runs.train import train
from doran_jax.studies.designs import RATE
from doran_jax.studies.grid import Sweep
from doran_jax.studies.sweep import finished_sweep
from doran_jax.training import cluster

log = logging.getLogger(__name__)

LEAST_STEPS = 50
VALIDATED_ROWS = 256
MOST_RATES = 8
TIE = 0.02
"""Of losses that are this close, the lower rate's wins, since the longer run bears a high rate less well."""


def tune(config: Config) -> dict[str, Any] | None:
    """As `train`. The short runs are a sweep in the run's `tuning` folder, and never see the test data."""
    cluster.start(config.cluster)
    with cluster.together():
        given = settings_to_train(config)
        folder = RunFolder(given.run_folder)
        if stored := folder.started_record():
            require(folder.tuning.exists(), f"{folder.path} holds a run that was not tuned. Choose another --workdir.")
    if stored:
        return train(config.with_settings({RATE: stored["config"]["optim"]["learning_rate"]}))
    with cluster.together():
        task = resolved_task(given, None)
        steps = total_steps(task, task.training_data())
        task.held_out_data()  # A bad file is found now, and not after the short runs.
        require(task.config.optim.learning_rate, "--optim.learning-rate is where tuning starts, so it cannot be 0.")
    short = _short_run(config, task.config, steps).with_given(workdir=str(folder.tuning))
    kept = KeptBase()

    def losses_at(rates: list[float]) -> list[float]:
        sweep = Sweep(short, tune={RATE: rates}, seeds=(), metric="loss")
        results, (cell,) = finished_sweep(sweep, kept=kept)
        losses = (results.validation_score(candidate, "loss") for candidate in cell.candidates)
        return [math.inf if loss is None else loss for loss in losses]

    rate = best_rate(losses_at, task.config.optim.learning_rate or 0)
    return train(config.with_settings({RATE: rate}), kept)


def best_rate(losses_at: Callable[[list[float]], list[float]], start: float) -> float:
    """Doubles or halves the rate for as long as the best is at an edge of those tried."""
    rates = [start / 2, start, start * 2]
    while True:
        losses = dict(zip(rates, losses_at(rates), strict=True))
        best = min(rates, key=losses.__getitem__)
        if best not in (rates[0], rates[-1]) or len(rates) == MOST_RATES:
            break
        rates = sorted([*rates, best / 2 if best == rates[0] else best * 2])
    if math.isinf(losses[best]):
        raise DivergedError(f"Every learning rate from {rates[0]:g} to {rates[-1]:g} diverged.")
    chosen = next(rate for rate in rates if losses[rate] <= losses[best] * (1 + TIE))
    lines = [f"  {rate:<12g}{loss:.4f}" + "  chosen" * (rate == chosen) for rate, loss in losses.items()]
    if best in (rates[0], rates[-1]):
        lines.append("The best is at an edge. To look further, give it as --optim.learning-rate, in a new --workdir.")
    log.info("\n".join(["Validation loss at each learning rate:", *lines]))
    return chosen


def _short_run(config: Config, resolved: Config, steps: int) -> Config:
    """A tenth of the run, with the whole run's batch size."""
    settings = {
        "steps": min(max(steps // 10, LEAST_STEPS), steps),
        "batch_size": resolved.batch_size,
        "optim.warmup_steps": None,
        "profile": False,
        "eval.every": 0,
        "eval.patience": None,
        "eval.before": False,
        "eval.loss_only": True,
        "eval.limit": VALIDATED_ROWS,
    }
    return config.with_settings(settings)

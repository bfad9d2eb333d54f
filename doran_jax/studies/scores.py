"""A sweep's test results, gathered by row, column and seed."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from doran_jax.data.text.commonsense import TASKS
from doran_jax.studies.folder import SweepFolder
from doran_jax.studies.grid import Cell, Settings

BySeed = dict[int, float]
AVERAGE = "Average"


def describe(settings: Settings) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items())


@dataclass
class Row:
    """One variant at one point of the grid."""

    variant: str
    point: Settings
    scores: dict[str, BySeed] = field(default_factory=dict)
    shares: list[float] = field(default_factory=list)
    """Percent of all parameters that train, on each task."""
    seeds: int = 0
    diverged: int = 0

    @property
    def label(self) -> str:
        return f"{self.variant}, {describe(self.point)}" if self.point else self.variant

    def mean_of(self, columns: Iterable[str]) -> BySeed:
        """Only for the seeds that have every column."""
        own = [self.scores.get(column, {}) for column in columns]
        seeds = [seed for seed in range(self.seeds) if own and all(seed in scores for scores in own)]
        return {seed: statistics.fmean(scores[seed] for scores in own) for seed in seeds}


def gather(folder: SweepFolder, cells: list[Cell], chosen_by: str, metric: str) -> tuple[list[Row], list[str]]:
    """The rows, and their columns: the tasks, or the parts of a single multiple-choice benchmark."""
    rows: dict[tuple[str, str], Row] = {}
    tasks = list(dict.fromkeys(cell.task for cell in cells))
    for cell in cells:
        row = rows.setdefault((cell.variant, describe(cell.point)), Row(cell.variant, cell.point))
        row.seeds, chosen = len(cell.candidates[0].test), folder.chosen(cell, chosen_by)
        outcomes = {name: folder.outcome(name) for name in (chosen.test if chosen else ())}
        row.diverged += sum(outcome.diverged for outcome in outcomes.values())
        for seed, outcome in enumerate(outcomes.values()):
            for column, score in _scores(outcome.results or {}, metric, cell.task, len(tasks) == 1).items():
                row.scores.setdefault(column, {})[seed] = score
        if finished := next((name for name, outcome in outcomes.items() if outcome.results), None):
            counts = folder.run(finished).read_record()["parameters"]
            row.shares.append(100 * counts["trainable"] / counts["all"])
    found = list(dict.fromkeys(column for row in rows.values() for column in row.scores))
    return list(rows.values()), found if found and len(tasks) == 1 else tasks


def in_units(score: float, metric: str) -> float:
    return 100 * score if metric == "accuracy" else score


def _scores(results: Mapping[str, Any], metric: str, task: str, in_parts: bool) -> dict[str, float]:
    if metric not in results:
        return {}
    if in_parts and metric == "accuracy" and "protocols" in results:
        parts = next(iter(results["protocols"].values()))["tasks"]
        return {TASKS.get(part, part): in_units(own[metric], metric) for part, own in parts.items()}
    return {task: in_units(results[metric], metric)}

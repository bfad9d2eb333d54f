"""The plots of a sweep's report."""

import statistics
from collections import defaultdict
from typing import Any

from doran_jax.studies.folder import SweepFolder
from doran_jax.studies.grid import Cell
from doran_jax.studies.intervals import Estimate
from doran_jax.studies.page import Page
from doran_jax.studies.scores import AVERAGE, Row, in_units
from doran_jax.studies.sweep_tables import numeric

UNITS = {"accuracy": "accuracy, %", "loss": "loss"}
MARKERS = "osD^vPX"


def comparison(page: Page, rows: list[Row], tasks: list[str], metric: str) -> None:
    with page.plot("comparison") as (axes,):
        for place, row in enumerate(rows):
            scores = list(row.mean_of(tasks).values())
            mean, margin = Estimate.of(scores)
            axes.errorbar(mean, place, xerr=margin, fmt="|", color="C0", markersize=12, capsize=3)
            axes.plot(scores, [place] * len(scores), ".", color="black")
        axes.set_yticks(range(len(rows)), [row.label for row in rows])
        axes.set(xlabel=f"Test {UNITS[metric]}: seeds, mean and 95% interval", ylim=(len(rows) - 0.5, -0.5))


def grid_curves(page: Page, rows: list[Row], tasks: list[str], metric: str) -> None:
    """Test scores along each numeric axis of the grid: the paper's Figures 2 and 3 when that is `data.fraction`."""
    parts = {AVERAGE if len(tasks) > 1 else tasks[0]: tasks} | {task: [task] for task in tasks}
    for setting in numeric(rows[0].point):
        page.heading("Sample efficiency" if setting == "data.fraction" else f"Test {metric} against {setting}")
        with page.plot(f"test_by_{setting}", len(parts)) as panels:
            for axes, (title, columns) in zip(panels, parts.items(), strict=True):
                curves: dict[str, dict[float, Estimate]] = defaultdict(dict)
                for row in rows:
                    rest = Row(row.variant, {name: value for name, value in row.point.items() if name != setting})
                    curves[rest.label][row.point[setting]] = Estimate.of(list(row.mean_of(columns).values()))
                _draw(axes, curves, setting, f"Test {UNITS[metric]}", legend=axes is panels[0])
                axes.set_title(title)


def sensitivity(page: Page, folder: SweepFolder, cells: list[Cell], metric: str) -> None:
    """Validation scores along each tuned setting, with the others at their best, averaged over tasks."""
    best, tasks = max if metric == "accuracy" else min, {cell.task for cell in cells}
    for setting in dict.fromkeys(name for cell in cells for name in numeric(cell.candidates[0].settings)):
        found: dict[tuple[str, float], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for cell, candidate in ((own, candidate) for own in cells for candidate in own.candidates):
            score = folder.validation_score(candidate, metric)
            if score is not None and setting in numeric(candidate.settings):
                found[Row(cell.variant, cell.point).label, candidate.settings[setting]][cell.task].append(score)
        curves: dict[str, dict[float, Estimate]] = defaultdict(dict)
        for (label, value), by_task in found.items():
            if by_task.keys() == tasks:
                curves[label][value] = Estimate.of([in_units(statistics.fmean(map(best, by_task.values())), metric)])
        if curves:
            page.heading(f"Sensitivity to {setting}")
            page.text("Other tuned settings are at their best. A value that diverged has no point.")
            with page.plot(f"validation_by_{setting}") as (axes,):
                _draw(axes, curves, setting, f"Validation {UNITS[metric]}", legend=True)
                axes.set_yscale("log" if metric == "loss" else "linear")


def _draw(axes: Any, curves: dict[str, dict[float, Estimate]], setting: str, title: str, legend: bool) -> None:
    lines = []
    for index, points in enumerate(curves.values()):
        values = sorted(points)
        means, margins = zip(*(points[value] for value in values), strict=True)
        lines.append(
            axes.errorbar(values, means, margins, marker=MARKERS[index % len(MARKERS)], markersize=4, capsize=3)
        )
    positive = all(value > 0 for points in curves.values() for value in points)
    axes.set(xlabel=setting, ylabel=title, xscale="log" if positive else "linear")
    if legend:
        axes.figure.legend(lines, list(curves), loc="outside right upper")

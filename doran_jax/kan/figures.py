"""The plots that the `doran kan` commands write."""

from pathlib import Path
from typing import Any

import numpy as np

from doran_jax.kan.columns import Column, Columns, column_of_feature, features_of, take_rows
from doran_jax.kan.model import Model
from doran_jax.kan.problems import Problem
from doran_jax.kan.theorems import WIDTHS, Verification
from doran_jax.kan.training import Trained
from doran_jax.plots import panels

RESOLUTION = 80
MOST_EFFECTS = 17
AVERAGED_ROWS, DRAWN_ROWS = 200, 25


def plot_losses(path: Path, trained: Trained) -> None:
    with panels(path) as (axes,):
        _losses(axes, trained.losses, trained.predicted_losses)


def plot_fit(path: Path, trained: Trained, table: Columns, target: str) -> None:
    """Predicted against true values, then the effect of each input, the strongest first."""
    assert trained.held_out is not None
    model, report = trained.model, trained.results["columns"]
    shown = sorted(model.used, key=lambda column: -report[column.name]["effect"])[:MOST_EFFECTS]
    rows = np.random.default_rng(0).permutation(len(next(iter(table.values()))))[:AVERAGED_ROWS]
    sample = features_of(model.columns, model.read(take_rows(table, rows)))
    with panels(path, len(shown) + 1) as (first, *effects):
        true, predicted = trained.held_out
        first.axline((true.mean(), true.mean()), slope=1, color="k", linewidth=0.8)
        first.plot(true, predicted, ".", alpha=0.6)
        first.set(title="Held-out rows", xlabel=f"True {target}", ylabel=f"Predicted {target}")
        for axes, column in zip(effects, shown, strict=True):
            _effect(axes, model, column, table[column.name], sample)
            axes.set(title=f"Effect {report[column.name]['effect']:.3g}", xlabel=column.name, ylabel=target)
            axes.sharey(effects[0])


def _effect(axes: Any, model: Model, column: Column, values: np.ndarray, sample: np.ndarray) -> None:
    """Predictions as one input varies and the others stay: their mean, and single rows, which show interactions."""
    if column.levels is None:
        known = np.unique(values[~np.isnan(values)])
        grid = known if len(known) <= RESOLUTION else np.linspace(known[0], known[-1], RESOLUTION)
        positions = grid
    else:
        grid = np.array(sorted(column.levels[:MOST_EFFECTS]), values.dtype)
        positions = np.arange(len(grid))
        axes.set_xticks(positions, [level[:16] or "(empty)" for level in grid], rotation=30, ha="right")
    varied = np.tile(sample, (len(grid), 1, 1))
    varied[..., column_of_feature(model.columns) == model.columns.index(column)] = column.features(grid)[:, None]
    curves = model.of_features(np.concatenate(varied)).reshape(len(grid), -1)
    axes.plot(positions, curves[:, :DRAWN_ROWS], color="C0", alpha=0.15, linewidth=0.8)
    axes.plot(positions, curves.mean(1), "-" if column.levels is None else "o", color="C1", linewidth=2.5)


def plot_solution(path: Path, trained: Trained, problem: Problem) -> None:
    """Over time and space; with more coordinates, over the first two at the final time, with the rest central."""
    (low, high), names = problem.box, trained.model.inputs
    shown = [0, 1] if len(names) == 2 else [1, 2]
    grid = np.meshgrid(*(np.linspace(low[axis], high[axis], RESOLUTION) for axis in shown))
    points = np.tile([high[0], *(low + high)[1:] / 2], (RESOLUTION**2, 1))
    points[:, shown] = np.reshape(grid, (2, -1)).T
    when = "" if len(names) == 2 else f" at t = {high[0]:g}"
    fields = {f"Solution{when}": trained.model(points)}
    if problem.solution is not None:
        fields[f"Error{when}"] = trained.model(points) - problem.evaluate("solution", points)
    with panels(path, len(fields) + 1) as (*maps, last):
        for axes, (title, values) in zip(maps, fields.items(), strict=True):
            reach = np.abs(values).max()
            image = axes.pcolormesh(*grid, values.reshape(RESOLUTION, -1), cmap="RdBu_r", vmin=-reach, vmax=reach)
            axes.figure.colorbar(image, ax=axes, format="{x:.2g}")
            axes.set(title=title, xlabel=names[shown[0]], ylabel=names[shown[1]])
            axes.grid(False)
            axes.locator_params(nbins=5)
        _losses(last, trained.losses, trained.predicted_losses)


def plot_verification(path: Path, verification: Verification) -> None:
    with panels(path, len(verification.curves) + 1) as (*runs, last):
        for axes, (name, curve) in zip(runs, verification.curves.items(), strict=True):
            axes.plot(curve.bound, "k", label="The theorem's bound")
            _losses(axes, curve.loss, curve.predicted)
            axes.set_title(name + f", worst of {curve.starts} starts" * (curve.starts > 1))
        last.plot(WIDTHS, verification.concentration, "o-", label="||G(0) - G_inf|| / ||G_inf||")
        last.plot(WIDTHS, verification.drift, "s-", label="||G(t) - G(0)|| / ||G(0)||")
        last.plot(
            WIDTHS, verification.concentration[0] * np.divide(WIDTHS, WIDTHS[0]) ** -0.5, "k:", label="Slope -0.5"
        )
        last.set(xscale="log", yscale="log", xlabel="Width", title="Concentration and drift")
        last.legend()


def _losses(axes: Any, losses: np.ndarray, predicted: np.ndarray | None) -> None:
    axes.plot(np.maximum(losses, 1e-32), color="C0", label="Measured")
    if predicted is not None:
        axes.plot(np.maximum(predicted, 1e-32), "--", color="C1", label="GD, predicted from G(0)")
        axes.legend()
    axes.set(yscale="log", xlabel="Step", ylabel="Training loss")

"""Regression."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from doran_jax.errors import require
from doran_jax.kan.columns import (
    Column,
    Columns,
    as_columns,
    as_target,
    column_of_feature,
    features_of,
    is_mapping,
    is_text,
    row_groups,
    take_rows,
)
from doran_jax.kan.convergence import near_duplicates
from doran_jax.kan.levenberg import LeastSquares, blas_threads, levenberg_marquardt
from doran_jax.kan.model import Piece, Regression, Scaling
from doran_jax.kan.regularising import EvidencePenalty, clearly_lower
from doran_jax.kan.residuals import Points, jacobian, residuals
from doran_jax.kan.selection import relevant_inputs, weak_effects
from doran_jax.kan.settings import Architecture, Training
from doran_jax.kan.training import LM_STEPS, Trained, by_descent, gentle_start, narrow_network, outcome

HELD_OUT_SHARE = 0.2
LEAST_ROWS = 10
MOST_FEATURES, MOST_FEATURE_CELLS = 2000, 25_000_000
MOST_FITS = 3
WIDTHS = (6, 12, 24)
WIDER_MUST_REACH = 0.85
"""Of the narrower network's squared error. The leave-one-out estimate flatters the wider one more."""
LM_TOLERANCE = 5e-3
ROUNDING = 1e-12
EFFECT_ROWS = 2000


def fit(
    x: Any,
    y: ArrayLike,
    held_out: tuple[Any, ArrayLike] | None = None,
    architecture: Architecture | None = None,
    training: Training | None = None,
) -> Trained:
    """Fits `y` to the rows of `x`, in any units.

    `x` is `[rows, inputs]`, or a mapping of names to columns of numbers or text, such as a DataFrame. NaN is a missing
    cell, and a row without its `y` is left out. Without `held_out` data, a fifth of the rows is set aside for that.
    """
    training = training or Training()
    table = as_columns(x)
    y = as_target(y, table)
    _, distinct = np.unique(row_groups([y, *table.values()]), return_index=True)
    unusable = {name: reason for name, values in table.items() if (reason := _why_unusable(values[distinct]))}
    usable = [name for name in table if name not in unusable]
    require(usable, "No column can be an input. " + " ".join(f"{name}: {why}." for name, why in unusable.items()))
    rows = np.flatnonzero(~np.isnan(y))
    without_target = len(y) - len(rows)
    if held_out is None:
        aside = _set_aside(row_groups([y[rows], *(table[name][rows] for name in usable)]), training.seed)
        test_rows, rows = rows[aside], rows[~aside]
        test_table, test_y = table, y
    else:
        test_table = as_columns(held_out[0], list(table))
        absent = [name for name in usable if name not in test_table]
        require(not absent, f"The held-out rows have no column {', '.join(absent)}.")
        test_y = as_target(held_out[1], test_table)
        test_rows = np.flatnonzero(~np.isnan(test_y))
        without_target += len(test_y) - len(test_rows)
    require(len(rows) > 1 and len(test_rows), "There must be at least two rows to train on, and one held out.")
    table, y = take_rows(table, rows), y[rows]
    test_table, test_y = take_rows(test_table, test_rows), test_y[test_rows]

    columns = [Column(name, fill=[0.0]) if name in unusable else Column.of(name, table[name]) for name in table]
    count = len(column_of_feature(columns))
    require(
        count <= MOST_FEATURES and count * len(y) <= MOST_FEATURE_CELLS,
        f"{count:,} inputs, with one for each level of a category, on {len(y):,} rows is past the limits of "
        f"{MOST_FEATURES:,} inputs and {MOST_FEATURE_CELLS:,} for the product. Choose some with --inputs.",
    )
    features, test_features = (
        features_of(columns, values | {name: np.zeros(size) for name in unusable})
        for values, size in ((table, len(y)), (test_table, len(test_y)))
    )
    with jax.enable_x64():
        train = _by_levenberg if training.optimizer == "lm" else _by_descent
        trained = train(features, y, architecture or Architecture(), training)
    model = dataclasses.replace(trained.model, inputs=tuple(table) if is_mapping(x) else (), columns=columns)

    scaled = Scaling.of(features, y).inputs(features)
    slopes, intercept = _least_squares(features, y)
    groups = row_groups(
        [np.concatenate([y, test_y]), *(np.concatenate([table[name], test_table[name]]) for name in usable)]
    )
    predicted = model.of_features(test_features)
    results = {
        "rmse": _rmse(predicted, test_y),
        "linear_rmse": _rmse(test_features @ slopes + intercept, test_y),
        "train_rmse": _rmse(model.of_features(features), y),
        "train_rows": len(y),
        "held_out_rows": len(test_y),
        "held_out_rows_in_training": int(np.isin(groups[len(y) :], groups[: len(y)]).sum()),
        "rows_without_target": without_target,
        "near_duplicates": [rows[list(pair)].tolist() for pair in near_duplicates(scaled)],
        "columns": _column_report(model, table, features, unusable),
    }
    return Trained(model, trained.losses, trained.predicted_losses, results | trained.results, (test_y, predicted))


def _why_unusable(values: np.ndarray) -> str | None:
    if len(np.unique(values)) == 1:
        return "the same in every row"
    if is_text(values):
        present = values[values != ""]
        if 2 * len(np.unique(present)) > max(len(present), LEAST_ROWS):
            return f"an identifier, or other text that seldom repeats, such as {present[0][:40]!r}"
    return None


def _set_aside(groups: np.ndarray, seed: int) -> np.ndarray:
    """A mask of the held-out rows, which takes or leaves equal rows together."""
    count = int(groups.max(initial=-1)) + 1
    require(count >= LEAST_ROWS, f"{count} distinct rows are too few to set some aside. Give more, or held-out data.")
    return np.isin(groups, np.random.default_rng(seed).permutation(count)[: round(HELD_OUT_SHARE * count)])


def _by_descent(x: np.ndarray, y: np.ndarray, architecture: Architecture, training: Training) -> Trained:
    scaling = Scaling.of(x, y)
    return by_descent(scaling.points(x, y), (len(x),), scaling, architecture, training)


def _by_levenberg(x: np.ndarray, y: np.ndarray, architecture: Architecture, training: Training) -> Trained:
    """Each fit may leave a residual in which a weaker input stands out, and is then repeated with that input."""
    _, distinct, counts = np.unique(row_groups([y, *x.T]), return_index=True, return_counts=True)
    repeats = int(counts.min())
    chosen: list[int] = []
    pieces: list[Piece] = []
    losses, nonlinear, residual = [1.0], np.zeros_like(y), y
    for _ in range(MOST_FITS):
        found = relevant_inputs(x, residual, repeats) if len(chosen) < x.shape[1] else set()
        if found <= set(chosen):
            break
        chosen = sorted(found.union(chosen))
        slopes, intercept = _least_squares(x[:, chosen], y)
        beyond_linear = y - x[:, chosen] @ slopes - intercept
        if beyond_linear.std() <= ROUNDING * y.std():
            residual = np.zeros_like(y)
            break
        # Equal rows are one heavier point, so that none is taken as evidence for another.
        pieces, losses = _fit_network(x[distinct][:, chosen], beyond_linear[distinct], counts, architecture, training)
        nonlinear = sum((piece(x[:, chosen]) for piece in pieces), np.zeros_like(y))
        residual = beyond_linear - nonlinear

    others = sorted(set(range(x.shape[1])) - set(chosen))
    slopes = np.zeros(x.shape[1])
    slopes[others] = weak_effects(x[:, chosen], x[:, others], residual, repeats)
    slopes[chosen], intercept = _least_squares(x[:, chosen], y - nonlinear - x @ slopes)
    model = Regression((), [], pieces, chosen, slopes.tolist(), intercept)
    return Trained(model, np.array(losses), results=outcome(losses))


def _fit_network(
    x: np.ndarray, y: np.ndarray, counts: np.ndarray, architecture: Architecture, training: Training
) -> tuple[list[Piece], list[float]]:
    """Widens while that clearly lowers the leave-one-out error. Returns the best network, or none, and its losses."""
    count, inputs = x.shape
    scaling = Scaling.of(x, y)._replace(shift=0.0)
    points = Points(scaling.inputs(x), y / scaling.scale, np.sqrt(counts / counts.sum()))
    least = (points.weight * points.target) ** 2
    best: tuple[list[Piece], list[float]] = [], [float(least.sum())]
    for network in dict.fromkeys(narrow_network(architecture, count, inputs, width) for width in WIDTHS):
        problem = LeastSquares(functools.partial(residuals, network), functools.partial(jacobian, network))
        start = gentle_start(network, inputs, training.seed)
        penalty = EvidencePenalty(network, inputs, count)
        losses = []
        with blas_threads(count, len(penalty.weights)):
            for step in levenberg_marquardt(problem, start, points, training.steps or LM_STEPS, LM_TOLERANCE, penalty):
                losses.append(step.loss)
            misses = np.asarray(residuals(network, step.params, points))
            errors = penalty.leave_one_out(misses, np.asarray(jacobian(network, step.params, points))) ** 2
        if not clearly_lower(errors, least):
            break
        best = [Piece(network, step.params, scaling)], losses
        least = WIDER_MUST_REACH * errors
    return best


def _least_squares(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """The slopes and the intercept."""
    centre, spread = x.mean(0), np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
    slopes = np.linalg.lstsq((x - centre) / spread, y - y.mean(), rcond=1e-10)[0] / spread
    return slopes, float(y.mean() - centre @ slopes)


def _column_report(model: Any, table: Columns, features: np.ndarray, unusable: dict[str, str]) -> dict[str, Any]:
    """What was done with each column. Its effect is how far the prediction moves when it is shuffled, over root 2."""
    draw = np.random.default_rng(0)
    sample = features[draw.permutation(len(features))[:EFFECT_ROWS]]
    predicted = model.of_features(sample)
    report: dict[str, Any] = {}
    for index, column in enumerate(model.columns):
        if column not in model.used:
            report[column.name] = {"use": f"left out: {unusable.get(column.name, 'no effect was found')}"}
            continue
        mask = column_of_feature(model.columns) == index
        shuffled = np.where(mask, np.roll(sample, 1, axis=0), sample)
        use = column.describe(table[column.name])
        if not mask[model.network_inputs].any():
            use += "; weak, so only linear"
        report[column.name] = {"use": use, "effect": _rmse(model.of_features(shuffled), predicted) / 2**0.5}
    return report


def _rmse(predicted: np.ndarray, true: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(predicted - true))))

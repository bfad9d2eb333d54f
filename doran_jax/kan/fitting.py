"""Regression."""

import dataclasses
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
from doran_jax.kan.model import Scaling
from doran_jax.kan.regression import least_squares, train_regression
from doran_jax.kan.settings import Architecture, Training
from doran_jax.kan.training import Trained, by_descent

HELD_OUT_SHARE = 0.2
LEAST_ROWS = 10
MOST_FEATURES, MOST_FEATURE_CELLS = 2000, 25_000_000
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
    usable = [name for name, values in table.items() if not (name in unusable and is_text(values))]
    require(
        len(unusable) < len(table),
        "No column can be an input. " + " ".join(f"{name}: {why}." for name, why in unusable.items()),
    )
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

    columns = [Column.of(name, table[name]) if name in usable else Column(name, fill=[]) for name in table]
    count = len(column_of_feature(columns))
    require(
        count <= MOST_FEATURES and count * len(y) <= MOST_FEATURE_CELLS,
        f"{count:,} inputs, with one for each level of a category, on {len(y):,} rows is past the limits of "
        f"{MOST_FEATURES:,} inputs and {MOST_FEATURE_CELLS:,} for the product. Choose some with --inputs.",
    )
    features, test_features = features_of(columns, table), features_of(columns, test_table)
    with jax.enable_x64():
        train = train_regression if training.optimizer == "lm" else _by_descent
        trained = train(features, y, architecture or Architecture(), training)
    model = dataclasses.replace(trained.model, inputs=tuple(table) if is_mapping(x) else (), columns=columns)

    scaled = Scaling.of(features, y).inputs(features)
    slopes, intercept = least_squares(features, y)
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

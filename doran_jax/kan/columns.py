"""How a column of numbers or of categories, with or without gaps, becomes features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from doran_jax.errors import require

MOST_LEVELS = 100

Columns = dict[str, np.ndarray]
"""Floats with NaN for a missing number, or text."""


@dataclass(frozen=True)
class Column:
    name: str
    levels: Sequence[str] | None = None
    """Of a category, the commonest first, each with a feature. None for numbers."""
    fill: Sequence[float | None] = (None,)
    """The features of a missing number, or of a level that is not listed. A last, extra one marks such cells.
    Empty for a column that is no input at all."""

    @classmethod
    def of(cls, name: str, values: np.ndarray) -> "Column":
        """A gap gets the median. An unknown level joins the rare ones if there are any, and else the commonest."""
        if not is_text(values):
            gaps = np.isnan(values)
            median = 0.0 if gaps.all() else float(np.median(values[~gaps]))
            return cls(name, fill=[median, 1.0] if gaps.any() else [median])
        levels, counts = np.unique(values, return_counts=True)
        common = levels[np.argsort(-counts, kind="stable")[:MOST_LEVELS]].tolist()
        stand_in = MOST_LEVELS if len(levels) > MOST_LEVELS else 0
        return cls(name, common, np.eye(max(len(common), stand_in + 1))[stand_in].tolist())

    def features(self, values: np.ndarray) -> np.ndarray:
        """`[rows, len(fill)]`."""
        filled = self.is_filled(values)
        known = np.column_stack([values] if self.levels is None else [values == level for level in self.levels])
        known = np.pad(known, ((0, 0), (0, len(self.fill) - known.shape[1])))
        return np.where(filled[:, None], np.array(self.fill, float), known)

    def is_filled(self, values: np.ndarray) -> np.ndarray:
        expected, given = ("numbers" if self.levels is None else "text"), ("text" if is_text(values) else "numbers")
        require(expected == given, f"{self.name} was fitted as {expected}, and is now {given}.")
        return np.isnan(values) if self.levels is None else ~np.any([values == level for level in self.levels], 0)

    def placeholder(self, rows: int) -> np.ndarray:
        """For a column that a model does not use."""
        return np.zeros(rows) if self.levels is None else np.full(rows, "", np.dtypes.StringDType())

    def describe(self, values: np.ndarray) -> str:
        filled = int(self.is_filled(values).sum())
        if self.levels is None:
            return "a number" + f", with {filled} missing cells marked and set to the median" * bool(filled)
        return f"a category of {len(self.levels)} levels" + f", and {filled} cells of rarer ones" * bool(filled)


def features_of(columns: Sequence[Column], values: Columns) -> np.ndarray:
    return np.hstack([column.features(values[column.name]) for column in columns if column.fill])


def column_of_feature(columns: Sequence[Column]) -> np.ndarray:
    return np.repeat(np.arange(len(columns)), [len(column.fill) for column in columns])


def is_mapping(x: Any) -> bool:
    return isinstance(x, Mapping) or hasattr(x, "columns")


def as_columns(x: Any, names: Sequence[str] | None = None) -> Columns:
    """From a mapping of names to columns, such as a DataFrame, or from `[rows, inputs]` in the order of `names`."""
    if is_mapping(x):
        columns = {str(name).strip().casefold(): as_column(x[name], str(name)) for name in x}
        require(len(columns) == len(x.keys()), "Two columns have the same name.")
        lengths = {len(values) for values in columns.values()}
        require(len(lengths) == 1 and 0 not in lengths, "Expected columns that all have the same number of rows.")
        if names and list(names) == positional_names(len(columns)):
            return dict(zip(names, columns.values(), strict=True))
        return columns
    rows = np.asarray(x, np.float64)
    require(rows.ndim in (1, 2) and rows.size, f"Expected [rows, inputs], not {list(rows.shape)}.")
    rows = rows.reshape(len(rows), -1)
    names = names or positional_names(rows.shape[1])
    require(rows.shape[1] == len(names), f"Expected [rows, {len(names)}], not {list(np.shape(x))}.")
    return {name: as_column(values, f"Input {name}") for name, values in zip(names, rows.T, strict=True)}


def positional_names(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def as_target(y: ArrayLike, x: Columns) -> np.ndarray:
    target, rows = as_column(y, "y"), len(next(iter(x.values())))
    require(len(target) == rows and not is_text(target), f"y must be one number for each of the {rows} rows of x.")
    return target


def as_column(values: ArrayLike, name: str) -> np.ndarray:
    column = np.asarray(values)
    require(column.ndim and column.size == len(column), f"{name} must have one value for each row.")
    column = column.ravel()
    if column.dtype == object and any(isinstance(value, str) for value in column):
        column = np.array(["" if value is None or str(value) in ("nan", "<NA>") else str(value) for value in column])
    if column.dtype.kind in "TU":
        return column.astype(np.dtypes.StringDType())
    column = column.astype(np.float64)
    require(not np.isinf(column).any(), f"{name} is infinite in row {np.isinf(column).argmax()}.")
    return column


def is_text(values: np.ndarray) -> bool:
    return values.dtype.kind == "T"


def take_rows(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def row_groups(columns: Sequence[np.ndarray]) -> np.ndarray:
    """A number for each row, which equal rows share. They count up in the order of first appearance."""
    groups = np.zeros(len(columns[0]), np.int64)
    for values in columns:
        codes = np.unique(values, return_inverse=True)[1]
        _, first, groups = np.unique(groups * len(groups) + codes, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[groups]

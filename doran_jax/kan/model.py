"""Trained models, in the user's own units: a regression on a table, and the solution of a PDE."""

import abc
import dataclasses
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from doran_jax.errors import require
from doran_jax.files import read_versioned, write_json
from doran_jax.kan.columns import Column, Columns, as_columns, column_of_feature, features_of, positional_names
from doran_jax.kan.network import KAN, Params
from doran_jax.kan.residuals import Points
from doran_jax.kan.settings import Architecture

FORMAT = 2
FILE = "model.json"
REACH = 1.1
"""A network's scaled inputs are clipped to this, since polynomials run wild beyond the data."""
ROWS_AT_ONCE = 2048


class Scaling(NamedTuple):
    """`(x - centre) / radius` lies in [-1, 1], and the network gives `(y - shift) / scale`."""

    centre: np.ndarray
    radius: np.ndarray
    shift: float
    scale: float

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> "Scaling":
        low, high = x.min(0), x.max(0)
        return cls((low + high) / 2, np.where(high > low, (high - low) / 2, 1), float(y.mean()), float(y.std()) or 1.0)

    def inputs(self, x: np.ndarray) -> np.ndarray:
        return (x - self.centre) / self.radius

    def points(self, x: np.ndarray, y: np.ndarray) -> Points:
        """Equation 4."""
        return jax.device_put(Points(self.inputs(x), (y - self.shift) / self.scale, np.full(len(y), len(y) ** -0.5)))


class Piece(NamedTuple):
    """A network over one box of inputs."""

    network: KAN
    params: Params
    scaling: Scaling

    def __call__(self, x: np.ndarray) -> np.ndarray:
        padding = ((0, -len(x) % ROWS_AT_ONCE), (0, 0))  # One shape, so it compiles once.
        scaled = np.pad(self.scaling.inputs(x).clip(-REACH, REACH), padding)
        with jax.enable_x64():
            parts = [_apply(self.network, self.params, part) for part in scaled.reshape(-1, ROWS_AT_ONCE, x.shape[1])]
        return np.ravel(parts)[: len(x)] * self.scaling.scale + self.scaling.shift

    def reach(self, x: np.ndarray) -> np.ndarray:
        """Up to 1 for the rows in the box."""
        return np.asarray(np.abs(self.scaling.inputs(x)).max(1))

    def to_json(self) -> dict[str, Any]:
        arrays = {"scaling": self.scaling._asdict(), "params": self.params}
        return jax.tree.map(lambda value: np.asarray(value).tolist(), arrays)

    @classmethod
    def from_json(cls, network: dict[str, Any], stored: dict[str, Any]) -> "Piece":
        params: Any = {name: np.array(value) for name, value in stored["params"].items()}
        scaling: Any = {name: np.array(v) if isinstance(v, list) else v for name, v in stored["scaling"].items()}
        return cls(KAN(**network).clone(width=len(params["c"])), params, Scaling(**scaling))


@dataclass(frozen=True)
class Model(abc.ABC):
    """Call it on `[rows, inputs]`, or on a mapping of names to columns, for float64 predictions."""

    inputs: tuple[str, ...]
    """The columns' names. Empty if it was fitted to an array."""
    columns: Sequence[Column]
    pieces: Sequence[Piece]

    def __call__(self, x: Any) -> np.ndarray:
        return self.of_features(features_of(self.columns, self.read(x)))

    @abc.abstractmethod
    def of_features(self, features: np.ndarray) -> np.ndarray: ...

    @abc.abstractmethod
    def out_of_range(self, x: Any) -> np.ndarray:
        """Which rows lie beyond what the model was trained on."""

    @property
    def used(self) -> list[Column]:
        """The columns that predictions depend on. A mapping needs no others."""
        return list(self.columns)

    @property
    def network(self) -> KAN:
        return self.pieces[0].network

    @property
    def params(self) -> Params:
        """Of the first piece, which is the only one after gd or sgd."""
        return self.pieces[0].params

    def read(self, x: Any) -> Columns:
        given = as_columns(x, [column.name for column in self.columns])
        used = [column.name for column in self.used]
        absent = [name for name in used if name not in given]
        require(not absent, f"The model needs the column {', '.join(absent)}.")
        rows = len(next(iter(given.values())))
        return {c.name: given[c.name] if c.name in used else c.placeholder(rows) for c in self.columns}

    def save(self, folder: os.PathLike[str] | str) -> None:
        names = [field.name for field in dataclasses.fields(Architecture)]
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)} | {
            "network": {name: getattr(self.network, name) for name in names} if self.pieces else None,
            "columns": [dataclasses.asdict(column) for column in self.columns],
            "pieces": [piece.to_json() for piece in self.pieces],
        }
        os.makedirs(folder, exist_ok=True)
        write_json(os.path.join(folder, FILE), {"format": FORMAT, "kind": type(self).__name__} | record)

    @staticmethod
    def load(folder: os.PathLike[str] | str) -> "Model":
        stored = read_versioned(os.path.join(folder, FILE), "network", FORMAT, "a KAN model")
        if stored["format"] == 1:
            return Regression.of_piece(Piece.from_json(stored["network"], stored), tuple(stored["inputs"]))
        kind: Any = {"Regression": Regression, "Solution": Solution}[stored["kind"]]
        fields = {field.name: stored[field.name] for field in dataclasses.fields(kind)} | {
            "inputs": tuple(stored["inputs"]),
            "columns": [Column(**column) for column in stored["columns"]],
            "pieces": [Piece.from_json(stored["network"], piece) for piece in stored["pieces"]],
        }
        return kind(**fields)


@dataclass(frozen=True)
class Regression(Model):
    """A linear function of the features, plus a network on some of them. Beyond the data, only the first goes on."""

    network_inputs: list[int]
    """Indices of features."""
    tails: list[list[float] | None]
    """For each of those with a long tail, a centre and a spread: the network sees `asinh((x - centre) / spread)`."""
    slopes: list[float]
    intercept: float

    @classmethod
    def of_piece(cls, piece: Piece, inputs: tuple[str, ...]) -> "Regression":
        """The network alone."""
        count = len(piece.scaling.centre)
        columns = [Column(name) for name in inputs or positional_names(count)]
        return cls(inputs, columns, [piece], list(range(count)), [None] * count, [0.0] * count, 0.0)

    def of_features(self, features: np.ndarray) -> np.ndarray:
        linear = features @ np.array(self.slopes) + self.intercept
        return linear + sum(piece(self.network_features(features)) for piece in self.pieces)

    def network_features(self, features: np.ndarray) -> np.ndarray:
        chosen = features[:, self.network_inputs]
        for index, tail in enumerate(self.tails):
            if tail:
                chosen[:, index] = np.arcsinh((chosen[:, index] - tail[0]) / tail[1])
        return chosen

    def out_of_range(self, x: Any) -> np.ndarray:
        features = self.network_features(features_of(self.columns, self.read(x)))
        return self.pieces[0].reach(features) > REACH if self.pieces else np.zeros(len(features), bool)

    @property
    def used(self) -> list[Column]:
        features = [*self.network_inputs, *np.flatnonzero(self.slopes)]
        return [self.columns[index] for index in np.unique(column_of_feature(self.columns)[features])]


@dataclass(frozen=True)
class Solution(Model):
    """Pieces whose boxes tile the problem's. Outside it there is no solution, and the value is NaN."""

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "Solution":
        names = ("t", *(f"x{axis}" for axis in range(1, len(pieces[0].scaling.centre))))
        return cls(names, [Column(name) for name in names], pieces)

    def of_features(self, features: np.ndarray) -> np.ndarray:
        values = np.full(len(features), np.nan)
        reaches = np.array([piece.reach(features) for piece in self.pieces])
        nearest = np.where(reaches.min(0) <= 1 + 1e-6, reaches.argmin(0), -1)  # Rounding can put a face outside.
        for index, piece in enumerate(self.pieces):
            values[nearest == index] = piece(features[nearest == index])
        return values

    def out_of_range(self, x: Any) -> np.ndarray:
        return np.asarray(np.isnan(self(x)))


def network_of(architecture: Architecture, default_width: int) -> KAN:
    return KAN(**dataclasses.asdict(architecture.with_defaults(width=default_width)))


@functools.partial(jax.jit, static_argnums=0)
def _apply(network: KAN, params: Params, x: np.ndarray) -> Any:
    return network.apply({"params": params}, x)

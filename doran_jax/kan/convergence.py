"""Whether, and how fast, gradient descent will converge: all read from the Gram matrix."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from doran_jax.errors import require
from doran_jax.kan.columns import as_columns, as_target
from doran_jax.kan.limit import infinite_width_gram, standard_start
from doran_jax.kan.model import Scaling, network_of
from doran_jax.kan.network import KAN, Params
from doran_jax.kan.residuals import Points, gram, residuals
from doran_jax.kan.settings import Architecture

MOST_POINTS = 5000
MOST_POINTS_AT_THE_LIMIT = 500
WIDE = 1024
NEAR = 1e-3
"""In units where each input spans [-1, 1]. `sigma_min` falls with the square of the closest pair's distance."""


@dataclass(frozen=True)
class Convergence:
    """The state of a network before training."""

    network: KAN
    params: Params
    points: Points
    gram: np.ndarray
    spectrum: np.ndarray
    """The eigenvalues of `gram`, from the least."""
    shares: np.ndarray
    """The part of the loss along each eigenvector."""

    @classmethod
    def of(cls, network: KAN, params: Params, points: Points) -> "Convergence":
        count = len(points.x)
        require(count <= MOST_POINTS, f"The Gram matrix is limited to {MOST_POINTS:,} points, and there are {count:,}.")
        matrix = np.asarray(gram(network, params, points))
        require(np.isfinite(matrix).all(), "The Gram matrix overflows. Use a transformation, or a smaller --size.")
        spectrum, vectors = np.linalg.eigh(matrix)
        shares = np.square(np.asarray(residuals(network, params, points)) @ vectors)
        return cls(network, params, points, matrix, spectrum.clip(0), shares)

    @property
    def step_size(self) -> float:
        """A step is `s <- (I - 2 eta G) s`, with a 2 that equation 6 lacks. This is half the largest stable `eta`."""
        return float(1 / (2 * self.spectrum[-1]))

    def predicted_loss(self, steps: int, step_size: float | None = None) -> np.ndarray:
        """Gradient descent's loss before and after each step, if the Gram matrix stays as it is."""
        factors = np.square(1 - 2 * (step_size or self.step_size) * self.spectrum)
        return np.array([self.shares @ factors**step for step in range(steps + 1)])

    def drift(self, params: Params) -> float:
        """`||G - G(0)|| / ||G(0)||` at other parameters. The prediction holds while this is small."""
        with jax.enable_x64():
            change = np.asarray(gram(self.network, params, self.points)) - self.gram
        return float(np.abs(np.linalg.eigvalsh(change)).max() / self.spectrum[-1])

    def limit(self) -> tuple[np.ndarray, float]:
        """`G_inf`, and its error in the spectral norm."""
        require(len(self.gram) <= MOST_POINTS_AT_THE_LIMIT, f"G_inf is limited to {MOST_POINTS_AT_THE_LIMIT} points.")
        with jax.enable_x64():
            return infinite_width_gram(self.network, self.points)

    @property
    def near_duplicates(self) -> list[tuple[int, int]]:
        return near_duplicates(np.asarray(self.points.x))

    def summary(self) -> dict[str, Any]:
        least, most = self.spectrum[[0, -1]].tolist()
        singular = bool(least <= most * len(self.spectrum) * np.finfo(float).eps)
        return {
            "sigma_min": least,
            "sigma_max": most,
            "numerically_singular": singular,
            "safe_step_size": self.step_size,
        }


def analyse(x: ArrayLike, y: ArrayLike, architecture: Architecture | None = None, seed: int = 0) -> Convergence:
    """For `fit` with gd or sgd on these samples, in its scaled units. Nothing is trained."""
    columns = as_columns(np.asarray(x, float))
    x, y = np.column_stack(list(columns.values())), as_target(y, columns)
    require(len(x) > 1 and np.isfinite(x).all() and np.isfinite(y).all(), "Expected two rows or more, with no NaN.")
    network = network_of(architecture or Architecture(), WIDE)
    with jax.enable_x64():
        return Convergence.of(network, standard_start(network, x.shape[1], seed), Scaling.of(x, y).points(x, y))


def near_duplicates(x: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of indices: each point that lies within NEAR of another, with one such neighbour."""
    distinct, first, inverse = np.unique(x, axis=0, return_index=True, return_inverse=True)
    pairs = {(int(original), index) for index, original in enumerate(first[inverse.ravel()]) if original != index}
    distances, neighbours = KDTree(distinct).query(distinct, [2], distance_upper_bound=NEAR)
    for index in np.flatnonzero(np.isfinite(distances)):
        own, other = int(first[index]), int(first[neighbours[index, 0]])
        pairs.add((min(own, other), max(own, other)))
    return sorted(pairs)

"""How wrong a solution is, without knowing the right one.

The PDE is linear, so the error `e = f - u` obeys it too, with the residual as its source and the misses on the
boundary as its boundary values. Rough finite differences solve that well enough, on nodes that training never saw.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.interpolate import RegularGridInterpolator
from scipy.sparse.linalg import splu

from doran_jax.kan.model import Piece, Solution
from doran_jax.kan.network import KAN
from doran_jax.kan.residuals import Operator
from doran_jax.kan.slab import EQUATION_WEIGHT, Slab, System, join

NODES = {1: (48, 96), 2: (24, 24), 3: (14, 12)}
"""By the coordinates of space: the nodes in time, and along each edge of a box."""
MOST_GROWTH = 8
"""In e-foldings over a slab. Implicit steps would damp a much faster growth, so then nothing is trusted."""
UNCANCELLED = 0.1
"""The grid smears an error that travels with a sharp front. So the estimate is at least this share of what the
residual would cause if it never changed sign."""

Field = Callable[[np.ndarray], np.ndarray]


class Estimate(NamedTuple):
    """Root mean squares over a slab."""

    size: float
    """Of the solution."""
    added: float
    """Of the error that arises in this slab."""
    added_at_end: float
    error: float
    """With the error that it inherits."""
    final: Field
    """The error at the end, as a function of the position."""


def estimator(network: KAN, slab: Slab, scale: float, inherited: Field) -> Callable[[Sequence[Piece]], Estimate]:
    return (_OnGrid if len(slab.edges) - 1 in NODES else _FromMisses)(network, slab, scale, inherited)


def growth_rate(operator: Operator, widths: np.ndarray) -> float:
    """The fastest that reaction can outrun diffusion."""
    diffusion = (np.pi**2 * np.diagonal(operator.h, 0, 1, 2) / widths**2).sum(1)
    return float((operator.l - diffusion).max(initial=0))


class _OnGrid:
    def __init__(self, network: KAN, slab: Slab, scale: float, inherited: Field) -> None:
        in_time, in_space = NODES[len(slab.edges) - 1]
        self.axes = [_nodes(edges, in_space if axis else in_time) for axis, edges in enumerate(slab.edges)]
        self.x = np.stack(np.meshgrid(*self.axes, indexing="ij"), -1).reshape(-1, len(self.axes))
        self.volumes = functools.reduce(np.kron, [_shares(nodes) for nodes in self.axes])
        self.box = slab.box_of(self.x)
        self.scale = scale
        low, high = self.x[0], self.x[-1]
        given = (self.x == low).any(1) | (self.x == high)[:, 1:].any(1)
        conditions = join([slab.boundary(self.x[given]), slab.equation(self.x[~given])])
        conditions = conditions.take(np.argsort(np.argsort(~given, kind="stable")))
        self.system = System(network, slab, conditions._replace(weight=np.ones(len(given))), scale)
        self.holding_times = conditions.weight * ~given / EQUATION_WEIGHT
        self.too_fast = growth_rate(conditions.operator, high - low) * slab.duration > 2 * MOST_GROWTH
        self.matrix = _finite_differences(conditions.operator, self.axes)
        level = len(self.x) // in_time
        self.levels = [slice(start, start + level) for start in range(0, len(self.x), level)]
        self.steps = [(self.matrix[rows], splu(self.matrix[rows, rows].tocsc())) for rows in self.levels]
        self.inherited = np.pad(inherited(self.x[:level, 1:]), (0, len(self.x) - level))

    def __call__(self, pieces: Sequence[Piece]) -> Estimate:
        values = Solution.of(pieces).of_features(self.x)
        source = self.scale * self.system.residuals([piece.params for piece in pieces])
        least = UNCANCELLED * np.sqrt(self.volumes @ (source * self.holding_times) ** 2)
        least = max(least, np.abs(values).max()) if self.too_fast else least
        for box, piece in enumerate(pieces if len(pieces) > 1 else []):
            # A jump or a kink at a cut is a source too. It shows as the gap between a network and its neighbour.
            near, gap = (piece.reach(self.x) < 1.01) & (self.box != box), np.zeros_like(values)
            gap[near] = values[near] - piece(self.x[near])
            source += (self.matrix @ gap) * (self.box == box)
        sources = np.column_stack([source, source + self.inherited])
        errors = np.zeros_like(sources)
        for rows, (matrix, factors) in zip(self.levels, self.steps, strict=True):
            errors[rows] = factors.solve(sources[rows] - matrix @ errors)
        added, error = np.sqrt(self.volumes @ errors**2).clip(least)
        last = self.levels[-1]
        at_end = np.sqrt(np.average(errors[last, 0] ** 2, weights=self.volumes[last]))
        final = RegularGridInterpolator(self.axes[1:], errors[last, 1].reshape([len(nodes) for nodes in self.axes[1:]]))
        return Estimate(np.sqrt(self.volumes @ values**2), added, at_end, error, final)


class _FromMisses:
    """Past three coordinates of space a grid is too large, so misses at random points are taken never to cancel."""

    def __init__(self, network: KAN, slab: Slab, scale: float, inherited: Field) -> None:
        draw = np.random.default_rng(0)
        conditions = slab.conditions(lambda *shape: draw.uniform(-1, 1, shape), 4000, 4000)
        self.system = System(network, slab, conditions, scale)
        low, high = slab.boxes[0, 0], slab.boxes[-1, 1]
        self.x = draw.uniform(low, high, (4000, len(low)))
        self.growth = np.exp(min(growth_rate(conditions.operator, high - low) * slab.duration, 100))
        self.unit = scale / EQUATION_WEIGHT
        self.inherited = float(inherited(self.x[:, 1:]).max())

    def __call__(self, pieces: Sequence[Piece]) -> Estimate:
        size = np.sqrt(np.mean(Solution.of(pieces).of_features(self.x) ** 2))
        added = self.growth * self.unit * np.linalg.norm(self.system.residuals([piece.params for piece in pieces]))
        error = added + self.growth * self.inherited
        return Estimate(size, added, added, error, lambda x: np.full(len(x), error))


def _nodes(edges: Sequence[float], count: int) -> np.ndarray:
    """Chebyshev's nodes between each pair of edges. At a cut they stop just short, equally on both sides."""
    ramp = (1 - np.cos(np.linspace(0, np.pi, count))) / 2
    nodes = np.array([low + (high - low) * ramp for low, high in itertools.pairwise(edges)])
    margin = 1e-4 * np.diff(edges).min()
    nodes[:-1, -1] -= margin
    nodes[1:, 0] += margin
    nodes[-1, -1] = edges[-1]
    return nodes.ravel()


def _shares(nodes: np.ndarray) -> np.ndarray:
    """The trapezoid rule's weights for a mean."""
    return np.convolve(np.diff(nodes), [0.5, 0.5]) / np.ptp(nodes)


def _finite_differences(operator: Operator, axes: Sequence[np.ndarray]) -> scipy.sparse.csr_array:
    """`D` over the whole grid. Upwind differences keep it stable, and in time they are implicit Euler steps."""
    diagonal = scipy.sparse.diags_array
    sizes = [len(nodes) for nodes in axes]

    def along(axis: int, matrix: scipy.sparse.sparray) -> scipy.sparse.sparray:
        before, after = (scipy.sparse.eye_array(int(np.prod(part))) for part in (sizes[:axis], sizes[axis + 1 :]))
        return scipy.sparse.kron(scipy.sparse.kron(before, matrix), after, format="csr")

    total, slopes = diagonal(-operator.l), []
    for axis, nodes in enumerate(axes):
        rate = 1 / np.diff(nodes)
        forward = diagonal([np.append(-rate, 0), rate], offsets=[0, 1])
        backward = diagonal([np.insert(rate, 0, 0), -rate], offsets=[0, -1])
        curvature = diagonal(1 / np.gradient(nodes)) @ (forward - backward)
        g = operator.g[:, axis]
        total -= diagonal(g.clip(min=0)) @ along(axis, forward) + diagonal(g.clip(max=0)) @ along(axis, backward)
        total -= diagonal(operator.h[:, axis, axis]) @ along(axis, curvature)
        slopes.append(along(axis, (forward + backward) / 2))
    for first, second in itertools.combinations(range(1, len(axes)), 2):
        mixed = operator.h[:, first, second] + operator.h[:, second, first]
        total -= diagonal(mixed) @ slopes[first] @ slopes[second]
    return scipy.sparse.csr_array(total)

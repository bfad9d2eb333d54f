"""A span of time, with space cut into boxes: one network for each box, and the conditions that they meet together."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from doran_jax.kan.levenberg import BlockJacobian
from doran_jax.kan.model import Scaling
from doran_jax.kan.network import KAN, Params
from doran_jax.kan.problems import Problem
from doran_jax.kan.residuals import Operator, Points, jacobian, outer_jacobian, residuals

ROWS_AT_ONCE = 256
"""Every call has this shape, so adding points compiles nothing."""
EQUATION_WEIGHT = 0.3
"""Below 1, since a residual changes sign and mostly cancels, while a miss on the boundary is an error as it stands."""

Sampler = Callable[[int, int], np.ndarray]
"""Gives `[count, inputs]` points of the cube (-1, 1)."""


class Conditions(NamedTuple):
    """`weight * (D[f_box] - D[f_neighbour] - target)` should vanish, in the problem's own units."""

    x: np.ndarray
    operator: Operator
    target: np.ndarray
    weight: np.ndarray
    box: np.ndarray
    neighbour: np.ndarray
    """-1 except on a cut."""

    def take(self, rows: np.ndarray) -> "Conditions":
        return jax.tree.map(lambda field: field[rows], self)


def join(parts: Sequence[Conditions]) -> Conditions:
    return jax.tree.map(lambda *fields: np.concatenate(fields), *parts)


@dataclass(frozen=True)
class Slab:
    problem: Problem
    edges: tuple[tuple[float, ...], ...]
    """For each coordinate, time first: its two ends and the cuts between them. Time has no cuts."""
    initial: Callable[[np.ndarray], np.ndarray]
    """The values at the start: the problem's own, or those of the slab before."""

    @functools.cached_property
    def boxes(self) -> np.ndarray:
        """`[boxes, 2, inputs]`: the lower and the upper corners."""
        return np.array(list(itertools.product(*map(itertools.pairwise, self.edges)))).swapaxes(1, 2)

    @property
    def duration(self) -> float:
        return self.edges[0][1] - self.edges[0][0]

    def with_edges(self, axis: int, edges: Sequence[float]) -> "Slab":
        return Slab(self.problem, (*self.edges[:axis], tuple(sorted(edges)), *self.edges[axis + 1 :]), self.initial)

    def box_of(self, x: np.ndarray) -> np.ndarray:
        indices = [np.searchsorted(edges[1:-1], x[:, axis]) for axis, edges in enumerate(self.edges)]
        return np.asarray(np.ravel_multi_index(indices, [len(edges) - 1 for edges in self.edges]))

    def scalings(self, scale: float) -> list[Scaling]:
        return [Scaling((low + high) / 2, (high - low) / 2, 0.0, scale) for low, high in self.boxes]

    def equation(self, x: np.ndarray) -> Conditions:
        """Weighted by the time for which a box holds what a source puts in it, so that a miss is in the units of u."""
        box, operator = self.box_of(x), operator_at(self.problem, x)
        widths = self.boxes[box, 1] - self.boxes[box, 0]
        weight = EQUATION_WEIGHT / (loss_rate(operator, widths) + np.abs(operator.l))
        return Conditions(x, operator, self.problem.evaluate("source", x), weight, box, np.full(len(x), -1))

    def boundary(self, x: np.ndarray) -> Conditions:
        """For points at the start or on the sides."""
        at_start, target = x[:, 0] == self.edges[0][0], np.zeros(len(x))
        for rows, values in (
            (at_start, self.initial),
            (~at_start, functools.partial(self.problem.evaluate, "boundary")),
        ):
            if rows.any():
                target[rows] = values(x[rows])
        return Conditions(x, _derivative(x), target, np.ones(len(x)), self.box_of(x), np.full(len(x), -1))

    def conditions(self, sample: Sampler, interior: int, boundary: int) -> Conditions:
        """For each box: the equation inside it, and on its faces the given values or a smooth join."""
        inputs, parts = len(self.edges), []
        per_face = -(-boundary // (2 * inputs - 1))
        for low, high in self.boxes:
            parts.append(_scaled(self.equation(_place(sample(interior, inputs), low, high)), interior))
            for axis, side in itertools.product(range(inputs), (low, high)):
                is_outside = side[axis] in (self.edges[axis][0], self.edges[axis][-1])
                if side is high and not (axis and is_outside):
                    continue  # The final time is free, and a cut belongs to the box above it.
                x = _place(np.insert(sample(per_face, inputs - 1), axis, 0, axis=1), low, high)
                x[:, axis] = side[axis]
                parts += [
                    _scaled(part, boundary) for part in ([self.boundary(x)] if is_outside else self._join(x, axis))
                ]
        return join(parts)

    def _join(self, x: np.ndarray, axis: int) -> list[Conditions]:
        """The value and the slope across a cut are the same on both sides."""
        above = x.copy()
        above[:, axis] = np.nextafter(x[:, axis], np.inf)
        pair = self.box_of(x), self.box_of(above)
        width = np.minimum(*(np.diff(self.boxes[box, :, axis])[:, 0] for box in pair))
        zeros = np.zeros(len(x))
        return [
            Conditions(x, _derivative(x), zeros, zeros + 1, *pair),
            Conditions(x, _derivative(x, axis), zeros, EQUATION_WEIGHT * width / 4, *pair),
        ]


class System:
    """Conditions laid out for the networks, whose outputs are multiplied by `scale`."""

    def __init__(self, network: KAN, slab: Slab, conditions: Conditions, scale: float) -> None:
        self.network = network
        self.target = conditions.weight * conditions.target / scale
        self.rows: list[np.ndarray] = []
        self.chunks: list[list[Points]] = []
        for box, scaling in enumerate(slab.scalings(scale)):
            sign = (conditions.box == box).astype(float) - (conditions.neighbour == box)
            rows = np.flatnonzero(sign)
            padded = np.resize(rows, len(rows) + -len(rows) % ROWS_AT_ONCE).reshape(-1, ROWS_AT_ONCE)
            self.rows.append(rows)
            self.chunks.append([_points(conditions.take(chunk), scaling, sign[chunk]) for chunk in padded])

    def residuals(self, params: Sequence[Params], _: None = None) -> np.ndarray:
        misses = -self.target
        for rows, values in zip(self.rows, self._by_box(residuals, params), strict=True):
            misses[rows] += values
        return misses

    def jacobian(self, params: Sequence[Params], _: None = None) -> BlockJacobian:
        return BlockJacobian(self.rows, self._by_box(jacobian, params), len(self.target))

    def outer_jacobian(self, params: Sequence[Params]) -> BlockJacobian:
        return BlockJacobian(self.rows, self._by_box(outer_jacobian, params), len(self.target))

    def _by_box(self, function: Callable[..., jax.Array], params: Sequence[Params]) -> list[np.ndarray]:
        return [
            np.concatenate([function(self.network, box_params, chunk) for chunk in chunks])[: len(rows)]
            for box_params, chunks, rows in zip(jax.device_put(params), self.chunks, self.rows, strict=True)
        ]


def operator_at(problem: Problem, x: np.ndarray) -> Operator:
    h = np.pad(problem.evaluate("h", x), ((0, 0), (1, 0), (1, 0)))
    return Operator(h, np.insert(problem.evaluate("g", x), 0, -1, axis=1), problem.evaluate("l", x))


def loss_rate(operator: Operator, widths: np.ndarray) -> np.ndarray:
    """How fast the smoothest disturbance leaves a box: by diffusion, by flow, and by the end of its time."""
    diffusion = np.pi**2 * np.abs(np.diagonal(operator.h, 0, 1, 2)) / widths**2
    return np.asarray((diffusion + np.abs(operator.g) / widths).sum(1))


def _derivative(x: np.ndarray, axis: int | None = None) -> Operator:
    """`D[u]` is the slope along `axis`, or with none the value."""
    count, inputs = x.shape
    g = np.tile(-1.0 * (np.arange(inputs) == axis), (count, 1))
    return Operator(np.zeros((count, inputs, inputs)), g, np.full(count, -1.0 * (axis is None)))


def _place(unit: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Crowded towards the faces like Chebyshev's nodes, since that is where a fit strays between its points."""
    crowded = 0.9 * np.sin(np.pi / 2 * unit) + 0.1 * unit
    return np.asarray(low + (high - low) * (crowded + 1) / 2)


def _scaled(conditions: Conditions, count: int) -> Conditions:
    """So that the loss is a sum of means, as in equation 15."""
    return conditions._replace(weight=conditions.weight / count**0.5)


def _points(conditions: Conditions, scaling: Scaling, sign: np.ndarray) -> Points:
    h, g, l = conditions.operator  # noqa: E741
    operator = Operator(h / np.outer(scaling.radius, scaling.radius), g / scaling.radius, l)
    points = Points(scaling.inputs(conditions.x), np.zeros(len(sign)), sign * conditions.weight, operator)
    return jax.device_put(points)

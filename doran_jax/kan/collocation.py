"""A PDE as conditions at points: the loss of the paper's equation 15."""

import jax
import numpy as np

from doran_jax.kan.model import Scaling
from doran_jax.kan.problems import Problem
from doran_jax.kan.residuals import Operator, Points
from doran_jax.kan.slab import operator_at


def even_points(count: int, inputs: int) -> np.ndarray:
    """In the open cube (-1, 1), by the additive recurrence on the generalised golden ratio."""
    ratio = np.roots([1, *[0] * (inputs - 1), -1, -1]).real.max()
    return 2 * ((0.5 + np.arange(1, count + 1)[:, None] / ratio ** np.arange(1, inputs + 1)) % 1) - 1


def boundary_points(count: int, inputs: int) -> np.ndarray:
    """On the initial face and the sides, in turn. The final time is no boundary, and no corner is repeated."""
    faces = [(0, -1), *((axis, side) for axis in range(1, inputs) for side in (-1, 1))]
    counts = [len(range(index, count, len(faces))) for index in range(len(faces))]
    on_faces = [np.insert(even_points(own, inputs - 1), *face, axis=1) for face, own in zip(faces, counts, strict=True)]
    return np.concatenate(on_faces)


def scaling_of(problem: Problem, scale: float = 1.0) -> Scaling:
    low, high = problem.box
    return Scaling((low + high) / 2, (high - low) / 2, 0.0, scale)


def conditions(
    problem: Problem, scaling: Scaling, interior: np.ndarray, boundary: np.ndarray, unit: float = 1.0
) -> Points:
    """At points of [-1, 1]. The derivatives carry the box's scale, and the equation is multiplied by `unit`."""
    inside, outside = (scaling.centre + scaling.radius * own for own in (interior, boundary))
    more, stretch = len(boundary), 1 / scaling.radius
    h, g, l = operator_at(problem, inside)  # noqa: E741
    operator = Operator(
        np.pad(h, ((0, more), (0, 0), (0, 0))) * np.outer(stretch, stretch),
        np.pad(g, ((0, more), (0, 0))) * stretch,
        np.pad(l, (0, more), constant_values=-1),
    )
    target = np.concatenate([problem.evaluate("source", inside), problem.evaluate("boundary", outside)]) / scaling.scale
    weight = np.repeat([unit * len(interior) ** -0.5, more**-0.5], [len(interior), more])
    return jax.device_put(Points(np.concatenate([interior, boundary]), target, weight, operator))


def natural_units(problem: Problem, interior: np.ndarray, boundary: np.ndarray) -> tuple[Scaling, float]:
    """The scaling, and the `unit` of the equation, that make a problem look the same in whatever units it is posed."""
    points = jax.device_get(conditions(problem, scaling_of(problem), interior, boundary))
    coefficients = [np.abs(own[: len(interior)]).reshape(len(interior), -1).max(1).mean() for own in points.operator]
    unit, (source, values) = 2 / max(coefficients), np.split(points.target, [len(interior)])
    size = max(np.abs(values).max(), np.abs(source).max() * unit / 10)
    return scaling_of(problem, float(size) or 1.0), float(unit)

"""Physics-informed training."""

import dataclasses

import jax
import numpy as np

from doran_jax.errors import UserError, require
from doran_jax.kan.collocation import boundary_points, conditions, even_points, natural_units
from doran_jax.kan.levenberg import blas_threads
from doran_jax.kan.marching import Marcher
from doran_jax.kan.model import Solution
from doran_jax.kan.problems import PROBLEMS, Problem
from doran_jax.kan.residuals import residuals
from doran_jax.kan.settings import Architecture, Training
from doran_jax.kan.slab import System
from doran_jax.kan.slab_training import Attempt, SlabTrainer
from doran_jax.kan.training import Trained, by_descent, narrow_network, outcome

INTERIOR_PER_DIMENSION, BOUNDARY_PER_DIMENSION = 600, 180
MOST_POINTS = 10**6
TEST_POINTS = 4000
TOLERANCE = 1e-4
STEPS = 1500
WIDTH = 24
OUTER_PARAMETERS = (600, 2400)
"""Of the widened network, with one coordinate of space and with more."""


class ToleranceError(UserError):
    """A solve fell short of its tolerance. `trained` is the best that it found."""

    def __init__(self, message: str, trained: Trained) -> None:
        super().__init__(message)
        self.trained = trained


def solve(
    problem: Problem | str,
    architecture: Architecture | None = None,
    training: Training | None = None,
    interior: int | None = None,
    boundary: int | None = None,
    tolerance: float | None = None,
) -> Trained:
    """Solves a problem, or one of PROBLEMS by name. The model takes rows of `(t, x...)`.

    `interior` and `boundary` count the points that a network starts with. Errors are measured on fresh ones.
    With lm, the estimated relative L2 error is within `tolerance`, or else ToleranceError is raised.
    """
    if isinstance(problem, str):
        require(problem in PROBLEMS, f"There is no problem {problem!r}. Choose from {', '.join(PROBLEMS)}.")
        problem = PROBLEMS[problem]
    architecture = architecture or Architecture()
    training = training or Training()
    interior = INTERIOR_PER_DIMENSION * len(problem.space) if interior is None else interior
    boundary = BOUNDARY_PER_DIMENSION * len(problem.space) if boundary is None else boundary
    require(0 < interior <= MOST_POINTS, f"--interior must be from 1 to {MOST_POINTS:,}, not {interior}.")
    require(0 < boundary <= MOST_POINTS, f"--boundary must be from 1 to {MOST_POINTS:,}, not {boundary}.")
    with jax.enable_x64():
        if training.optimizer != "lm":
            require(tolerance is None, "--tolerance is for --optimizer lm. gd and sgd take their --steps and stop.")
            return _by_descent(problem, architecture, training, interior, boundary)
        tolerance = TOLERANCE if tolerance is None else tolerance
        require(0 < tolerance < 1, f"--tolerance must be between 0 and 1, not {tolerance}.")
        return _to_tolerance(problem, architecture, training, interior, boundary, tolerance)


def _to_tolerance(
    problem: Problem, architecture: Architecture, training: Training, interior: int, boundary: int, tolerance: float
) -> Trained:
    inputs, draw = len(problem.space) + 1, np.random.default_rng(training.seed)
    network = narrow_network(architecture, interior + boundary, inputs, WIDTH)
    widest = architecture.width or OUTER_PARAMETERS[inputs > 2] // network.size
    train = SlabTrainer(network, widest, interior, boundary, tolerance, draw)
    marcher = Marcher(problem, train, training.steps or STEPS)
    with blas_threads(interior + boundary, network.width * network.size * (inputs + 1)):
        slabs, losses = list(marcher.slabs()), marcher.losses
    model = Solution.of([piece for slab in slabs for piece in slab.pieces])

    squares = np.array([np.square([done.estimate.error, done.estimate.size]) * done.slab.duration for done in slabs])
    so_far = np.sqrt(squares[:, 0].cumsum() / max(squares[:, 1].sum(), 1e-300))
    error = float(so_far[-1])
    results = _against_solution(problem, model, draw) | {"estimated_error": error, "tolerance": tolerance}
    results |= _misses(slabs, draw) | {"slabs": len(slabs), "networks": len(model.pieces)} | outcome([0, *losses])
    mismatch = results.get("relative_l2", 0) > 10 * tolerance
    results["converged"] = error <= tolerance and not mismatch
    trained = Trained(model, np.array(losses), results=results)
    if not error <= tolerance:
        until = slabs[int(np.argmin(so_far <= tolerance))].slab.edges[0][0]
        raise ToleranceError(
            f"The estimated error is {error:.1e}, over the tolerance of {tolerance:g}"
            + f", which holds up to t = {until:.4g}" * bool(until > problem.time[0])
            + ". Allow more --steps or a higher --tolerance, and check that the start agrees with the sides.",
            trained,
        )
    if mismatch:
        raise ToleranceError(
            f"The equation is solved to an estimated {error:.1e}, but the result is {results['relative_l2']:.1e} from "
            "the problem's solution. Check that this solves the equation.",
            trained,
        )
    return trained


def _against_solution(problem: Problem, model: Solution, draw: np.random.Generator) -> dict[str, float]:
    """Each piece gets as many points, weighted by its volume, so that a thin layer is seen."""
    if problem.solution is None:
        return {}
    squares = np.zeros(2)
    for piece in model.pieces:
        centre, radius, *_ = piece.scaling
        x = draw.uniform(centre - radius, centre + radius, (TEST_POINTS, len(centre)))
        exact = problem.evaluate("solution", x)
        squares += radius.prod() * np.square([piece(x) - exact, exact]).sum(1)
    return {"relative_l2": float(np.sqrt(squares[0] / squares[1]))} if squares[1] else {}


def _misses(slabs: list[Attempt], draw: np.random.Generator) -> dict[str, float]:
    """Root mean squares in the problem's own units, on the equation and on the start and the sides."""
    squares, shares = np.zeros(2), np.zeros(2)
    for slab, pieces, *_ in slabs:
        fresh = slab.conditions(lambda *shape: draw.uniform(-1, 1, shape), 500, 150)
        scale = pieces[0].scaling.scale
        system = System(pieces[0].network, slab, fresh._replace(weight=np.ones(len(fresh.x))), scale)
        misses = scale * system.residuals([piece.params for piece in pieces])
        inside = fresh.operator.g[:, 0] != 0
        volumes = np.diff(slab.boxes, axis=1)[:, 0].prod(1)[fresh.box]
        weights = np.array([inside, ~inside & (fresh.neighbour < 0)]) * volumes
        squares += weights @ misses**2
        shares += weights.sum(1)
    return dict(zip(("residual", "boundary_error"), np.sqrt(squares / shares).tolist(), strict=True))


def _by_descent(
    problem: Problem, architecture: Architecture, training: Training, interior: int, boundary: int
) -> Trained:
    inputs, draw = len(problem.space) + 1, np.random.default_rng(training.seed)
    inside, outside = even_points(interior, inputs), boundary_points(boundary, inputs)
    scaling, unit = natural_units(problem, inside, outside)
    points = conditions(problem, scaling, inside, outside, unit)
    trained = by_descent(points, (interior, boundary), scaling, architecture, training)
    model = Solution.of(trained.model.pieces)
    fresh_inside = draw.uniform(-1, 1, inside.shape)
    fresh_outside = np.where(np.abs(outside) == 1, outside, draw.uniform(-1, 1, outside.shape))
    fresh = conditions(problem, scaling, fresh_inside, fresh_outside)
    misses = np.asarray(residuals(model.network, model.params, fresh)) * scaling.scale
    results = _against_solution(problem, model, draw) | {
        "residual": float(np.linalg.norm(misses[:interior])),
        "boundary_error": float(np.linalg.norm(misses[interior:])),
    }
    return dataclasses.replace(trained, model=model, results=results | trained.results)

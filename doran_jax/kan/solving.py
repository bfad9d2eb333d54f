"""Physics-informed training."""

import dataclasses
import functools

import jax
import numpy as np

from doran_jax.errors import require
from doran_jax.kan.collocation import boundary_points, conditions, even_points, natural_units
from doran_jax.kan.columns import Column
from doran_jax.kan.levenberg import LeastSquares, blas_threads, levenberg_marquardt
from doran_jax.kan.model import Piece, Regression, Solution
from doran_jax.kan.problems import PROBLEMS, Problem
from doran_jax.kan.residuals import jacobian, residuals
from doran_jax.kan.settings import Architecture, Training
from doran_jax.kan.training import LM_STEPS, Trained, by_descent, gentle_start, narrow_network, outcome

INTERIOR_PER_DIMENSION, BOUNDARY_PER_DIMENSION = 600, 180
MOST_POINTS = 10**6
TEST_POINTS = 4000


def solve(
    problem: Problem | str,
    architecture: Architecture | None = None,
    training: Training | None = None,
    interior: int | None = None,
    boundary: int | None = None,
) -> Trained:
    """Solves a problem, or one of PROBLEMS by name. The model takes rows of `(t, x...)`.

    `interior` and `boundary` count the training points. Errors are measured on fresh, random ones.
    """
    if isinstance(problem, str):
        require(problem in PROBLEMS, f"There is no problem {problem!r}. Choose from {', '.join(PROBLEMS)}.")
        problem = PROBLEMS[problem]
    training, space = training or Training(), len(problem.space)
    interior = INTERIOR_PER_DIMENSION * space if interior is None else interior
    boundary = BOUNDARY_PER_DIMENSION * space if boundary is None else boundary
    require(0 < interior <= MOST_POINTS, f"--interior must be from 1 to {MOST_POINTS:,}, not {interior}.")
    require(0 < boundary <= MOST_POINTS, f"--boundary must be from 1 to {MOST_POINTS:,}, not {boundary}.")
    inside, outside = even_points(interior, space + 1), boundary_points(boundary, space + 1)
    draw = np.random.default_rng(training.seed)
    fresh_inside = draw.uniform(-1, 1, inside.shape)
    fresh_outside = np.where(np.abs(outside) == 1, outside, draw.uniform(-1, 1, outside.shape))
    anywhere = draw.uniform(problem.box[0], problem.box[1], (TEST_POINTS, space + 1))
    exact = None if problem.solution is None else problem.evaluate("solution", anywhere)

    with jax.enable_x64():
        scaling, unit = natural_units(problem, inside, outside)
        points, fresh = (
            conditions(problem, scaling, inside, outside, unit),
            conditions(problem, scaling, fresh_inside, fresh_outside),
        )
        architecture = architecture or Architecture()
        if training.optimizer == "lm":
            network = narrow_network(architecture, interior + boundary, space + 1, 24)
            squares = LeastSquares(functools.partial(residuals, network), functools.partial(jacobian, network))
            start = gentle_start(network, space + 1, training.seed)
            with blas_threads(interior + boundary, sum(part.size for part in start.values())):
                path = list(levenberg_marquardt(squares, start, points, training.steps or LM_STEPS, 1e-3))
            losses = np.array([step.loss for step in path])
            trained = Trained(
                Regression.of_piece(Piece(network, path[-1].params, scaling), ()), losses, None, outcome(losses)
            )
        else:
            trained = by_descent(points, (interior, boundary), scaling, architecture, training)
        misses = np.asarray(residuals(trained.model.network, trained.model.params, fresh)) * scaling.scale
    results = {"residual": np.linalg.norm(misses[:interior]), "boundary_error": np.linalg.norm(misses[interior:])}
    if exact is not None and exact.any():
        results = {"relative_l2": np.linalg.norm(trained.model(anywhere) - exact) / np.linalg.norm(exact)} | results
    names = ("t", *(f"x{axis + 1}" for axis in range(space)))
    model = Solution(names, [Column(name) for name in names], trained.model.pieces)
    return dataclasses.replace(trained, model=model, results=jax.tree.map(float, results) | trained.results)

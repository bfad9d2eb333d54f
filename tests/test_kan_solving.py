"""Stiff problems, and the solver's estimate of its own error."""

import functools
import json

import numpy as np
import pytest
import tiny

from doran_jax import kan
from doran_jax.kan.error_estimate import estimator
from doran_jax.kan.levenberg import BlockJacobian
from doran_jax.kan.model import Piece, Solution
from doran_jax.kan.slab import Slab
from doran_jax.kan.slab_training import smooth_start


def relative_error(model, solution, times, places):
    points = np.stack(np.meshgrid(times, places), -1).reshape(-1, 2)
    exact = np.array([solution(t, [x]) for t, x in points])
    return np.linalg.norm(model(points) - exact) / np.linalg.norm(exact)


def test_a_start_that_dies_away_early_in_a_long_span_is_followed():
    def cooling(t, x):
        return np.exp(-2 * np.pi**2 * t) * np.cos(np.pi * x[0])

    solved = kan.solve(kan.Problem((0, 30), [(-0.5, 0.5)], h=2, boundary=cooling))
    assert relative_error(solved.model, cooling, np.geomspace(1e-3, 30, 60), np.linspace(-0.5, 0.5, 21)) < 1e-4


def test_a_boundary_layer_gets_a_box_of_its_own_and_is_saved(tmp_path):
    def layered(t, x):
        return x[0] + t - np.exp(-x[0] / 3e-5)

    kan.solve(kan.Problem((0, 1), [(0, 1)], h=3e-5, g=1, boundary=layered), tolerance=1e-3).model.save(tmp_path)
    assert relative_error(kan.Model.load(tmp_path), layered, np.linspace(0, 1, 9), np.geomspace(1e-6, 1, 80)) < 1e-3


def test_a_stated_solution_that_does_not_solve_the_equation_is_a_failure():
    problem = kan.Problem((0, 1), [(0, 1)], h=0.5, solution=lambda t, x: np.exp(-t) * np.sin(x[0]))
    with pytest.raises(kan.ToleranceError, match="from the problem's solution") as failure:
        kan.solve(problem, tolerance=1e-3)
    assert not failure.value.trained.results["converged"]


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("edges", [[(0, 1)], [(0, 0.1, 0.6, 1)], [(0, 1), (0, 0.3, 1)]], ids=["whole", "cut", "plane"])
def test_the_estimate_is_the_true_error_of_untrained_networks(edges):
    """The solution is zero, so the error is the networks themselves, with their jumps at the cuts."""
    h = 0.3 if len(edges) == 1 else [[0.3, 0.2], [0.2, 0.4]]
    problem = kan.Problem((0, 1), [(0, 1)] * len(edges), h=h, g=lambda t, x: x - t, l=1.5, boundary=0)
    slab = Slab(problem, ((0, 1), *edges), functools.partial(problem.evaluate, "boundary"))
    network, draw = kan.KAN(3, 4), np.random.default_rng(0)
    pieces = [Piece(network, smooth_start(network, len(edges) + 1, draw), scaling) for scaling in slab.scalings(1.0)]
    estimate = estimator(network, slab, 1.0, lambda x: np.zeros(len(x)))(pieces)
    x = draw.uniform(0, 1, (4000, len(edges) + 1))
    assert estimate.error == pytest.approx(np.sqrt(np.mean(Solution.of(pieces)(x) ** 2)), rel=0.1)
    x[:, 0] = 1
    at_end = Solution.of(pieces)(x)
    assert np.linalg.norm(estimate.final(x[:, 1:]) - at_end) < 0.1 * np.linalg.norm(at_end)


def test_a_block_jacobian_acts_as_the_dense_one():
    draw = np.random.default_rng(0)
    rows, blocks, dense = [np.array([0, 1, 4]), np.array([1, 2, 3])], draw.normal(size=(2, 3, 2)), np.zeros((5, 4))
    dense[rows[0], :2], dense[rows[1], 2:] = blocks
    jacobian, vector = BlockJacobian(rows, list(blocks), 5), draw.normal(size=5)
    np.testing.assert_allclose(jacobian.curvature(), dense.T @ dense)
    np.testing.assert_allclose(jacobian.jvp(vector[:4]), dense @ vector[:4])
    np.testing.assert_allclose(jacobian.vjp(vector), vector @ dense)


@pytest.mark.parametrize("kind", ["regression", "solution"])
def test_a_model_of_format_2_predicts(kind):
    folder = tiny.ROOT / "tests/stored/format2/kan" / kind
    expected = json.loads((folder / "expected.json").read_text())
    assert kan.Model.load(folder)(expected["x"]) == pytest.approx(expected["predictions"], rel=1e-9)

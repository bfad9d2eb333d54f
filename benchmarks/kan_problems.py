"""Whether `kan.solve` knows how wrong it is: python -m benchmarks.kan_problems

Twenty seeded problems with exact solutions, of ten kinds. The solver is given only the boundary values. The true
relative L2 error is then measured on a grid of this file's own, which crowds towards the start and the sides.
"""

import dataclasses
import functools
import sys
import time
from dataclasses import dataclass

import numpy as np
import tyro
from scipy.special import erf

from doran_jax import kan


def long_decay(draw):
    span, mode = 10 ** draw.uniform(1, 4), draw.integers(1, 4) * np.pi
    return kan.Problem((0, span), [(0, 1)], h=1, solution=lambda t, x: np.exp(-(mode**2) * t) * np.sin(mode * x[0]))


def outflow_layer(draw):
    h = 10 ** draw.uniform(-6, -2)
    return kan.Problem(
        (0, 1), [(0, 1)], h=h, g=1, solution=lambda t, x: np.exp(-h * t) * np.sin(x[0] + t) + np.exp(-x[0] / h)
    )


def reaction_layers(draw):
    rate = 10 ** draw.uniform(1.5, 3.5)

    def solution(t, x):
        return np.exp(-t) * (np.exp(-rate * x[0]) + 2 * np.exp(rate * (x[0] - 1)))

    return kan.Problem((0, 1), [(0, 1)], h=1, l=-(rate**2) - 1, solution=solution)


def moving_front(draw):
    h = 10 ** draw.uniform(-4.5, -2.5)
    return kan.Problem(
        (0, 1), [(0, 2)], h=h, g=-1, solution=lambda t, x: erf((x[0] - 0.5 - t) / np.sqrt(4 * h * (t + 0.3)))
    )


def point_release(draw):
    age, place = 10 ** draw.uniform(-2.5, -1), draw.uniform(-0.5, 0.5)

    def solution(t, x):
        return np.exp(-((x[0] - place) ** 2) / (0.4 * (t + age))) / np.sqrt(t + age)

    return kan.Problem((0, 1), [(-1, 1)], h=0.1, solution=solution)


def two_speeds(draw):
    modes = np.pi * np.array([1, draw.integers(4, 10)])
    return kan.Problem((0, 1), [(0, 1)], h=1, solution=lambda t, x: np.exp(-(modes**2) * t) @ np.sin(modes * x[0]))


def unstable(draw):
    """The solution is steady, but any error in the first mode grows as exp(3 pi^2 h t)."""
    h = draw.uniform(0.1, 0.8)
    return kan.Problem((0, 1), [(0, 1)], h=h, l=4 * np.pi**2 * h, solution=lambda t, x: np.sin(2 * np.pi * x[0]))


def travelling_wave(draw):
    number = draw.uniform(8, 30)

    def solution(t, x):
        return np.exp(-1e-3 * number**2 * t) * np.sin(number * (x[0] - t))

    return kan.Problem((0, 1), [(0, 1)], h=1e-3, g=-1, solution=solution)


def driven(draw):
    """In kelvins, metres and seconds, with a conductivity that varies."""
    pace, wave = draw.uniform(5, 40) / 3600, 100

    def h(t, x):
        return 1e-7 * (1 + 100 * x[0])

    def source(t, x):
        return 40 * np.cos(wave * x[0]) * (pace * np.cos(pace * t) + h(t, x) * wave**2 * np.sin(pace * t))

    def solution(t, x):
        return 300 + 40 * np.sin(pace * t) * np.cos(wave * x[0])

    return kan.Problem((0, 3600), [(0, 0.05)], h=h, source=source, solution=solution)


def layer_in_a_plane(draw):
    h = 10 ** draw.uniform(-4, -1.5)

    def solution(t, x):
        return (1 - np.exp((x[0] - 1) / h)) * np.exp(-4 * h * t) * np.sin(2 * x[1])

    return kan.Problem((0, 1), [(0, 1), (0, 1)], h=h, g=[-1, 0], solution=solution)


KINDS = [
    *(long_decay, outflow_layer, reaction_layers, moving_front, point_release),
    *(two_speeds, unstable, travelling_wave, driven, layer_in_a_plane),
]


@dataclass(frozen=True)
class Options:
    seeds: tuple[int, ...] = tuple(range(20))
    """The first ten have the default tolerance of 1e-4, and the next ten 1e-2."""


def true_error(problem, model):
    """By the midpoint rule."""
    graded = np.geomspace(1e-8, 0.02, 40)
    even = np.linspace(0, 1, 301 if len(problem.space) == 1 else 16)
    unit = np.unique([*even, *graded, *(1 - graded)] if len(problem.space) == 1 else [*even, *(1 - graded[::2])])
    middles = np.stack(np.meshgrid(*[(unit[1:] + unit[:-1]) / 2] * len(problem.box[0]), indexing="ij"), -1)
    x = problem.box[0] + np.ptp(problem.box, axis=0) * middles.reshape(-1, middles.shape[-1])
    volumes = functools.reduce(np.kron, [np.diff(unit)] * x.shape[1])
    exact = problem.evaluate("solution", x)
    return np.sqrt(volumes @ (model(x) - exact) ** 2 / (volumes @ exact**2))


def main(options):
    print(f"{'':<21}{'tolerance':>10}{'estimated':>10}{'true':>10}{'networks':>10}{'CPU s':>7}")
    false_successes = 0
    for seed in options.seeds:
        kind, tolerance = KINDS[seed % 10], 1e-2 if seed // 10 % 2 else 1e-4
        problem, start = kind(np.random.default_rng(seed)), time.process_time()
        hidden = dataclasses.replace(problem, boundary=problem.solution, solution=None)
        try:
            trained = kan.solve(hidden, training=kan.Training(seed=seed), tolerance=tolerance)
        except kan.ToleranceError as error:
            trained = error.trained
        seconds, results, true = time.process_time() - start, trained.results, true_error(problem, trained.model)
        false_successes += results["converged"] and true > 10 * tolerance
        errors = "".join(f"{value:>10.1e}" for value in (tolerance, results["estimated_error"], true))
        verdict = "reached" if results["converged"] else "fell short"
        print(f"{seed:<3}{kind.__name__:<18}{errors}{results['networks']:>10}{seconds:>7.0f}  {verdict}", flush=True)
    print(f"{false_successes} reported success with an error over ten times the tolerance.")
    sys.exit(bool(false_successes))


if __name__ == "__main__":
    main(tyro.cli(Options))

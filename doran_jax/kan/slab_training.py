"""Trains the networks of one slab: Levenberg-Marquardt, more points where the misses are, then a wide outer layer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from doran_jax.kan.collocation import even_points
from doran_jax.kan.error_estimate import Estimate, Field, estimator
from doran_jax.kan.levenberg import LeastSquares, levenberg_marquardt
from doran_jax.kan.model import Piece
from doran_jax.kan.network import KAN, Params
from doran_jax.kan.slab import Conditions, Slab, System, join
from doran_jax.kan.training import MOST_PARAMETERS

STEPS_A_ROUND, MOST_ROUNDS = 30, 8
LEAST_GAIN = 1.5
"""A round that divides the error by less is the last, unless three more like it would reach the goal."""
FRESH_PER_TRAINED = 3
ADDED_SHARE = 0.05
"""Of the fresh points, in each round."""
AIM = 0.1
"""Of the goal. Training goes on this far while it gains, which leaves room for later slabs."""


class Attempt(NamedTuple):
    slab: Slab
    pieces: list[Piece]
    estimate: Estimate
    error: float
    """That it adds, relative to the solution."""
    excess: float
    """That error over the slab's goal."""
    losses: list[float]


@dataclass(frozen=True)
class SlabTrainer:
    network: KAN
    widest: int
    """With further units, whose inner functions stay as they were drawn."""
    interior: int
    boundary: int
    tolerance: float
    draw: np.random.Generator

    def __call__(self, slab: Slab, inherited: Field, least_size: float, span: float, steps: int) -> Attempt:
        """An error counts against the solution in this slab, or against `least_size` if it has decayed below that.

        It is averaged over the `span` that was planned, and what is left at the end of a shorter slab is taken to stay.
        """
        conditions = slab.conditions(even_points, self.interior, self.boundary)
        scale = _natural_size(conditions)
        affordable = MOST_PARAMETERS // (len(slab.boxes) * self.network.size)
        wide = self.network.clone(width=max(min(self.widest, affordable), self.network.width))
        # Errors add up over the slabs, so a short one may use less of the tolerance.
        goal = self.tolerance * (0.3 + 0.6 * slab.duration / np.ptp(slab.problem.time))
        estimate_of = estimator(wide, slab, scale, inherited)
        params = [smooth_start(self.network, len(slab.edges), self.draw) for _ in slab.boxes]
        wide_start = smooth_start(wide, len(slab.edges), self.draw)
        attempts: list[Attempt] = []
        losses: list[float] = []
        damping = 1.0
        while True:
            system = System(self.network, slab, conditions, scale)
            count = min(STEPS_A_ROUND, steps - len(losses))
            problem = LeastSquares(system.residuals, system.jacobian)
            path = list(levenberg_marquardt(problem, params, None, count, 0, damping=damping))
            params, damping = path[-1].params, path[-1].damping
            losses += [step.loss for step in path[1:] or path]

            counts = FRESH_PER_TRAINED * self.interior, FRESH_PER_TRAINED * self.boundary
            fresh = slab.conditions(lambda *shape: self.draw.uniform(-1, 1, shape), *counts)
            misses = np.abs(System(self.network, slab, fresh, scale).residuals(params))
            widened = _widen(System(wide, slab, join([conditions, fresh]), scale), params, wide_start)
            conditions = join([conditions, fresh.take(np.argsort(-misses)[: int(ADDED_SHARE * len(misses))])])

            pieces = [Piece(wide, *pair) for pair in zip(widened, slab.scalings(scale), strict=True)]
            estimate = estimate_of(pieces)
            share = slab.duration / span
            added = np.sqrt(share * estimate.added**2 + max(1 - share, 0) * estimate.added_at_end**2)
            error = added / max(estimate.size, least_size, 1e-150)
            attempts.append(Attempt(slab, pieces, estimate, error, error / goal, losses))
            if error <= AIM * goal or _has_stalled(attempts) or len(losses) >= steps or len(attempts) == MOST_ROUNDS:
                return min(attempts, key=lambda attempt: attempt.excess)


def _has_stalled(attempts: list[Attempt]) -> bool:
    if len(attempts) < 2:
        return False
    before, now = attempts[-2].excess, attempts[-1].excess
    needed = min(LEAST_GAIN, now ** (1 / 3)) if now > 1 else LEAST_GAIN
    return not now * needed < before


def _widen(system: System, params: list[Params], start: Params) -> list[Params]:
    """Adds the further units of `start`. `D[f]` is linear in `c`, so one undamped step solves for all of that."""
    width, wide = len(params[0]["c"]), system.network.width
    inner = [np.hstack([box["a"], start["a"][:, width:]]) for box in params]
    outer = [np.pad(box["c"], ((0, wide - width), (0, 0))) * (wide / width) ** 0.5 for box in params]

    def whole(outer: list[np.ndarray]) -> list[Any]:
        return [{"a": a, "c": c} for a, c in zip(inner, outer, strict=True)]

    problem = LeastSquares(lambda c, _: system.residuals(whole(c)), lambda c, _: system.outer_jacobian(whole(c)))
    *_, last = levenberg_marquardt(problem, outer, None, 1, 0, damping=1e-13)
    return whole(last.params)


def smooth_start(network: KAN, inputs: int, draw: np.random.Generator) -> Any:
    """Inner functions that are nearly straight, as random Chebyshev series in the network's own basis."""
    grid, degrees = np.linspace(-1, 1, 4 * network.size), np.arange(network.size)
    series = np.polynomial.chebyshev.chebvander(grid, degrees[-1]) / degrees.clip(1) ** 2.5
    to_basis = np.linalg.lstsq(np.asarray(network.inner(jnp.asarray(grid))), series)[0]
    a = to_basis @ draw.normal(0, 0.7 / inputs**0.5, (inputs, network.size, network.width))
    return {"a": a.reshape(-1, network.width), "c": draw.normal(0, 0.1, (network.width, network.size))}


def _natural_size(conditions: Conditions) -> float:
    """Of the given values, and of what the source can build up."""
    return float(np.linalg.norm(conditions.weight * conditions.target)) * 2 or 1e-300

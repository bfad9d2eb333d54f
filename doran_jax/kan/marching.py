"""Solves to a tolerance, slab after slab, and cuts time or space where one network is not enough."""

import functools
import logging
from collections.abc import Iterator

import numpy as np

from doran_jax.kan.collocation import even_points
from doran_jax.kan.error_estimate import MOST_GROWTH, Field, growth_rate
from doran_jax.kan.model import Solution
from doran_jax.kan.problems import Problem
from doran_jax.kan.slab import Slab, loss_rate, operator_at
from doran_jax.kan.slab_training import AIM, STEPS_A_ROUND, Attempt, SlabTrainer
from doran_jax.kan.training import MOST_PARAMETERS

log = logging.getLogger(__name__)
FIRST_SPAN = 10
"""In decay times. A longer first slab would hardly see the start die away."""
LAYER_DEPTH = 14
"""In e-foldings: 1e-6 of a boundary layer is left outside its box."""
LEAST_STEPS = 2 * STEPS_A_ROUND
"""That a box needs to be worth training."""
EARLY_SHARE = 0.2
"""Of the steps. Until they are spent, a slab is refined to AIM, and not only to its goal."""
PATIENCE = 3
"""Cuts in a row that may fail to halve the error."""
SAMPLES = 2000


class Marcher:
    """Spends at most about `steps` steps, each counted once for every box that it trains."""

    def __init__(self, problem: Problem, train: SlabTrainer, steps: int) -> None:
        self.problem = problem
        self.train = train
        self.steps = steps
        self.steps_left = steps
        self.losses: list[float] = []
        """Of every attempt."""
        self.enough = 1.0
        """The excess that a slab may have. Once one has failed, there is no use in the next doing much better."""

    def slabs(self) -> Iterator[Attempt]:
        """They cover the time span, however they turn out."""
        low, high = self.problem.box
        operator = operator_at(self.problem, low + (high - low) * _unit_points(SAMPLES, len(low)))
        longest = MOST_GROWTH / max(growth_rate(operator, high - low), 1e-300)
        duration = FIRST_SPAN / (loss_rate(operator, high - low) - operator.l.clip(max=0)).mean()
        edges, initial = tuple(zip(low, high, strict=True)), functools.partial(self.problem.evaluate, "boundary")
        slab = Slab(self.problem, edges, initial)
        inherited: Field = lambda x: np.zeros(len(x))  # noqa: E731
        mean_square = 0.0
        while True:
            best = self._best_attempt(self._lasting(slab, min(duration, longest)), inherited, mean_square**0.5)
            yield best
            end = best.slab.edges[0][1]
            if end == high[0]:
                return
            self.enough = max(self.enough, best.excess / 2)
            mean_square += best.estimate.size**2 * best.slab.duration / (high[0] - low[0])
            inherited = best.estimate.final
            slab = Slab(self.problem, ((end, high[0]), *best.slab.edges[1:]), Solution.of(best.pieces).of_features)
            duration = best.slab.duration * (4 if best.excess <= 2 * AIM * self.enough else 2)

    def _best_attempt(self, planned: Slab, inherited: Field, least_size: float) -> Attempt:
        slab: Slab | None = planned
        attempts: list[Attempt] = []
        while slab:
            steps = self.steps_left // len(slab.boxes) // (1 if slab.edges[0][1] == self.problem.time[1] else 2)
            attempt = self.train(slab, inherited, least_size, planned.duration, max(steps, 1))
            self.steps_left -= len(attempt.losses) * len(slab.boxes)
            self.losses += attempt.losses
            attempts.append(attempt)
            start, end = slab.edges[0]
            log.info(f"t {start:.4g} to {end:.4g}, boxes {len(slab.boxes)}: adds an error of {attempt.error:.1e}")
            errors = [tried.error for tried in attempts]
            is_stuck = min(errors[-PATIENCE:]) > min(errors[:-PATIENCE], default=np.inf) / 2
            is_early = self.steps_left > (1 - EARLY_SHARE) * self.steps
            is_good = min(tried.excess for tried in attempts) <= self.enough * (AIM if is_early else 1)
            slab = None if is_good or is_stuck else self._finer(attempt)
        return min(attempts, key=lambda attempt: attempt.excess)

    def _finer(self, attempt: Attempt) -> Slab | None:
        """The most promising that the remaining steps and the memory allow."""
        network, inputs = self.train.network, len(attempt.slab.edges)
        most_boxes = min(
            MOST_PARAMETERS // (network.width * network.size * (inputs + 1)), self.steps_left // LEAST_STEPS
        )
        for cut in _finer_slabs(attempt):
            slab = self._lasting(cut, cut.duration)
            is_finer = slab.edges != attempt.slab.edges and slab.duration <= 1.01 * attempt.slab.duration
            if is_finer and len(slab.boxes) <= most_boxes:
                return slab
        return None

    def _lasting(self, slab: Slab, duration: float) -> Slab:
        """Longer if the remaining steps could not reach the end with growing slabs, or if a sliver would be left."""
        start, end = slab.edges[0][0], self.problem.time[1]
        later_slabs = np.clip(self.steps_left // (LEAST_STEPS * len(slab.boxes)) - 1, 0, 30)
        duration = max(duration, (end - start) / 3.0**later_slabs, 1e-9 * abs(start))
        return slab.with_edges(0, (start, end if end - start < 1.2 * duration else start + duration))


def _unit_points(count: int, inputs: int) -> np.ndarray:
    return (even_points(count, inputs) + 1) / 2


def _finer_slabs(attempt: Attempt) -> Iterator[Slab]:
    """The most promising first: with a box for a boundary layer, then cut across the axis on which it bends most."""
    slab, solution = attempt.slab, Solution.of(attempt.pieces).of_features
    layers = [_layer(attempt, axis, side) for axis in range(1, len(slab.edges)) for side in (0, -1)]
    strength, axis, cut = max(layers)
    if strength > attempt.estimate.added / 10:
        yield slab.with_edges(axis, (*slab.edges[axis], cut))
    unit = _unit_points(SAMPLES, len(slab.edges))
    cuts = []
    for low, high in slab.boxes:
        x = low + (high - low) * (0.01 + 0.98 * unit)
        for axis, step in enumerate(np.diag(high - low) / 100):
            bends = (solution(x - step) - 2 * solution(x) + solution(x + step)) ** 2
            middle = np.quantile(unit[:, axis], 0.5, weights=bends + 1e-300, method="inverted_cdf")
            cuts.append((bends.mean(), axis, low[axis] + 100 * step[axis] * middle.clip(0.1, 0.9 if axis else 0.5)))
    for _, axis, cut in sorted(cuts, reverse=True):
        yield slab.with_edges(axis, (*slab.edges[axis], cut) if axis else (slab.edges[0][0], cut))


def _layer(attempt: Attempt, axis: int, side: int) -> tuple[float, int, float]:
    """How sharply the solution turns within the depth at which a side is felt; then the axis, and where that ends.

    Near a side, `exp(-k distance)` solves the equation if `h k^2 - outflow k = decay`.
    """
    slab, inwards = attempt.slab, 1 if side == 0 else -1
    low, high = slab.boxes[0, 0], slab.boxes[-1, 1]
    x = low + (high - low) * _unit_points(200, len(low))
    x[:, axis] = face = slab.edges[axis][side]
    h, g, l = operator_at(slab.problem, x)  # noqa: E741
    h, outflow, decay = h[:, axis, axis].clip(0), inwards * g[:, axis], 4 / slab.duration - l.clip(max=0)
    depth = LAYER_DEPTH * float(np.median((np.sqrt(outflow**2 + 4 * h * decay) - outflow) / (2 * decay)))
    if not 1e-9 < depth / abs(slab.edges[axis][side + inwards] - face) < 0.3:
        return 0.0, axis, face
    solution, step = Solution.of(attempt.pieces).of_features, inwards * depth * np.eye(len(low))[axis]
    turn = slab.boundary(x).target - 2 * solution(x + step) + solution(x + 2 * step)
    return float(np.sqrt(np.mean(turn**2))), axis, face + inwards * depth

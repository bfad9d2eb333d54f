"""Fits a linear part, and a network to what that leaves, on the inputs that matter. Call it with float64 on."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from doran_jax.kan.columns import row_groups
from doran_jax.kan.levenberg import LeastSquares, blas_threads, levenberg_marquardt
from doran_jax.kan.model import Piece, Regression, Scaling
from doran_jax.kan.regularising import EvidencePenalty, clearly_lower
from doran_jax.kan.residuals import Points, jacobian, residuals
from doran_jax.kan.selection import relevant_inputs, weak_effects
from doran_jax.kan.settings import Architecture, Training
from doran_jax.kan.training import Trained, gentle_start, narrow_network, outcome

STEPS, TOLERANCE = 200, 5e-3
MOST_FITS = 3
WIDTHS = (6, 12, 24)
WIDER_MUST_REACH, ALL_INPUTS_MUST_REACH = 0.85, 0.5
"""Of the smaller model's squared error, so that the larger one does not win by chance."""
FEW_INPUTS = 12
"""Up to this, a network on them all is tried too. It can find an interaction that selection has no term for."""
LONG_TAIL = 10
"""An input's range over its interquartile range."""
ROUNDING = 1e-12


class Candidate(NamedTuple):
    model: Regression
    errors: np.ndarray
    """The squared leave-one-out error of each distinct row, times its share of the rows."""
    losses: list[float]


def train_regression(x: np.ndarray, y: np.ndarray, architecture: Architecture, training: Training) -> Trained:
    """A fit may leave a residual in which a weaker input stands out. It is then repeated with that input."""
    _, distinct, counts = np.unique(row_groups([y, *x.T]), return_index=True, return_counts=True)
    repeats = int(counts.min())
    varying = np.flatnonzero(np.ptp(x, axis=0)).tolist()
    # Equal rows are one heavier point, so that none is taken as evidence for another.
    fit_on = functools.partial(_fit_on, x[distinct], y[distinct], counts / len(y), architecture, training)

    def residual_of(candidate: Candidate) -> np.ndarray:
        residual = y - candidate.model.of_features(x)
        return residual * (residual.std() > ROUNDING * y.std())

    best = fit_on([])
    for _ in range(MOST_FITS):
        chosen = set(best.model.network_inputs)
        found = relevant_inputs(x, residual_of(best), repeats) if len(chosen) < len(varying) else set()
        if found <= chosen:
            break
        best = fit_on(sorted(found | chosen))
    if len(best.model.network_inputs) < len(varying) <= FEW_INPUTS and residual_of(best).any():
        # With more inputs than the rows can support, leave-one-out misses the overfitting. Rows set aside do not.
        aside = np.random.default_rng(0).permutation(len(distinct)) % 4 == 0
        tried, unseen = distinct[~aside], distinct[aside]
        trial = _fit_on(x[tried], y[tried], counts[~aside] / counts[~aside].sum(), architecture, training, varying)
        errors = counts[aside] / len(y) * (trial.model.of_features(x[unseen]) - y[unseen]) ** 2
        if trial.model.pieces and errors.sum() < ALL_INPUTS_MUST_REACH * best.errors[aside].sum():
            best = fit_on(varying)

    inputs, residual = best.model.network_inputs, residual_of(best)
    others = np.setdiff1d(varying, inputs).astype(int)
    change = np.zeros(x.shape[1])
    change[others] = weak_effects(x[:, inputs], x[:, others], residual, repeats)
    change[inputs], shift = least_squares(x[:, inputs], residual - x @ change)
    slopes, intercept = (change + best.model.slopes).tolist(), best.model.intercept + shift
    model = dataclasses.replace(best.model, slopes=slopes, intercept=intercept)
    return Trained(model, np.array(best.losses), results=outcome(best.losses))


def least_squares(x: np.ndarray, y: np.ndarray, shares: np.ndarray | None = None) -> tuple[np.ndarray, float]:
    """The slopes and the intercept."""
    shares = np.full(len(y), 1 / len(y)) if shares is None else shares
    centre, mean = shares @ x, shares @ y
    spread = np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
    weight = np.sqrt(shares)
    slopes = np.linalg.lstsq((x - centre) / spread * weight[:, None], (y - mean) * weight, rcond=1e-10)[0] / spread
    return slopes, float(mean - centre @ slopes)


def _fit_on(
    x: np.ndarray, y: np.ndarray, shares: np.ndarray, architecture: Architecture, training: Training, inputs: list[int]
) -> Candidate:
    """From no network to ever wider ones, while that clearly lowers the leave-one-out error."""
    slopes = np.zeros(x.shape[1])
    slopes[inputs], intercept = least_squares(x[:, inputs], y, shares)
    linear = Regression((), [], [], inputs, [_long_tail(x[:, index]) for index in inputs], slopes.tolist(), intercept)
    target = y - linear.of_features(x)
    best = Candidate(linear, shares * target**2, [1.0])
    if not inputs or target.std() <= ROUNDING * y.std():
        return best
    x = linear.network_features(x)
    scaling = Scaling.of(x, target)._replace(shift=0.0)
    points = Points(scaling.inputs(x), target / scaling.scale, np.sqrt(shares))
    for network in dict.fromkeys(narrow_network(architecture, len(x), len(inputs), width) for width in WIDTHS):
        problem = LeastSquares(functools.partial(residuals, network), functools.partial(jacobian, network))
        start = gentle_start(network, len(inputs), training.seed)
        penalty = EvidencePenalty(network, len(inputs), len(x))
        losses = []
        with blas_threads(len(x), len(penalty.weights)):
            for step in levenberg_marquardt(problem, start, points, training.steps or STEPS, TOLERANCE, penalty):
                losses.append(step.loss)
            misses = np.asarray(residuals(network, step.params, points))
            unseen = penalty.leave_one_out(step.params, misses, np.asarray(jacobian(network, step.params, points)))
        errors = (unseen * scaling.scale) ** 2
        if not clearly_lower(errors, best.errors * (WIDER_MUST_REACH if best.model.pieces else 1)):
            break
        best = Candidate(dataclasses.replace(linear, pieces=[Piece(network, step.params, scaling)]), errors, losses)
    return best


def _long_tail(values: np.ndarray) -> list[float] | None:
    """The median and the interquartile range, if a few far values would squeeze all the others together."""
    lower, median, upper = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    return [median, upper - lower] if 0 < LONG_TAIL * (upper - lower) < np.ptp(values) else None

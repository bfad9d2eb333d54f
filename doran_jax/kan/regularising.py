"""Regression that does not overfit: the data choose their own penalties, by MacKay's evidence approximation (1992)."""

import numpy as np
import scipy.linalg

from doran_jax.kan.network import KAN, Params

FIRST_RIDGE = 0.2
"""Divided by the number of points, as the loss is."""
FREE_STEPS = 12
"""Before these the network explains little, and all of the target would be taken for noise."""
MOST_CHANGE = 1.5
RIDGE_RANGE = (1e-14, 1e4)


class EvidencePenalty:
    """The weights of `sum(penalty * theta^2)`, to be called once a step.

    The coefficients of one basis function of one input share a weight, as do those of one outer basis function. Each
    tends to `noise variance * degrees of freedom / sum(theta^2)`, so what the data do not support is pressed to zero.
    """

    def __init__(self, network: KAN, inputs: int, count: int) -> None:
        is_polynomial = network.basis in ("chebyshev", "legendre")
        cost = np.arange(network.size).clip(1) ** (4.0 if is_polynomial else 0.0)
        inner_groups = np.arange(inputs * network.size).repeat(network.width)
        outer_groups = inputs * network.size + np.tile(np.arange(network.size), network.width)
        self.groups = np.concatenate([inner_groups, outer_groups])
        self.weights = FIRST_RIDGE / count * cost[self.groups % network.size]
        self.count = count
        self.steps = 0

    def __call__(self, theta: np.ndarray, curvature: np.ndarray, loss: float) -> np.ndarray:
        self.steps += 1
        if self.steps > FREE_STEPS:
            freedom = 1 - self.weights * np.square(self._inverse_factor(curvature)).sum(0)
            noise = loss / max(self.count - freedom.sum(), 1)
            cost = np.bincount(self.groups, self.weights * theta**2).clip(1e-300)
            change = (noise * np.bincount(self.groups, freedom) / cost).clip(1 / MOST_CHANGE, MOST_CHANGE)
            self.weights = (self.weights * change[self.groups]).clip(*RIDGE_RANGE)
        return self.weights

    def leave_one_out(self, params: Params, misses: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        """What each point's miss would be had it not been trained on, if the network is linear in its parameters."""
        # The formula holds only at the optimum, so the linear model is solved afresh.
        target = jacobian @ np.concatenate([params["a"].ravel(), params["c"].ravel()]) - misses
        if len(jacobian) <= len(self.weights):
            # The network can pass through every point. A miss and 1 - leverage are then both lost in a subtraction.
            left, singular, _ = np.linalg.svd(jacobian / np.sqrt(self.weights), full_matrices=False)
            unexplained = left / (1 + singular**2)
            return np.asarray(-unexplained @ (target @ left) / (unexplained * left).sum(1))
        whitened = jacobian @ self._inverse_factor(jacobian.T @ jacobian).T
        optimal_misses = whitened @ (target @ whitened) - target
        return np.asarray(optimal_misses / (1 - np.square(whitened).sum(1)).clip(1e-12))

    def _inverse_factor(self, curvature: np.ndarray) -> np.ndarray:
        """Of the Cholesky factor of the penalised curvature."""
        rounding = 1e-13 * curvature.diagonal().max()
        factor = scipy.linalg.cholesky(curvature + np.diag(self.weights + rounding), lower=True, check_finite=False)
        return np.asarray(scipy.linalg.lapack.dtrtri(factor, lower=True)[0])


def clearly_lower(errors: np.ndarray, others: np.ndarray) -> bool:
    """By more than two standard errors."""
    gains = others - errors
    return bool(gains.mean() > 2 * gains.std() / len(gains) ** 0.5)

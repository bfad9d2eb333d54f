"""Levenberg-Marquardt with geodesic acceleration (Transtrum and Sethna, 2012), for any tree of float64 parameters.

JAX gives the residuals and the Jacobian. The small dense algebra is LAPACK's, which has nothing to compile.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import threadpoolctl
from jaxtyping import Array

PROBE = 0.1
"""The share of a step at which the residuals' curvature is measured."""
PATIENCE = 10


class LeastSquares(NamedTuple):
    """Both are jitted functions of `(params, data)`."""

    residuals: Callable[[Any, Any], Array]
    jacobian: Callable[[Any, Any], Array] | None = None
    """With a column for each parameter, in the tree's order. By default it comes from autodiff."""


class Step(NamedTuple):
    params: Any
    loss: float
    """The sum of the squared residuals."""
    damping: float | None


def levenberg_marquardt(
    problem: LeastSquares,
    params: Any,
    data: Any,
    steps: int,
    tolerance: float,
    penalties: Callable[[np.ndarray, np.ndarray, float], np.ndarray] | None = None,
    damping: float | None = None,
) -> Iterator[Step]:
    """Yields the start and each step. It ends early once PATIENCE steps change the loss by under `tolerance` of it.

    `penalties(theta, J^T J, loss)`, of the flat parameters, adds `sum(penalties * theta^2)` to what a step minimises.
    """
    theta, unflatten = _flatten(params)
    residuals, jacobian = problem.residuals, problem.jacobian or _by_autodiff(problem.residuals)
    data = jax.device_put(data)

    def misses(theta: np.ndarray) -> np.ndarray:
        return np.asarray(residuals(unflatten(theta), data))

    r, losses = misses(theta), []
    for step in range(steps + 1):
        losses.append(float(r @ r))
        yield Step(unflatten(theta), losses[-1], damping)
        if step == steps or (step >= PATIENCE and np.ptp(losses[-PATIENCE:]) <= tolerance * losses[-1]):
            return
        slopes = np.asarray(jacobian(unflatten(theta), data))
        curvature = slopes.T @ slopes
        scale = curvature.diagonal().max()
        damping = float(scale if damping is None else max(damping, 1e-15 * scale))
        penalty = penalties(theta, curvature, losses[-1]) if penalties else np.zeros_like(theta)
        while True:
            if not 0 < damping < 1e12 * scale:
                return  # No step lowers the loss.
            factor, failed = scipy.linalg.lapack.dpotrf(curvature + np.diag(penalty + damping), lower=True)
            if not failed:
                solve = functools.partial(scipy.linalg.cho_solve, (factor, True), check_finite=False)
                velocity = -solve(r @ slopes + penalty * theta)
                bend = 2 / PROBE * ((misses(theta + PROBE * velocity) - r) / PROBE - slopes @ velocity)
                moved = theta + velocity - solve(bend @ slopes) / 2
                trial = misses(moved)
                if trial @ trial + penalty @ moved**2 < losses[-1] + penalty @ theta**2:
                    break
            damping *= 3
        theta, r, damping = moved, trial, damping / 4


def blas_threads(points: int, parameters: int) -> threadpoolctl.threadpool_limits:
    """Wrap a fit in this. On small problems the waiting threads of NumPy, SciPy and XLA slow each other severalfold."""
    return threadpoolctl.threadpool_limits(1 if points * parameters**2 < 10**10 else None, "blas")


def _flatten(tree: Any) -> tuple[np.ndarray, Callable[[np.ndarray], Any]]:
    leaves, structure = jax.tree.flatten(tree)
    ends = np.cumsum([leaf.size for leaf in leaves])[:-1]

    def unflatten(flat: np.ndarray) -> Any:
        parts = zip(np.split(flat, ends), leaves, strict=True)
        return jax.tree.unflatten(structure, [part.reshape(leaf.shape) for part, leaf in parts])

    return np.concatenate([np.ravel(leaf) for leaf in leaves]), unflatten


@functools.cache
def _by_autodiff(residuals: Callable[[Any, Any], Array]) -> Callable[[Any, Any], Array]:
    def jacobian(params: Any, data: Any) -> Array:
        parts = jax.tree.leaves(jax.jacfwd(residuals)(params, data))
        return jnp.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)

    return jax.jit(jacobian)

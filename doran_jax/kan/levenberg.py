"""Levenberg-Marquardt with geodesic acceleration (Transtrum and Sethna, 2012), for any tree of float64 parameters.

JAX gives the residuals and the Jacobian. The small dense algebra is LAPACK's, which has nothing to compile.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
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


class BlockJacobian(NamedTuple):
    """Each of several equal runs of parameters moves only some of the residuals."""

    rows: Sequence[np.ndarray]
    blocks: Sequence[np.ndarray]
    """For each run, `[its rows, its parameters]`."""
    height: int

    @classmethod
    def of(cls, jacobian: Any) -> "BlockJacobian":
        if isinstance(jacobian, cls):
            return jacobian
        return cls([np.arange(len(jacobian))], [np.asarray(jacobian)], len(jacobian))

    def jvp(self, tangent: np.ndarray) -> np.ndarray:
        product = np.zeros(self.height)
        for rows, block, part in zip(self.rows, self.blocks, np.split(tangent, len(self.blocks)), strict=True):
            product[rows] += block @ part
        return product

    def vjp(self, cotangent: np.ndarray) -> np.ndarray:
        return np.concatenate([cotangent[rows] @ block for rows, block in zip(self.rows, self.blocks, strict=True)])

    def curvature(self) -> np.ndarray:
        """`J^T J`."""

        def product(first: int, second: int) -> np.ndarray:
            if first == second:
                return self.blocks[first].T @ self.blocks[first]
            _, left, right = np.intersect1d(self.rows[first], self.rows[second], True, return_indices=True)
            return self.blocks[first][left].T @ self.blocks[second][right]

        runs = range(len(self.blocks))
        return np.block([[product(first, second) for second in runs] for first in runs])


class LeastSquares(NamedTuple):
    """Both are compiled functions of `(params, data)`."""

    residuals: Callable[[Any, Any], Any]
    jacobian: Callable[[Any, Any], Array | BlockJacobian] | None = None
    """With a column for each parameter, in the tree's order. By default it comes from autodiff."""


class Step(NamedTuple):
    params: Any
    loss: float
    """The sum of the squared residuals."""
    damping: float
    """Relative to the largest curvature."""


def levenberg_marquardt(
    problem: LeastSquares,
    params: Any,
    data: Any,
    steps: int,
    tolerance: float,
    penalties: Callable[[np.ndarray, np.ndarray, float], np.ndarray] | None = None,
    damping: float = 1.0,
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
        slopes = BlockJacobian.of(jacobian(unflatten(theta), data))
        curvature = slopes.curvature()
        scale = curvature.diagonal().max()
        damping = max(damping, 1e-15)
        penalty = penalties(theta, curvature, losses[-1]) if penalties else np.zeros_like(theta)
        while True:
            if not (damping < 1e12 and scale > 0):
                return  # No step lowers the loss.
            damped = curvature.copy()
            damped.flat[:: len(theta) + 1] += penalty + damping * scale
            factor, failed = scipy.linalg.lapack.dpotrf(damped.T, lower=True, overwrite_a=True, clean=False)
            if not failed:
                solve = functools.partial(scipy.linalg.cho_solve, (factor, True), check_finite=False)
                velocity = -solve(slopes.vjp(r) + penalty * theta)
                bend = 2 / PROBE * ((misses(theta + PROBE * velocity) - r) / PROBE - slopes.jvp(velocity))
                moved = theta + velocity - solve(slopes.vjp(bend)) / 2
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

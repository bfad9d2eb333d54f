"""Gradient descent and SGD as in the paper's equations 8, 12 and 16, each one compiled loop."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from doran_jax.kan.network import KAN, Params
from doran_jax.kan.residuals import Points, residuals

Batches = tuple[tuple[int, int], ...]
"""For each run of consecutive points, such as the interior and the boundary: how many there are, and in a batch."""


def batches_of(groups: tuple[int, ...], share: float) -> Batches:
    return tuple((count, max(round(count * share), 1)) for count in groups)


@functools.partial(jax.jit, static_argnums=(0, 4, 5))
def descend(
    network: KAN,
    params: Params,
    points: Points,
    step_size: float,
    steps: int,
    batches: Batches | None = None,
    key: Array | None = None,
) -> tuple[Params, Float[Array, " steps+1"]]:
    """The last parameters, and the whole loss before and after each step. With `batches` and a `key`, it is SGD."""

    def loss(params: Params, points: Points) -> Array:
        return jnp.square(residuals(network, params, points)).sum()

    def step(params: Params, index: Array) -> tuple[Params, Array]:
        batch = points if batches is None or key is None else _draw(points, batches, jax.random.fold_in(key, index))
        moved = jax.tree.map(lambda value, grad: value - step_size * grad, params, jax.grad(loss)(params, batch))
        return moved, loss(params, points)

    params, losses = jax.lax.scan(step, params, jnp.arange(steps))
    return params, jnp.append(losses, loss(params, points))


def _draw(points: Points, batches: Batches, key: Array) -> Points:
    """Without replacement, and weighted so that the loss is the mean over each group's batch."""
    chosen, factors, start = [], [], 0
    for (count, size), own_key in zip(batches, jax.random.split(key, len(batches)), strict=True):
        chosen.append(start + jax.random.choice(own_key, count, (size,), replace=False))
        factors.append(jnp.full(size, (count / size) ** 0.5))
        start += count
    batch = jax.tree.map(lambda field: field[jnp.concatenate(chosen)], points)
    return batch._replace(weight=batch.weight * jnp.concatenate(factors))

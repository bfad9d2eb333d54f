"""The residuals `s` of equations 4 and 15, their Jacobian and their Gram matrix, all in closed form.

A hidden unit's input `z = B a` is a sum over the coordinates, so it has no mixed derivatives. With `psi = c . g`,

    D[f] = m^(-1/2) sum_q [psi' A - psi'' Q - l psi]
    A = (B_t - sum h_ii B_ii - sum g_i B_i) a,    Q = sum h_ij z_i z_j

A value to match, in regression or on the boundary, is the case h = g = 0, l = -1, with no time derivative.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from doran_jax.kan.bases import derivatives
from doran_jax.kan.network import KAN, Params


class Operator(NamedTuple):
    """`D[u] = -sum h_ij u_ij - sum g_i u_i - l u` at each point, over all coordinates: time has g = -1 and h = 0."""

    h: Float[np.ndarray, "points inputs inputs"]
    g: Float[np.ndarray, "points inputs"]
    l: Float[np.ndarray, " points"]  # noqa: E741


class Points(NamedTuple):
    """Conditions on a network whose inputs lie in [-1, 1]. The loss is the sum of the squared, weighted misses."""

    x: Float[np.ndarray, "points inputs"]
    target: Float[np.ndarray, " points"]
    weight: Float[np.ndarray, " points"]
    operator: Operator | None = None


class Slopes(NamedTuple):
    """`ds_i / da[f, q] = sum_t features[t, i, f] units[t, i, q]`, and `ds_i / dc`."""

    features: Float[Array, "terms points features"]
    units: Float[Array, "terms points width"]
    outer: Float[Array, "points width size"]


@functools.partial(jax.jit, static_argnums=0)
def residuals(network: KAN, params: Params, points: Points) -> Float[Array, " points"]:
    """`f` and `D[f]` are linear in `c`, so they follow from their slope in it. XLA drops the rest."""
    return (_slopes(network, params, points).outer * params["c"]).sum((1, 2)) - points.weight * points.target


@functools.partial(jax.jit, static_argnums=0)
def jacobian(network: KAN, params: Params, points: Points) -> Float[Array, "points parameters"]:
    """The paper's `D`, transposed: `a` and then `c`."""
    features, units, outer = _slopes(network, params, points)
    inner = sum(own[:, :, None] * unit[:, None] for own, unit in zip(features, units, strict=True))
    return jnp.concatenate([jnp.reshape(part, (len(outer), -1)) for part in (inner, outer)], axis=1)


@functools.partial(jax.jit, static_argnums=0)
def outer_jacobian(network: KAN, params: Params, points: Points) -> Float[Array, "points outer_parameters"]:
    """The columns for `c` alone."""
    return _slopes(network, params, points).outer.reshape(len(points.x), -1)


@functools.partial(jax.jit, static_argnums=0)
def gram(network: KAN, params: Params, points: Points) -> Float[Array, "points points"]:
    """Equation 7 without the Jacobian. In regression, `G = [(B B^T) * (W W^T) + sum_k Phi_k Phi_k^T] / (N m)`."""
    features, units, outer = _slopes(network, params, points)
    terms = list(zip(features, units, strict=True))
    inner = sum((left @ right.T) * (own @ other.T) for left, own in terms for right, other in terms)
    return inner + jnp.einsum("iqk,jqk->ij", outer, outer)


def _slopes(network: KAN, params: Params, points: Points) -> Slopes:
    (count, inputs), a, c = points.x.shape, params["a"], params["c"]
    scale = points.weight[:, None] / network.width**0.5
    basis = derivatives(network.inner, jnp.asarray(points.x), 0 if points.operator is None else 2)
    values = basis[0].reshape(count, -1)
    if points.operator is None:
        value, slope = derivatives(network.outer, values @ a, 1)
        return Slopes(values[None], ((slope * c).sum(-1) * scale)[None], value * scale[..., None])

    h, g, l = points.operator  # noqa: E741
    h, l = (h + h.mT) / 2, l[:, None]  # noqa: E741
    linear = -(jnp.diagonal(h, 0, 1, 2)[..., None] * basis[2] + g[..., None] * basis[1]).reshape(count, -1)
    # For each coordinate i after time: B_i, which is zero outside that coordinate's own features.
    along = (jnp.eye(inputs)[1:, None, :, None] * basis[1]).reshape(inputs - 1, count, -1)
    z_i = along @ a
    h_z = (h[:, 1:, 1:].transpose(1, 2, 0)[..., None] * z_i).sum(1)
    drift, spread = linear @ a, (z_i * h_z).sum(0)
    outer = derivatives(network.outer, values @ a, 3)
    psi = [(own * c).sum(-1) for own in outer]
    units = [psi[2] * drift - psi[3] * spread - l * psi[1], psi[1], *(-2 * psi[2] * h_z)]
    by_c = outer[1] * drift[..., None] - outer[2] * spread[..., None] - l[..., None] * outer[0]
    return Slopes(jnp.stack([values, linear, *along]), jnp.stack(units) * scale, by_c * scale[..., None])

"""Detours around XLA's CPU back end. Under any other back end's record, each function is the plain operation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float, Int

from doran_jax.ops import backend


def _needed() -> bool:
    return backend.current().cpu_workarounds


def at_least_two(tokens: Float[Array, "tokens width"]) -> Array:
    """For a product with a single token, it would keep a float32 copy of every weight."""
    return jnp.pad(tokens, ((0, 1), (0, 0))) if _needed() and len(tokens) == 1 else tokens


def after(x: Array, bits: Int[Array, "*shape"]) -> Array:
    """`bits`, changed by a zero that it cannot know before `x`. Barriers do not tie a conversion to its use here.

    It would share a converted weight with the backward pass, or between a loop's turns, and so keep all of them.
    """
    return bits ^ (0 * x.ravel()[0].astype(jnp.float32)).astype(bits.dtype) if _needed() else bits


def widened(tokens: Float[Array, "tokens width"], w: Array) -> tuple[Array, Array]:
    """A product's operands, in float32 where bfloat16 is emulated. For a few tokens, converting `w` costs more."""
    if backend.current().bfloat16_products or w.dtype != jnp.bfloat16 or len(tokens) < 128:
        return tokens, w
    tokens, w = jax.lax.optimization_barrier((tokens, w))
    return tokens.astype(jnp.float32), after(tokens, w.view(jnp.uint16)).view(jnp.bfloat16).astype(jnp.float32)


def with_row_major_left(product: Callable[[Array, Array], Array], left: Array, right: Array) -> Array:
    """Its fast kernel takes no transposed left operand, so that one is really moved."""
    if not _needed():
        return product(left, right)
    row_major = with_layout_constraint(left, Layout(tuple(range(left.ndim))))
    return jax.lax.optimization_barrier(product(row_major, right))


def slice_rows(table: Array, start: Array, size: int) -> Array:
    """It would convert a whole bfloat16 table to slice it in a loop, or else copy it as bits before the loop."""
    if not _needed() or table.dtype != jnp.bfloat16:
        return jax.lax.dynamic_slice_in_dim(table, start, size)
    table, start = jax.lax.optimization_barrier((table, start))
    return jax.lax.dynamic_slice_in_dim(table.view(jnp.uint16), start, size).view(jnp.bfloat16)


def row_sums(x: Float[Array, "heads queries keys"]) -> Float[Array, "heads queries 1"]:
    """A product with ones reads `x` as it is. For a reduction, it would keep `x` in float32 as well."""
    if not _needed():
        return x.sum(-1, backend.wide(x.dtype), keepdims=True)
    ones = jnp.ones((len(x), x.shape[2], 2), x.dtype)
    return jnp.matmul(x, ones, precision="highest", preferred_element_type=backend.wide(x.dtype))[..., :1]


def argmax(logits: Float[Array, "rows vocabulary"]) -> Int[Array, " rows"]:
    """It vectorises two plain reductions, and not one over pairs."""
    if not _needed():
        return logits.argmax(1)
    last = logits.shape[1] - 1
    return jnp.where(logits == logits.max(1, keepdims=True), jnp.arange(last + 1), last).min(1)


def gelu(x: Array) -> Array:
    """The exact GELU. JAX's own goes through `erfc`, which costs it several times as much as `erf`."""
    return 0.5 * x * (1 + jax.lax.erf(x * 2**-0.5)) if _needed() else jax.nn.gelu(x, approximate=False)


def cos_and_sin(angles: Array) -> tuple[Array, Array]:
    """It thinks a cosine cheap and would repeat it in every head of every layer, but it stores a quotient."""
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if not _needed():
        return cos, sin
    length = jnp.sqrt(cos * cos + sin * sin)
    return cos / length, sin / length


def cache_type(dtype: Any) -> jnp.dtype:
    """It rewrites the whole of a bfloat16 array to update one slot of it."""
    return backend.wide(dtype) if _needed() else jnp.dtype(dtype)


def rematerialised(layer: Callable[..., Any], x: Array, *inputs: Any) -> Any:
    """`jax.checkpoint(layer)(x, *inputs)`, where the layer's first result is its activations.

    It drops the barrier that ties recomputing to the incoming gradient, and so would recompute most layers at once.
    """
    return _rematerialised(layer, (x, *inputs)) if _needed() else jax.checkpoint(layer)(x, *inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rematerialised(layer: Callable[..., Any], inputs: Any) -> Any:
    return layer(*inputs)


def _keep_inputs(layer: Callable[..., Any], inputs: Any) -> Any:
    """The indices of the differentiated leaves are kept as a dict's keys, which stay static."""
    values = custom_vjp_primal_tree_values(inputs)
    perturbed = dict.fromkeys(index for index, leaf in enumerate(jax.tree.leaves(inputs)) if leaf.perturbed)
    return layer(*values), (values, perturbed)


def _recompute(layer: Callable[..., Any], saved: Any, grad: Any) -> Any:
    (x, *others), perturbed = saved
    leaves, structure = jax.tree.flatten((x + _zero_after(grad), *others))

    def of_perturbed(chosen: dict[int, Array]) -> Any:
        return layer(*jax.tree.unflatten(structure, [chosen.get(index, leaf) for index, leaf in enumerate(leaves)]))

    (grads,) = jax.vjp(of_perturbed, {index: leaves[index] for index in perturbed})[1](grad)
    if 0 in grads:  # The layer below then waits until this one's activations have all been used.
        grads[0] += _zero_after(grads).astype(x.dtype)
    return (jax.tree.unflatten(structure, map(grads.get, range(len(leaves)))),)


def _zero_after(tree: Any) -> Any:
    """It reads all of `tree`. A single element would be computed apart, and ahead of the rest."""
    return 0 * sum(jnp.abs(leaf).max() for leaf in jax.tree.leaves(tree))


_rematerialised.defvjp(_keep_inputs, _recompute, symbolic_zeros=True)


def fork(x: Array) -> tuple[Array, Array]:
    """Two uses of the residual stream, whose gradients are summed by a reduction so that the sum is stored.

    It copies plain additions into their consumers, and would redo all later layers' sums in each layer.
    """
    return _fork(x) if _needed() else (x, x)


@jax.custom_vjp
def _fork(x: Array) -> tuple[Array, Array]:
    return x, x


_fork.defvjp(lambda x: ((x, x), None), lambda _, grads: (jnp.stack(grads).sum(0),))

"""The parameter transform: a frozen `base` tree and a trainable `adapter` tree give a model's parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from flax.core import meta
from jaxtyping import Array

from doran_jax.adapters import full, low_rank, parallel, prefix, vera
from doran_jax.adapters.norm import exact_matmul
from doran_jax.adapters.targets import Weights
from doran_jax.config import AdapterConfig
from doran_jax.errors import UserError
from doran_jax.structs import LowRankKernel
from doran_jax.trees import Tree, by_path

METHODS: dict[str, Any] = {
    **dict.fromkeys(("lora", "dora", "tau_dora", "doran"), low_rank),
    "vera": vera,
    "prefix": prefix,
    "parallel": parallel,
    "full": full,
}
"""Each method is a module with `init(key, weights, config)` and `emit(weights, adapter, config)`."""


def init(key: Array, base: Tree, config: AdapterConfig, weights: Mapping[str, Array] | None = None) -> Tree:
    """Makes the trainable tree for any Flax parameter tree. Prefixes aside, it starts as the base model.

    `weights` are parameters to train whole, such as a new head, by path. They replace or join the base's.
    """
    adapter = METHODS[config.method].init(key, by_path(meta.unbox(base)), config)
    return adapter | {"weights": {**adapter.get("weights", {}), **weights}} if weights else adapter


def attach(base: Tree, adapter: Tree, config: AdapterConfig, dropout_key: Array | None = None) -> Tree:
    """Returns `base` with each target kernel replaced by a `LowRankKernel`. No gradient reaches those kernels.

    Dropout needs a key, and acts only in this project's models: `merge` ignores it.
    """
    base = meta.unbox(base)
    return overlay(base, emit(by_path(base), adapter, config), dropout_key)


def merge(params: Tree) -> Tree:
    """Turns every `LowRankKernel` into an ordinary kernel, computed in float32 and rounded once."""
    return jax.tree.map(
        lambda leaf: _merge_kernel(leaf) if isinstance(leaf, LowRankKernel) else leaf,
        params,
        is_leaf=lambda leaf: isinstance(leaf, LowRankKernel),
    )


def emit(weights: Weights, adapter: Tree, config: AdapterConfig) -> dict[str, Any]:
    """The first half of `attach`: all that depends on the adapter, by path, and nothing of the base.

    The train step differentiates this once, however many micro-batches use the result.
    """
    try:
        return METHODS[config.method].emit(weights, adapter, config) | adapter.get("weights", {})
    except KeyError as missing:
        raise UserError(f"The adapter does not fit this base model and method: {missing} is missing.") from None


def overlay(base: Tree, changes: Mapping[str, Any], dropout_key: Array | None = None) -> Tree:
    """The second half of `attach`: puts what `emit` made at its paths."""
    seeds = None if dropout_key is None else jax.random.bits(dropout_key, (len(changes), 2), "uint32")
    for index, (path, change) in enumerate(sorted(changes.items())):
        if seeds is not None and isinstance(change, LowRankKernel) and change.dropout:
            change = dataclasses.replace(change, seed=seeds[index])
        base = _with_change(base, path.split("/"), change)
    return base


def _with_change(node: Any, path: list[str], change: Any) -> Any:
    if not path:
        wraps = isinstance(change, LowRankKernel)
        return dataclasses.replace(change, w=jax.lax.stop_gradient(node)) if wraps else change
    key = next((key for key in node if str(key) == path[0]), path[0])  # NNX numbers its lists with ints.
    return {**node, key: _with_change(node.get(key, {}), path[1:], change)}


@jax.jit
def _merge_kernel(kernel: LowRankKernel) -> Array:
    update = exact_matmul(kernel.a, kernel.b)
    merged = kernel.w.reshape(update.shape).astype(update.dtype) + update
    if kernel.gain is not None:
        merged = merged * kernel.gain
    return merged.reshape(kernel.w.shape).astype(kernel.w.dtype)

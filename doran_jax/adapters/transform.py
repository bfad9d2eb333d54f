"""The parameter transform: a frozen `base` tree and a trainable `adapter` tree give a model's parameters."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import meta
from jaxtyping import Array

from doran_jax.adapters import full, low_rank, parallel, prefix, token_rows, vera
from doran_jax.adapters.norm import exact_matmul
from doran_jax.adapters.stacking import by_name, stack
from doran_jax.adapters.targets import Weights
from doran_jax.config import AdapterConfig
from doran_jax.errors import UserError, require
from doran_jax.ops.quantized import dequantize
from doran_jax.structs import LowRankKernel, TrainedRows
from doran_jax.trees import Tree, is_quantized, path_name

METHODS: dict[str, Any] = {
    **dict.fromkeys(("lora", "dora", "tau_dora", "doran"), low_rank),
    "vera": vera,
    "prefix": prefix,
    "parallel": parallel,
    "full": full,
}
"""Each method is a module with `init(key, weights, config)` and `emit(weights, adapter, config)`."""
WRAPPERS = (LowRankKernel, TrainedRows)
"""The structs that hold the frozen array which they replace."""


def init(key: Array, base: Tree, config: AdapterConfig, weights: Mapping[str, Array] | None = None) -> Tree:
    """Makes the trainable tree for Linen parameters or an NNX model. Prefixes aside, it starts as the base model.

    Args:
        key: Decides the random start of the factors.
        base: The frozen parameters.
        config: The method, its rank and its targets.
        weights: Parameters to train whole, such as a new head, by path. They replace or join the base's.

    >>> adapter = init(jax.random.key(0), {"q": {"kernel": jnp.eye(4)}}, AdapterConfig("dora", 2, targets=("q",)))
    >>> {name: leaf.shape for name, leaf in sorted(adapter["kernels"]["q"].items())}
    {'a': (4, 2), 'b': (2, 4), 'm': (4,)}
    """
    frozen = weights_of(base)
    adapter = METHODS[config.method].init(key, frozen, config)
    if config.tokens and config.method != "full":
        adapter["token_rows"] = token_rows.init(frozen, config.tokens)
    return adapter | {"weights": {**adapter.get("weights", {}), **weights}} if weights else adapter


def attach(base: Tree, adapter: Tree, config: AdapterConfig, dropout_key: Array | None = None) -> Tree:
    """Returns `base` with each target kernel replaced by a `LowRankKernel`. No gradient reaches those kernels.

    Args:
        base: The frozen parameters.
        adapter: What `init` made, trained or not.
        config: The one that made `adapter`.
        dropout_key: Without one, nothing is dropped. Dropout acts only in this project's models: `merge` ignores it.

    >>> base, config = {"q": {"kernel": jnp.eye(4)}}, AdapterConfig("dora", targets=("q",))
    >>> attach(base, init(jax.random.key(0), base, config), config)["q"]["kernel"].gain.tolist()
    [1.0, 1.0, 1.0, 1.0]
    """
    return overlay(base, emit(weights_of(base), adapter, config), dropout_key)


def merge(params: Tree) -> Tree:
    """Turns every adapted or quantized kernel into an ordinary one, computed in float32 and rounded once.

    Args:
        params: What `attach` returned.

    >>> merge({"kernel": LowRankKernel(w=jnp.eye(2), a=jnp.ones((2, 1)), b=jnp.ones((1, 2)))})["kernel"].tolist()
    [[2.0, 1.0], [1.0, 2.0]]
    """

    def merged(leaf: Any) -> Any:
        if isinstance(leaf, TrainedRows):
            return jnp.asarray(leaf.w).at[jnp.array(leaf.ids)].set(leaf.rows.astype(leaf.w.dtype))
        return _merge_kernel(leaf) if isinstance(leaf, LowRankKernel) else dequantize(leaf)

    return jax.tree.map(merged, params, is_leaf=lambda leaf: isinstance(leaf, WRAPPERS) or is_quantized(leaf))


def weights_of(base: Tree) -> dict[str, Array]:
    """The base's arrays by path."""
    return {_weight_path(path): leaf for path, leaf in jax.tree.leaves_with_path(base, is_quantized)}


def weights_for_emit(base: Tree, adapter: Tree) -> dict[str, Array]:
    """`weights_of(base)`, with what `emit_stacked` would otherwise compute from them at each call."""
    weights = weights_of(base)
    return weights | low_rank.cached_norms(weights, adapter)


def split_whole(adapter: Tree) -> tuple[Tree, dict[str, Array]]:
    """The part of an adapter that `emit` computes with, and the weights that it only passes on."""
    return {name: part for name, part in adapter.items() if name != "weights"}, adapter.get("weights", {})


def emit(weights: Weights, adapter: Tree, config: AdapterConfig) -> dict[str, Any]:
    """The first half of `attach`: all that depends on the adapter, by path, and nothing of the base."""
    try:
        changes = METHODS[config.method].emit(weights, adapter, config)
    except KeyError as missing:
        raise UserError(f"The adapter does not fit this base model and method: {missing} is missing.") from None
    return changes | token_rows.emit(adapter.get("token_rows", {})) | adapter.get("weights", {})


def emit_stacked(
    weights: Weights, adapter: Tree, config: AdapterConfig, overlaps: list[Any] | None = None
) -> tuple[dict[str, Any], list[Any]]:
    """`emit` as the train step calls it, on `weights_for_emit`. See `low_rank.emit_stack` for the `overlaps`.

    The result is not stacked: XLA would put off each kernel's gradient until all could be joined, and keep its inputs.
    """
    adapter = stack(adapter)
    stacks, trunks = adapter.get("kernels", []), adapter.get("hypernetworks", [])
    emitted = [
        low_rank.emit_stack(weights, each, trunks, known, config)
        for each, known in zip(stacks, overlaps or [None] * len(stacks), strict=True)
    ]
    changes = by_name([each for each, _ in emitted]) | emit(weights, adapter | {"kernels": {}}, config)
    return changes, [overlap for _, overlap in emitted]


def overlay(base: Tree, changes: Mapping[str, Any], dropout_key: Array | None = None) -> Tree:
    """The second half of `attach`: puts what `emit` made at its paths."""
    waiting = dict(sorted(changes.items()))
    if dropout_key is not None:
        seeds = jax.random.bits(dropout_key, (len(waiting), 2), "uint32")
        for index, (path, change) in enumerate(waiting.items()):
            if isinstance(change, LowRankKernel) and change.dropout:
                waiting[path] = dataclasses.replace(change, seed=seeds[index])

    def changed(path: jax.tree_util.KeyPath, leaf: Array) -> Any:
        change = waiting.pop(_weight_path(path), leaf)
        return dataclasses.replace(change, w=jax.lax.stop_gradient(leaf)) if isinstance(change, WRAPPERS) else change

    params = jax.tree.map_with_path(changed, meta.unbox(base), is_leaf=is_quantized)
    for path, change in waiting.items():
        params = _with_new(params, path.split("/"), change)
    return params


def _weight_path(path: jax.tree_util.KeyPath) -> str:
    """An NNX variable, like a Linen box, holds its array under the attribute `value`."""
    return path_name(path[:-1] if path[-1] == jax.tree_util.GetAttrKey("value") else path)


def _with_new(node: Any, path: list[str], change: Any) -> Any:
    if not path:
        return change
    require(isinstance(node, Mapping), f"The model has no parameter {'/'.join(path)}, and only a dict can gain one.")
    key = next((key for key in node if str(key) == path[0]), path[0])  # NNX numbers its lists with ints.
    return {**node, key: _with_new(node.get(key, {}), path[1:], change)}


@jax.jit
def _merge_kernel(kernel: LowRankKernel) -> Array:
    update = exact_matmul(kernel.a, kernel.b)
    merged = dequantize(kernel.w).reshape(update.shape).astype(update.dtype) + update
    if kernel.gain is not None:
        merged = merged * kernel.gain
    return merged.reshape(kernel.w.shape).astype(kernel.w.dtype)

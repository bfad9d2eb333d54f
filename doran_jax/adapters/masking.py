"""Which leaves train, and which of those get weight decay."""

import jax
import optax

from doran_jax.adapters.stacking import Stack
from doran_jax.trees import Tree, by_path, is_quantized, map_by_path, path_name


def labels(tree: Tree) -> Tree:
    """Labels each leaf of an adapter, or of `{"base": ..., "adapter": ...}`, `frozen`, `decay` or `no_decay`.

    Magnitudes, tau, biases and other vectors get no decay.
    """

    def label(path: jax.tree_util.KeyPath, node: Tree) -> Tree:
        if isinstance(node, Stack):
            return jax.tree.map(lambda leaf: _by_axes(leaf.ndim - 1), node)
        name = path_name(path)
        is_frozen = name.startswith("base/") or name.rpartition("/")[2].startswith("frozen_")
        return "frozen" if is_frozen else _by_axes(node.ndim)

    return jax.tree.map_with_path(label, tree, is_leaf=lambda node: isinstance(node, Stack) or is_quantized(node))


def _by_axes(count: int) -> str:
    return "decay" if count > 1 else "no_decay"


def decay_mask(tree: Tree) -> Tree:
    """For `optax.adamw(mask=decay_mask)`."""
    return map_by_path(lambda _, label: label == "decay", labels(tree))


def freeze(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Hides frozen leaves from `optimizer`: they get zero updates and no state, and add nothing to a clipped norm."""

    def roles(tree: Tree) -> Tree:
        return map_by_path(lambda _, label: "frozen" if label == "frozen" else "trained", labels(tree))

    return optax.partition({"trained": optimizer, "frozen": optax.set_to_zero()}, roles)


def trainable(tree: Tree) -> dict[str, Tree]:
    """The leaves that train, by path."""
    label = by_path(labels(tree))
    return {path: leaf for path, leaf in by_path(tree).items() if label[path] != "frozen"}


def count_trainable(tree: Tree) -> int:
    return sum(leaf.size for leaf in trainable(tree).values())

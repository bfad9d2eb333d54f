"""Which leaves train, and which of those get weight decay."""

import jax
import optax

from doran_jax.adapters.stacking import Stack
from doran_jax.trees import Tree, by_path, is_quantized, map_by_path, path_name


def labels(tree: Tree) -> Tree:
    """Labels each leaf of an adapter, or of `{"base": ..., "adapter": ...}`, `frozen`, `decay` or `no_decay`.

    Magnitudes, tau, biases and other vectors get no decay.

    >>> labels({"base": {"kernel": jax.numpy.eye(2)}, "adapter": {"a": jax.numpy.eye(2), "m": jax.numpy.ones(2)}})
    {'adapter': {'a': 'decay', 'm': 'no_decay'}, 'base': {'kernel': 'frozen'}}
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
    """Whether each leaf of `tree` gets weight decay, for `optax.adamw(mask=decay_mask)`.

    >>> decay_mask({"a": jax.numpy.eye(2), "m": jax.numpy.ones(2)})
    {'a': True, 'm': False}
    """
    return map_by_path(lambda _, label: label == "decay", labels(tree))


def freeze(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Hides frozen leaves from `optimizer`: they get zero updates and no state, and add nothing to a clipped norm.

    >>> optimizer, ones = freeze(optax.sgd(0.5)), {"base": {"w": jax.numpy.ones(())}, "adapter": jax.numpy.ones(())}
    >>> jax.tree.map(float, optimizer.update(ones, optimizer.init(ones))[0])
    {'adapter': -0.5, 'base': {'w': 0.0}}
    """

    def roles(tree: Tree) -> Tree:
        return map_by_path(lambda _, label: "frozen" if label == "frozen" else "trained", labels(tree))

    return optax.partition({"trained": optimizer, "frozen": optax.set_to_zero()}, roles)


def trainable(tree: Tree) -> dict[str, Tree]:
    """The leaves that train, by path."""
    label = by_path(labels(tree))
    return {path: leaf for path, leaf in by_path(tree).items() if label[path] != "frozen"}


def count_trainable(tree: Tree) -> int:
    """The number of parameters in the leaves of `tree` that `labels` does not freeze.

    >>> count_trainable({"base": {"kernel": jax.numpy.eye(8)}, "adapter": {"m": jax.numpy.ones(8)}})
    8
    """
    return sum(leaf.size for leaf in trainable(tree).values())

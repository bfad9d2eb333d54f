"""Parameter trees keyed by path, such as `layers_0/attention/q/kernel`."""

import operator
from typing import Any

import jax

from doran_jax.structs import QuantizedKernel

Tree = Any


def is_quantized(node: Any) -> bool:
    """Such a kernel counts as one leaf, so that it keeps the path of the array that it stands for."""
    return isinstance(node, QuantizedKernel)


def path_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_path(tree: Tree) -> dict[str, Any]:
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_quantized)}


def map_by_path(function: Any, tree: Tree, *others: Tree) -> Tree:
    """`jax.tree.map` whose function also gets each leaf's path, as its first argument."""
    return jax.tree.map_with_path(
        lambda path, *leaves: function(path_name(path), *leaves), tree, *others, is_leaf=is_quantized
    )


def count_bytes(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def parent(path: str) -> str:
    return path.rpartition("/")[0]


def count_rows(tree: Tree) -> int:
    return len(jax.tree.leaves(tree)[0])


def split_rows(tree: Tree, rows: int) -> list[Tree]:
    """Cuts each array along its first axis. The last part may be shorter."""
    starts = range(0, count_rows(tree), rows)
    return [jax.tree.map(operator.itemgetter(slice(start, start + rows)), tree) for start in starts]

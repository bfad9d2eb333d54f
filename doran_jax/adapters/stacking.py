"""Holds the leaves of alike kernels on one leading axis, so that the train step computes with all of them at once.

Kernel by kernel, a model's hundreds of targets are ten thousand tiny operations to compile and to launch.
"""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from doran_jax.trees import Tree

SECTIONS = ("kernels", "hypernetworks")
"""The parts of an adapter that are stacked. Each is then a list of `Stack`, in place of a dict by name."""


@struct.dataclass
class Stack:
    arrays: Tree
    names: tuple[str, ...] = struct.field(pytree_node=False)

    def take(self, names: list[str]) -> Tree:
        rows = np.array([self.names.index(name) for name in names])
        return jax.tree.map(lambda array: array[rows], self.arrays)

    def split(self) -> dict[str, Tree]:
        leaves, structure = jax.tree.flatten(self.arrays)
        rows = zip(*map(_rows, leaves), strict=True)
        return {name: jax.tree.unflatten(structure, row) for name, row in zip(self.names, rows, strict=True)}


def stack(tree: Tree) -> Tree:
    """Stacks each adapter in `tree`, such as an optimizer's moments, unless it is stacked already."""
    return _map_sections(lambda section: _stacks(section) if isinstance(section, dict) else section, tree)


def unstack(tree: Tree) -> Tree:
    return _map_sections(lambda section: section if isinstance(section, dict) else by_name(section), tree)


def by_name(stacks: list[Stack]) -> dict[str, Tree]:
    return {name: tree for each in stacks for name, tree in each.split().items()}


def _map_sections(function: Any, tree: Tree) -> Tree:
    def is_adapter(node: Any) -> bool:
        return isinstance(node, dict) and SECTIONS[0] in node

    def mapped(node: Any) -> Any:
        return node | {name: function(node[name]) for name in SECTIONS if name in node} if is_adapter(node) else node

    return jax.tree.map(mapped, tree, is_leaf=is_adapter)


def _stacks(trees: dict[str, Tree]) -> list[Stack]:
    alike = defaultdict(list)
    for name, tree in sorted(trees.items()):
        alike[tuple((key, leaf.shape, leaf.dtype) for key, leaf in sorted(tree.items()))].append(name)
    return [Stack(jax.tree.map(_joined, *map(trees.get, names)), tuple(names)) for names in alike.values()]


@jax.jit
def _joined(*arrays: jax.Array) -> jax.Array:
    return jnp.stack(arrays)


def _rows(array: jax.Array) -> list[jax.Array]:
    """Outside `jit`, one small program then serves every row."""
    if isinstance(array, jax.core.Tracer):
        return list(jnp.unstack(array))
    return [_row(array, index) for index in range(len(array))]


_row = jax.jit(lambda array, index: array[index])

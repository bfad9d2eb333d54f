"""Putting any model's trees on a mesh."""

import math
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from doran_jax.errors import require
from doran_jax.mesh import AXES
from doran_jax.training import sharding
from doran_jax.trees import Tree

LEAST_SHARDED = 2**16
"""Smaller arrays are not worth gathering."""


def mesh_of(sizes: Mesh | Mapping[str, int] | None) -> Mesh:
    if isinstance(sizes, Mesh):
        require(sizes.axis_names == AXES, f"A mesh's axes must be named {AXES}, not {sizes.axis_names}.")
        return sizes
    sizes, devices = dict(sizes or {}), jax.device_count()
    require(sizes.keys() <= set(AXES), f"A mesh's axes are {AXES}, not {tuple(sizes)}.")
    sizes.setdefault("data", devices // math.prod(sizes.values()))
    require(math.prod(sizes.values()) == devices, f"The mesh {sizes} does not cover the {devices} devices.")
    return sharding.on_devices(AbstractMesh(tuple(sizes.get(axis, 1) for axis in AXES), AXES, (AxisType.Auto,) * 3))


def place(tree: Tree, copy: bool = False) -> Tree:
    """An array that lies on the current mesh stays as it lies. Any other large matrix is split along `fsdp`."""
    mesh = jax.sharding.get_mesh()

    def layout(leaf: Any) -> NamedSharding:
        if getattr(getattr(leaf, "sharding", None), "mesh", None) == mesh:
            return leaf.sharding
        shape = jax.numpy.shape(leaf)
        divisible = [axis for axis, size in enumerate(shape) if size % mesh.shape["fsdp"] == 0]
        if len(shape) < 2 or math.prod(shape) < LEAST_SHARDED or not divisible:
            return NamedSharding(mesh, PartitionSpec())
        return NamedSharding(mesh, PartitionSpec(*[None] * max(divisible, key=shape.__getitem__), "fsdp"))

    placed = jax.device_put(tree, jax.tree.map(layout, tree))
    return jax.tree.map(lambda leaf: leaf.copy(), placed) if copy else placed

"""The names of the mesh axes, and moving arrays on and off whichever mesh is current."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from doran_jax.trees import Tree

AXES = ("data", "fsdp", "tensor")
ROW_AXES = ("data", "fsdp")


def axis_size(*axes: str) -> int:
    """Devices along the named axes. It is 1 outside a mesh, and on a user's mesh with other names."""
    shape = jax.sharding.get_abstract_mesh().shape
    return math.prod(shape[axis] for axis in axes) if tuple(shape) == AXES else 1


def for_each_array(weight: Tree, sharding: NamedSharding | None) -> Tree:
    """A weight's sharding, for each of its arrays. An axis that does not divide, as scales may not, stays whole."""
    if sharding is None:
        return None

    def fitted(array: Any) -> NamedSharding:
        pairs = zip(sharding.spec, array.shape, strict=False)
        counts = [
            (axes, size, math.prod(sharding.mesh.shape[a] for a in jax.tree.leaves(axes))) for axes, size in pairs
        ]
        return sharding.update(spec=[None if size % devices else axes for axes, size, devices in counts])

    return jax.tree.map(fitted, weight)


def shard_rows(x: Tree) -> Tree:
    """Pins activations to their rows' devices, so that the compiler moves weights instead."""
    return jax.lax.with_sharding_constraint(x, PartitionSpec(ROW_AXES)) if axis_size(*AXES) > 1 else x


def share_rows_over_fsdp(x: Any) -> Any:
    """Gives a matrix's rows to all the devices that share a weight, so that the compiler need not gather it."""
    return jax.lax.with_sharding_constraint(x, PartitionSpec("data", PartitionSpec.UNCONSTRAINED))


def replicate(x: Tree) -> Tree:
    """Inside `jit`: gives every device, and so every host, the whole of a result."""
    return jax.lax.with_sharding_constraint(x, PartitionSpec()) if axis_size(*AXES) > 1 else x


def put_rows(tree: Tree) -> Tree:
    """Splits host arrays, which every host holds whole, over the devices by row."""
    if axis_size(*AXES) == 1:
        return jax.device_put(tree)
    sharding = NamedSharding(jax.sharding.get_mesh(), PartitionSpec(ROW_AXES))
    return jax.tree.map(lambda array: put_slices(array, sharding), tree)


def put_slices(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    """Gives this host's devices their slices of an array that every host holds whole."""
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

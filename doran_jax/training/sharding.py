"""The (data, fsdp, tensor) mesh, and the one table that says where each weight lives."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from doran_jax.config import MeshConfig
from doran_jax.errors import require
from doran_jax.mesh import AXES, for_each_array
from doran_jax.models.settings import Architecture
from doran_jax.trees import Tree, map_by_path

RULES = (
    (r"/(q|k|v|gate|up)/kernel$", P("fsdp", "tensor")),
    (r"/(o|down)/kernel$", P("tensor", "fsdp")),
    # By width, because many vocabularies divide by nothing.
    (r"(^|/)(un)?embedding$", P(None, ("fsdp", "tensor"))),
    (r"", P()),
)
"""The first match wins. Adapters are small and replicated; a fully trained weight follows its path."""

FITTING_SHARE = 0.7
"""Weights fit while they take at most this share of a device's memory."""
ROOMY_SHARE = 0.25
"""Once they are gathered anyway, they are spread over a host until they take no more than this."""


def sharding_of(path: str, mesh: Mesh | AbstractMesh) -> NamedSharding:
    return NamedSharding(mesh, next(spec for pattern, spec in RULES if re.search(pattern, path)))


def shardings(tree: Tree, mesh: Mesh | AbstractMesh) -> Tree:
    return map_by_path(lambda path, leaf: for_each_array(leaf, sharding_of(path, mesh)), tree)


def bytes_per_device(tree: Tree, mesh: Mesh | AbstractMesh) -> int:
    pairs = zip(jax.tree.leaves(tree), jax.tree.leaves(shardings(tree, mesh)), strict=True)
    return sum(math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf, sharding in pairs)


def choose_mesh(
    config: MeshConfig, devices: int, arch: Architecture, memory_share: float, linked: int | None = None
) -> AbstractMesh:
    """Fills in unset axes. `memory_share` is the part of one device's memory that unsharded weights would take.

    `linked` devices share fast links, by default all.
    """
    tensor, given = config.tensor or 1, math.prod(size or 1 for size in (config.data, config.fsdp, config.tensor))
    require(devices % given == 0, f"The --mesh flags multiply to {given}, which does not divide {devices} devices.")
    left = devices // given
    if config.data and config.fsdp and not config.tensor:
        tensor, left = left, 1
    if config.data or config.fsdp:
        data, fsdp = config.data or left, config.fsdp or left
    else:
        fsdp = _default_fsdp(math.gcd(left, arch.width // tensor), memory_share / tensor, (linked or devices) // tensor)
        data = left // fsdp
    require(data * fsdp * tensor == devices, f"A {data}x{fsdp}x{tensor} mesh does not cover the {devices} devices.")
    for name, size in (("key-value heads", arch.kv_heads), ("MLP units", arch.mlp_width)):
        require(size % tensor == 0, f"--mesh.tensor {tensor} does not divide the model's {size} {name}.")
    require(
        arch.width % (fsdp * tensor) == 0,
        f"--mesh.fsdp {fsdp} times --mesh.tensor {tensor} does not divide the model's width, {arch.width}.",
    )
    return AbstractMesh((data, fsdp, tensor), AXES, (AxisType.Auto,) * 3)


def _default_fsdp(most: int, memory_share: float, linked: int) -> int:
    """Replicates weights that fit, and gathers over slow links only those that do not fit within the fast ones."""
    if memory_share <= FITTING_SHARE:
        return 1
    sizes = [size for size in range(1, most + 1) if most % size == 0]
    roomy = [size for size in sizes if size <= linked and memory_share / size <= ROOMY_SHARE]
    fitting = [size for size in sizes if size >= math.gcd(most, linked) and memory_share / size <= FITTING_SHARE]
    return min(roomy or fitting or [most])


def on_devices(mesh: AbstractMesh, devices: Sequence[Any] | None = None) -> Mesh:
    """Places the devices, by default all. The slow links between GPU hosts or TPU slices go to the outermost axes."""
    devices = devices or jax.devices()
    slice_sizes = Counter(getattr(device, "slice_index", 0) for device in devices)
    if len(slice_sizes) == 1 or len(set(slice_sizes.values())) > 1:
        grid = mesh_utils.create_device_mesh(mesh.axis_sizes, devices, allow_split_physical_axes=True)
        return Mesh(grid, mesh.axis_names, mesh.axis_types)
    across: list[int] = []
    for size in mesh.axis_sizes:
        across.append(math.gcd(size, len(slice_sizes) // math.prod(across)))
    within = [size // slices for size, slices in zip(mesh.axis_sizes, across, strict=True)]
    grid = mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
    return Mesh(grid, mesh.axis_names, mesh.axis_types)

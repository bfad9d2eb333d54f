"""The devices that are present or planned for, and how much memory each has."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from doran_jax.config import ComputeConfig
from doran_jax.errors import require
from doran_jax.ops import backend

GIB = 2**30
GPUS = {
    **{"b200": 178, "h200": 139, "h100": 79, "a100-80": 79, "a100-40": 39.3, "a6000": 47, "l40s": 44},
    **{"rtx5090": 31, "rtx4090": 23.5, "rtx3090": 23.5, "a10g": 22, "l4": 22, "rtx3060": 11.6, "rtx4060": 7.6},
}
TPUS = {"v4": 30.7, "v5e": 15.7, "v5p": 95, "v6e": 31.2}
"""GiB on each device."""
GPUS_IN_A_HOST = 8

least_in_cluster: int | None = None
"""Set when hosts join, so that all of them plan with one figure."""


class Hardware(NamedTuple):
    kind: str
    backend: backend.Backend
    capacity: int
    """Bytes that one device may use."""
    devices: int
    linked: int
    """Devices that share fast links: the GPUs of a host, or a TPU slice."""

    @classmethod
    def present(cls, config: ComputeConfig) -> "Hardware":
        slices = [getattr(device, "slice_index", device.process_index) for device in jax.devices()]
        kind = jax.devices()[0].device_kind
        return cls(kind, backend.current(), device_memory(config), len(slices), slices.count(slices[0]))

    @classmethod
    def named(cls, name: str, devices: int, config: ComputeConfig) -> "Hardware":
        require(name in GPUS | TPUS, f"--device {name} is unknown. The known ones are: {', '.join(GPUS | TPUS)}.")
        if name in TPUS:
            return cls(name, backend.TPU, int((config.device_memory or TPUS[name]) * GIB), devices, devices)
        usable = config.device_memory or GPUS[name] * backend.GPU_MEMORY_SHARE
        return cls(name, backend.GPU, int(usable * GIB), devices, GPUS_IN_A_HOST)


def device_memory(config: ComputeConfig) -> int:
    return int(config.device_memory * GIB) if config.device_memory else least_in_cluster or reported_memory()


def reported_memory() -> int:
    statistics = jax.local_devices()[0].memory_stats()
    return statistics["bytes_limit"] if statistics else host_memory() // jax.local_device_count()


def host_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or less where a container or a Slurm job sets a limit on this process's control group."""
    membership = root / "proc/self/cgroup"
    limits = [psutil.virtual_memory().total]
    group = Path(membership.read_text().rpartition("::/")[2].strip() if membership.exists() else "")
    for folder in (group, *group.parents):
        with contextlib.suppress(OSError, ValueError):  # There is no such group, or its limit is "max".
            limits.append(int((root / "sys/fs/cgroup" / folder / "memory.max").read_text()))
    return min(limits)

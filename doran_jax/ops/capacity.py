"""How much memory a device has."""

import contextlib
from pathlib import Path

import jax
import psutil

from doran_jax.config import ComputeConfig

GIB = 2**30
RUNTIME_BYTES = GIB
"""The runtime, the compiled program and the allocator's slack."""


def device_memory(config: ComputeConfig) -> int:
    if config.device_memory:
        return int(config.device_memory * GIB)
    statistics = jax.local_devices()[0].memory_stats()
    return statistics["bytes_limit"] if statistics else host_memory() // jax.local_device_count()


def host_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or less where a container or a Slurm job sets a limit on this process's control group."""
    own, limits = root / "proc/self/cgroup", [psutil.virtual_memory().total]
    group = Path(own.read_text().rpartition("::/")[2].strip() if own.exists() else "")
    for folder in (group, *group.parents):
        with contextlib.suppress(OSError, ValueError):  # There is no such group, or its limit is "max".
            limits.append(int((root / "sys/fs/cgroup" / folder / "memory.max").read_text()))
    return min(limits)

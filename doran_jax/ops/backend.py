"""The one record of what differs between kinds of device."""

from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class Backend:
    platform: str
    micro_batch_tokens: int = 16384
    """The most tokens worth giving a device at once in training."""
    micro_batch_overhead: int = 512
    """What one read of the weights costs, counted in tokens."""
    scoring_tokens: int = 16384
    calls_at_once: int = 1
    """Forward passes that one device is given at a time."""
    runs_ahead: bool = True
    """Whether the host queues a step before it reads the result of the one before."""
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        return dict(self.options) or None


CPU = Backend(
    "cpu",
    micro_batch_tokens=1024,  # Past this, it runs out of cache.
    micro_batch_overhead=96,
    scoring_tokens=1024,
    calls_at_once=2,  # One call leaves the cores idle between its operations, and a second fills those gaps.
    runs_ahead=False,  # See `allocator.reuse_pages`.
    # The default scheduler starts all work that is ready, so it would gather or rematerialise every layer at once.
    options=(("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"), ("xla_cpu_prefer_vector_width", 512)),
)
GPU = Backend("gpu")
TPU = Backend("tpu")

use = jax.make_user_context(None)
"""`with use(GPU):` swaps the record. It is part of the key under which `jit` keeps a traced function."""


def current() -> Backend:
    """Asks for the devices, so it must not be called on import."""
    return use.value or {"cpu": CPU, "tpu": TPU}.get(jax.default_backend(), GPU)

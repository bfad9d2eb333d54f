"""The one record of what differs between kinds of device."""

import os
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from numpy._core._multiarray_umath import __cpu_features__

GPU_MEMORY_SHARE = 0.92
"""The rest is for CUDA's context, NCCL and cuDNN."""


@dataclass(frozen=True)
class Backend:
    platform: str
    narrow_activations: bool = True
    """Whether activations have the products' type, rather than at least float32."""
    bfloat16_products: bool = True
    """False for an x86 CPU with no instructions for them, where the same sums are faster on widened operands."""
    fused_attention: str | None = None
    """The kernel that a run tries against the portable one."""
    stored_attention_keys: int = 512
    """Attention keeps its probabilities for the backward pass in rows up to this length, and else recomputes them."""
    attention_band: int = 256
    """The fewest queries that are worth products of their own, to skip the keys after them."""
    vocabulary_chunk: int = 8192
    """The most logits of one token that the loss holds at once."""
    micro_batch_tokens: int = 16384
    """The most tokens worth giving a device at once in training."""
    micro_batch_overhead: int = 512
    """What one read of the weights costs, counted in tokens."""
    scoring_tokens: int = 16384
    calls_at_once: int = 1
    """Forward passes that one device is given at a time."""
    runs_ahead: bool = True
    """Whether the host queues a step before it reads the result of the one before."""
    runtime_bytes: int = 2**28
    """Of a device's memory, for the compiled programs and the allocator's slack."""
    planned_share: float = 0.96
    """The part of a device's memory that a micro-batch's estimate may fill."""
    trusted_share: float = 0.0
    """An estimate that fills more of it than this is checked against the compiler's own figure."""
    cpu_workarounds: bool = False
    """Whether `workarounds.py` and `allocator.py` act."""
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        return dict(self.options) or None


CPU = Backend(
    "cpu",
    narrow_activations=False,  # It has no bfloat16 arithmetic outside products.
    bfloat16_products=__cpu_features__["AVX512BF16"] or not __cpu_features__["AVX2"],
    stored_attention_keys=2048,
    attention_band=160,
    vocabulary_chunk=1024,
    micro_batch_tokens=1024,  # Past this, it runs out of cache.
    micro_batch_overhead=96,
    scoring_tokens=1024,
    calls_at_once=2,  # One call leaves the cores idle between its operations, and a second fills those gaps.
    runs_ahead=False,  # See `allocator.reuse_pages`.
    runtime_bytes=2**30,
    planned_share=0.9,
    trusted_share=0.5,  # Past this, the step is also best compiled before the weights take the compiler's room.
    cpu_workarounds=True,
    # The default scheduler starts all work that is ready, so it would gather or rematerialise every layer at once.
    options=(("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"), ("xla_cpu_prefer_vector_width", 512)),
)
GPU = Backend("gpu", fused_attention="cudnn")
TPU = Backend("tpu", fused_attention="splash")

use = jax.make_user_context(None)
"""`with use(GPU):` swaps the record. It is part of the key under which `jit` keeps a traced function."""


def current() -> Backend:
    """Asks for the devices, so it must not be called on import."""
    return use.value or {"cpu": CPU, "tpu": TPU}.get(jax.default_backend(), GPU)


def wide(dtype: Any) -> jnp.dtype:
    """The type in which products of `dtype` are accumulated, and in which norms, softmax and the loss are taken."""
    return jnp.promote_types(dtype, jnp.float32)


def activation_type(dtype: Any) -> jnp.dtype:
    """What passes between layers whose products take `dtype`."""
    return jnp.dtype(dtype) if current().narrow_activations else wide(dtype)


def claim_device_memory() -> None:
    """Call before JAX opens its devices. It would otherwise leave a quarter of each GPU unused."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # The older name. JAX refuses to be given both.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))


def spare_cpu_threads() -> None:
    """Call before JAX opens its devices. A simulated device needs one thread to run a program, and one to queue more.

    With 32 programs queued, the second blocks. In XLA's default pool it may be the thread that a collective waits for.
    """
    if (devices := jax.config.values["jax_num_cpu_devices"]) > 1:
        os.environ.setdefault("PJRT_NPROC", str(max(2 * devices, os.cpu_count() or 0)))

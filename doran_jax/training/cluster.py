"""Starting JAX, on one host or many, and agreeing between hosts."""

import contextlib
import json
import signal
import threading
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from doran_jax.config import ClusterConfig
from doran_jax.errors import UserError
from doran_jax.files import cache_folder
from doran_jax.ops import backend, capacity

MIB = 2**20
"""The unit in which hosts compare memory, since `largest` takes 32 bits."""


def start(config: ClusterConfig) -> None:
    """Call before any array exists. Only `config.detect` lets JAX look for a cluster."""
    backend.claim_device_memory()
    backend.spare_cpu_threads()
    joins = bool(config.detect or config.coordinator)
    # Only process 0 writes this cache. Where it alone then finds a program, the others wait for it to autotune.
    if jax.config.values["jax_compilation_cache_dir"] is None and not (joins or jax.distributed.is_initialized()):
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # A start has dozens of small programs.
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # See `allocator.reuse_pages`.
    if joins and not jax.distributed.is_initialized():
        _join(config)
    if jax.distributed.is_initialized() and capacity.least_in_cluster is None:
        capacity.least_in_cluster = -largest(-(capacity.reported_memory() // MIB)) * MIB


def _join(config: ClusterConfig) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # `StopRequests` handles SIGTERM.
    # The address that others dial need not be one of this host's, so it listens on all, unless they are all local.
    is_local = str(config.coordinator).startswith(("127.0.0.1:", "localhost:", "[::1]:"))
    jax.distributed.initialize(
        config.coordinator,
        config.processes,
        config.process_id,
        config.local_devices,
        cluster_detection_method=None if config.detect else "deactivate",
        heartbeat_timeout_seconds=config.timeout,
        shutdown_timeout_seconds=config.timeout,
        coordinator_bind_address=config.coordinator if is_local else None,
    )


def is_leader() -> bool:
    """The one host that writes logs and results."""
    return jax.process_index() == 0


def largest(value: int) -> int:
    """The largest of the hosts' values. Every host must call it."""
    return value if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(value)).max())


def from_leader(value: Any) -> Any:
    """The leader's JSON value, for a choice that hosts must not make apart. Every host must call it."""
    if jax.process_count() == 1:
        return value
    text = json.dumps(value).encode()
    padded = np.frombuffer(text.ljust(largest(len(text))), np.uint8)
    return json.loads(np.asarray(multihost_utils.broadcast_one_to_all(padded), np.uint8).tobytes())


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Ends a block on all hosts at once, and fails on all of them if it failed on one."""
    try:
        yield
    except (UserError, OSError):
        largest(1)
        raise
    if largest(0):
        raise UserError("Another host stopped with an error; see its log.")


class StopRequests:
    """Defers SIGTERM and Ctrl-C, until all hosts agree to stop. A second Ctrl-C interrupts at once."""

    received = agreed = 0

    def __enter__(self) -> Self:
        handled = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        self.previous = {number: signal.signal(number, self._note) for number in handled}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.previous.items():
            signal.signal(number, handler)

    def poll(self) -> None:
        """Queues the question on the devices of the current mesh, and does not wait for the answer."""
        if jax.process_count() > 1:
            mesh = jax.sharding.get_mesh()
            by_device = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
            mine = np.full(1, self.received, np.int32)
            self.answer = jax.make_array_from_callback((mesh.size,), by_device, lambda _: mine).max()

    def read(self) -> int:
        """The signal that any host had at the last poll, or 0."""
        self.agreed = int(self.answer) if jax.process_count() > 1 else self.received
        return self.agreed

    def _note(self, number: int, _: object) -> None:
        if self.received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number

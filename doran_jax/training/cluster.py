"""Starting JAX, on one host or many, and agreeing between hosts."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from doran_jax.config import ClusterConfig
from doran_jax.errors import UserError
from doran_jax.files import cache_folder


def start(config: ClusterConfig) -> None:
    """Call before any array exists. Only `config.detect` lets JAX look for a cluster."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # See `allocator.reuse_pages`.
    if jax.distributed.is_initialized() or not (config.detect or config.coordinator):
        return
    jax.config.update("jax_enable_preemption_service", False)  # `stop_requests` handles SIGTERM.
    jax.distributed.initialize(
        config.coordinator,
        config.processes,
        config.process_id,
        cluster_detection_method=None if config.detect else "deactivate",
        heartbeat_timeout_seconds=config.timeout,
        shutdown_timeout_seconds=config.timeout,
        coordinator_bind_address=config.coordinator,
    )


def is_leader() -> bool:
    """The one host that writes logs and results."""
    return jax.process_index() == 0


def largest(value: int) -> int:
    """The largest of the hosts' values. Every host must call it."""
    return value if jax.process_count() == 1 else int(multihost_utils.process_allgather(np.int32(value)).max())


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


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Defers SIGTERM and Ctrl-C. Yields a function that gives the signal any host has had, or 0.

    A second Ctrl-C interrupts at once.
    """
    received = 0

    def note(number: int, _: object) -> None:
        nonlocal received
        if received == number == signal.SIGINT:
            raise KeyboardInterrupt
        received = number

    handled = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in handled}
    try:
        yield lambda: largest(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

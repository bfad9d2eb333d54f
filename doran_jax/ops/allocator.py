"""The process's memory on a CPU: reusing a step's scratch pages, and letting go of what is no longer needed."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator
from pathlib import Path

import jax

from doran_jax.ops import backend

# From glibc's malloc.h, with their defaults.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
DEFAULTS = {M_TRIM_THRESHOLD: 128 * 1024, M_MMAP_MAX: 65536}
MOST_MAPPINGS = 30_000
"""Linux allows a process 65,530 by default."""


@contextlib.contextmanager
def reuse_pages() -> Iterator[None]:
    """XLA allocates one large buffer for each call, which glibc maps and unmaps. This keeps it on the heap.

    Only the main thread's heap can hold so large a block, so the step must be dispatched synchronously.
    """
    if not (libc := _glibc()):
        yield
        return
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for option, value in DEFAULTS.items():
            libc.mallopt(option, value)
        release_pages()


def release_pages() -> None:
    """Hands freed memory back, such as the hundreds of megabytes that compiling leaves."""
    if libc := _glibc():
        libc.malloc_trim(0)


def release_programs() -> None:
    """Each compiled kernel has memory mappings of its own, and XLA crashes once a process can have no more."""
    if _glibc() and Path("/proc/self/maps").read_bytes().count(b"\n") > MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if backend.current().cpu_workarounds and platform.libc_ver()[0] == "glibc" else None

"""Stops each step on a CPU from faulting its scratch memory in afresh."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import jax

# From glibc's malloc.h, with their defaults.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
DEFAULTS = {M_TRIM_THRESHOLD: 128 * 1024, M_MMAP_MAX: 65536}


@contextlib.contextmanager
def reuse_pages() -> Iterator[None]:
    """XLA allocates one large buffer for each call, which glibc maps and unmaps. This keeps it on the heap.

    Only the main thread's heap can hold so large a block, so the step must be dispatched synchronously.
    """
    if jax.default_backend() != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for option, value in DEFAULTS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)

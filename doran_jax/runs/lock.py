"""Keeps two runs out of one folder."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from doran_jax.errors import UserError, require
from doran_jax.files import is_remote, read_json, write_json

LEASE_SECONDS = 60.0
BUSY = "Another run is using {}. Wait for it, or choose another --workdir."


@contextlib.contextmanager
def exclusive(folder: epath.Path) -> Iterator[None]:
    """The operating system frees a local lock however its process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(lease(folder) if is_remote(folder) else filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(BUSY.format(folder)) from None
        yield


@contextlib.contextmanager
def lease(folder: epath.Path) -> Iterator[None]:
    """A bucket has no locks, so the owner keeps rewriting a file, and one that stands still has been abandoned."""
    path, owner, released = folder / ".lease", uuid.uuid4().hex, threading.Event()
    if path.exists():
        seen = read_json(path)
        time.sleep(LEASE_SECONDS)
        require(not path.exists() or read_json(path) == seen, BUSY.format(folder))
    write_json(path, {"owner": owner})
    time.sleep(LEASE_SECONDS / 20)  # Of two runs that start together, the later write wins.
    require(read_json(path)["owner"] == owner, BUSY.format(folder))

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 4):
            write_json(path, {"owner": owner, "renewed": time.time()})

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        path.unlink()

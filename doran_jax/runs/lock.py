"""Keeps two runs out of one folder."""

import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from doran_jax.errors import UserError, require
from doran_jax.files import is_remote, read_json, write_json

log = logging.getLogger(__name__)
LEASE_SECONDS = 60.0
BUSY = "Another run is using {}. Wait for it, or choose another --workdir."


@contextlib.contextmanager
def exclusive(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """Yields a function that fails if the folder has been lost. A local lock is freed however its process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    if is_remote(folder):
        with lease(folder) as check:
            yield check
        return
    try:
        held = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(BUSY.format(folder)) from None
    with held:
        yield lambda: None


@contextlib.contextmanager
def lease(folder: epath.Path) -> Iterator[Callable[[], None]]:
    """A bucket has no locks, so the owner keeps rewriting a file, and one that stands still has been abandoned."""
    path, owner = folder / ".lease", uuid.uuid4().hex
    released, lost = threading.Event(), threading.Event()
    if path.exists():
        seen = read_json(path)
        time.sleep(LEASE_SECONDS)
        require(not path.exists() or read_json(path) == seen, BUSY.format(folder))
    write_json(path, {"owner": owner})
    time.sleep(LEASE_SECONDS / 20)  # Of two runs that start together, the later write wins.
    require(read_json(path)["owner"] == owner, BUSY.format(folder))

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / 4):
            try:
                if read_json(path)["owner"] != owner:
                    return lost.set()
                write_json(path, {"owner": owner, "renewed": time.time()})
            except Exception as error:  # Each store's client has errors of its own, and the next try may succeed.
                log.warning(f"Could not renew {path}: {error}")

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield lambda: require(not lost.is_set(), f"Another run has taken over {folder}, so this one stopped.")
    finally:
        released.set()
        renewer.join()
        if not lost.is_set():
            path.unlink()

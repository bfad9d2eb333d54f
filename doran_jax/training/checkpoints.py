"""Orbax checkpoints of the adapter and the optimizer. No other file imports Orbax.

A checkpoint is a folder named after its step. It has two flat trees keyed by path, `adapter` and `optimizer`, and
metadata with their checksums and the run's notes. Format 1 has no metadata, and Adam's `mu` and `nu` as trees.
"""

import contextlib
import copy
import functools
import json
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import optax
from etils import epath, epy

from doran_jax.errors import DivergedError, UserError, require
from doran_jax.files import absolute_path, is_remote
from doran_jax.ops import allocator
from doran_jax.training import cluster
from doran_jax.training.checksum import base_checksum, checksum, digest
from doran_jax.training.hooks import Progress
from doran_jax.trees import Tree, by_path, map_by_path

with epy.lazy_imports():  # It takes a second, which the first step need not wait for.
    from orbax.checkpoint.experimental import v1 as ocp

log = logging.getLogger(__name__)
KEPT = 2


class DamagedError(UserError):
    pass


def saved_steps(folder: epath.Path) -> list[int]:
    """In order. Orbax gives a checkpoint its number, or on GCS its commit file, only when it is whole."""
    steps = sorted(int(path.name) for path in folder.iterdir() if path.name.isdigit()) if folder.exists() else []
    return [step for step in steps if not is_remote(folder) or ocp.is_orbax_checkpoint(folder / str(step))]


def latest_step(folder: epath.Path) -> int:
    return max(saved_steps(folder), default=0)


def read_notes(folder: epath.Path, step: int) -> dict[str, Any]:
    return _metadata(folder / str(step)).get("notes", {})


def load_adapter(path: epath.Path, like: Tree) -> Tree:
    """Onto the shardings of `like`, whatever mesh saved it."""
    return _load(path, {"adapter": like}, _metadata(path))["adapter"]


def save_adapter(path: epath.Path, adapter: Tree) -> None:
    trees = {"adapter": by_path(adapter)}
    ocp.save_checkpointables(path, trees, overwrite=True, custom_metadata=_with_checksums(trees, {}))


class Checkpoints:
    """Resumes from `folder`, and saves to it in the background: every so many steps, at each new best, and at the end.

    It keeps the last two and the best. A damaged one is moved aside, and the one before it is used.
    """

    def __init__(self, folder: str | os.PathLike[str], every: int = 200) -> None:
        self.folder, self.every = absolute_path(folder), every

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        self.checkpointer: Any = None
        self.pending: Any = None
        self.base_checksum = ""
        self._restore_latest(progress)
        try:
            with contextlib.closing(self):
                yield
        except DivergedError:  # These are the weights that gave it, so the checkpoint before them becomes the latest.
            self._set_aside(progress.step, self.folder.parent / "diverged-checkpoint")
            raise

    def __call__(self, progress: Progress) -> None:
        best = progress.notes.get("best_step")
        scheduled = progress.is_last or progress.step % self.every == 0
        if not (scheduled or progress.step == best):
            return
        for function in progress.before_save:
            function()
        allocator.release_pages()  # Saving can then use the room that the step's scratch memory had.
        self._wait()
        # A run that falls back to an earlier checkpoint needs the best of that time too.
        kept = progress.notes["kept"] = (progress.notes.get("kept", []) + [[progress.step, best]] * scheduled)[-KEPT:]
        self.kept_steps = {progress.step, *(step for pair in kept for step in pair)}
        trees = {"adapter": by_path(progress.adapter), "optimizer": _saved_leaves(progress.optimizer)}
        self.base_checksum = self.base_checksum or base_checksum(progress.base)
        metadata = _with_checksums(trees, {"notes": copy.deepcopy(progress.notes), "base": self.base_checksum})
        with self._reported():
            self.checkpointer = self.checkpointer or ocp.training.Checkpointer(
                self.folder, preservation_policy=self, cleanup_tmp_directories=True
            )
            self.pending = self.checkpointer.save_checkpointables_async(
                progress.step,
                {name: tree for name, tree in trees.items() if tree},
                force=True,
                custom_metadata=metadata,
            )

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Orbax asks this as it saves."""
        return [checkpoint.step in self.kept_steps for checkpoint in checkpoints]

    def close(self) -> None:
        self._wait()
        if self.checkpointer:
            with self._reported():
                self.checkpointer.close()

    def _wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            with self._reported():
                pending.result()

    def _restore_latest(self, progress: Progress) -> None:
        for step in reversed(cluster.from_leader(saved_steps(self.folder))):
            try:
                self._restore(progress, step)
            except DamagedError as error:
                aside = self.folder.parent / "damaged-checkpoints" / str(step)
                log.warning(f"{error} It is moved to {aside}, and the run goes back to what it had before.")
                self._set_aside(step, aside)
            else:
                log.info(f"Resuming after step {step}.")
                return

    def _restore(self, progress: Progress, step: int) -> None:
        path = self.folder / str(step)
        require(path.exists(), f"{path} is missing on this host. All hosts must share the folder.")
        if metadata := _metadata(path):
            self.base_checksum = base_checksum(progress.base)
            require(metadata["base"] == self.base_checksum, f"{path} was trained on other base weights.")
            trees = _load(path, {"adapter": progress.adapter, "optimizer": progress.optimizer}, metadata)
            progress.optimizer, progress.notes = trees["optimizer"], metadata["notes"]
        else:
            moments = {name: optax.tree.get(progress.optimizer, name) for name in ("mu", "nu")}
            trees = _load(path, {"adapter": progress.adapter} | moments, metadata)
            count = optax.tree.get(progress.optimizer, "count") + step
            progress.optimizer = optax.tree.set(progress.optimizer, count=count, mu=trees["mu"], nu=trees["nu"])
            progress.notes = {"kept": [[step, None]]}
        progress.adapter, progress.step = trees["adapter"], step

    def _set_aside(self, step: int, aside: epath.Path) -> None:
        with cluster.together():
            if cluster.is_leader() and (self.folder / str(step)).exists():
                aside.rmtree(missing_ok=True)
                aside.parent.mkdir(exist_ok=True)
                (self.folder / str(step)).rename(aside)

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise UserError(
                f"Could not save to {self.folder}; earlier checkpoints are whole. {_cause(error)}"
            ) from None


def _saved_leaves(tree: Tree) -> dict[str, Any]:
    """Orbax refuses an empty array."""
    return {path: leaf for path, leaf in by_path(tree).items() if leaf.size}


def _with_checksums(trees: dict[str, Tree], metadata: dict[str, Any]) -> dict[str, Any]:
    metadata = metadata | {
        "shapes": {name: _shapes(tree) for name, tree in trees.items()},
        "checksums": {name: checksum(tree) for name, tree in trees.items()},
    }
    return metadata | {"digest": digest(metadata)}


def _shapes(flat: dict[str, Any]) -> str:
    return digest({path: leaf.shape for path, leaf in flat.items()})


def _metadata(path: epath.Path) -> dict[str, Any]:
    if (path / "mu").exists():
        return {}
    with _reading(path):
        # Orbax's own reader would also open every array, which takes most of a second.
        metadata = json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]
        if metadata.pop("digest") != digest(metadata):
            raise ValueError("its metadata differ from their checksum")
    return metadata


def _load(path: epath.Path, like: dict[str, Tree], metadata: dict[str, Any]) -> dict[str, Tree]:
    wanted = {name: _saved_leaves(tree) for name, tree in like.items()}
    for name in wanted if metadata else ():
        require(metadata["shapes"][name] == _shapes(wanted[name]), f"{path} holds another kind of {name}.")
    # Format 1 also has leaves that are now computed from the base.
    partly = ocp.Context()
    partly.pytree.loading.partial_load = True
    with _reading(path), partly:
        loaded = ocp.load_checkpointables(path, {name: flat for name, flat in wanted.items() if flat})
        for name, flat in loaded.items():
            if metadata and checksum(flat) != metadata["checksums"][name]:
                raise ValueError(f"its {name} differs from its checksum")
            if not metadata and not all(jax.numpy.isfinite(leaf).all() for leaf in flat.values()):
                raise ValueError(f"its {name} is not finite")

    def restored(name: str, at: str, leaf: Any) -> Any:
        return jax.device_put(loaded[name][at], leaf.sharding) if leaf.size else leaf  # A key comes in another layout.

    return {name: map_by_path(functools.partial(restored, name), tree) for name, tree in like.items()}


@contextlib.contextmanager
def _reading(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, and plain ones too.
        raise DamagedError(f"{path} is damaged ({_cause(error)}).") from None


def _cause(error: Exception) -> str:
    return str(error).partition(" [source locations")[0]

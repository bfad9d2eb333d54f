"""Orbax checkpoints of the adapter and the optimizer. No other file imports Orbax.

A checkpoint is a folder named after its step, with three flat trees keyed by the adapter's paths: `adapter`, and Adam's
`mu` and `nu`. It holds nothing of optax's own structure, which is free to change.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from etils import epath
from orbax.checkpoint import v1 as ocp

from doran_jax.errors import UserError
from doran_jax.training.step import State
from doran_jax.trees import Tree, by_path, map_by_path

KEPT = 2
MOMENTS = ("mu", "nu")


def latest_step(folder: epath.Path) -> int:
    """0 if there is none. Orbax gives a checkpoint its number, or on GCS its commit file, only when it is whole."""
    steps = sorted((int(p.name) for p in folder.iterdir() if p.name.isdigit()), reverse=True) if folder.exists() else []
    return next((step for step in steps if ocp.is_orbax_checkpoint(folder / str(step))), 0)


def set_aside(folder: epath.Path, step: int) -> None:
    """For a checkpoint whose weights gave a non-finite loss, so that the one before it becomes the latest."""
    if (folder / str(step)).exists():
        aside = folder.parent / "diverged-checkpoint"
        aside.rmtree(missing_ok=True)
        (folder / str(step)).rename(aside)


def load_adapter(folder: epath.Path, step: int, like: Tree) -> Tree:
    return _load(folder, step, {"adapter": like})["adapter"]


def load_state(folder: epath.Path, step: int, like: State) -> State:
    """Onto the shardings of `like`, whatever mesh saved it."""
    trees = _load(folder, step, _trees(like))
    count = optax.tree.get(like.optimizer, "count")
    count = jax.make_array_from_callback((), count.sharding, lambda _: np.asarray(step, count.dtype))
    return State(trees.pop("adapter"), optax.tree.set(like.optimizer, count=count, **trees))


class Saver:
    """Saves in the background. A failed save is raised by the next call, or on leaving the `with` block."""

    def __init__(self, folder: epath.Path) -> None:
        self.folder, self.pending = folder, None
        self.checkpointer = ocp.training.Checkpointer(
            folder,
            preservation_policy=ocp.training.preservation_policies.LatestN(KEPT),
            cleanup_tmp_directories=True,
        )

    def save(self, step: int, state: State) -> None:
        self.wait()
        trees = {name: by_path(tree) for name, tree in _trees(state).items()}
        with self._reported():
            self.pending = self.checkpointer.save_checkpointables_async(step, trees, force=True)

    def wait(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            with self._reported():
                pending.result()

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, *_: Any) -> None:
        self.wait()
        with self._reported():
            self.checkpointer.close()

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            reason = str(error).partition(" [source locations")[0]
            raise UserError(f"Could not save to {self.folder}; earlier checkpoints are whole. {reason}") from None


def _trees(state: State) -> dict[str, Tree]:
    return {"adapter": state.adapter} | {name: optax.tree.get(state.optimizer, name) for name in MOMENTS}


def _load(folder: epath.Path, step: int, like: dict[str, Tree]) -> dict[str, Tree]:
    try:
        flat = ocp.load_checkpointables(folder / str(step), {name: by_path(tree) for name, tree in like.items()})
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{folder / str(step)} is damaged; remove it to use the one before. {error}") from None
    return {name: map_by_path(lambda path, _, own=flat[name]: own[path], tree) for name, tree in like.items()}

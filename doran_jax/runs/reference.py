"""The model that preference tuning is measured against: the base, with the adapter that the run started from."""

from collections.abc import Callable

import jax

from doran_jax.adapters import transform
from doran_jax.runs.folder import RunFolder
from doran_jax.runs.layout import Layout
from doran_jax.tasks.task import REFERENCE
from doran_jax.training import checkpoints, cluster
from doran_jax.trees import Tree


def save_start(folder: RunFolder, start: Callable[[], Tree], resumes: bool) -> None:
    """The run keeps its own copy of an `--init-from` adapter, which may be deleted or trained further."""
    if not (resumes and cluster.from_leader(folder.reference.exists())):
        checkpoints.save_adapter(folder.reference, start())


def with_reference(params: Tree, base: Tree, layout: Layout, folder: RunFolder | None) -> Tree:
    """Both models share the base's arrays."""
    config = layout.task.config
    if not layout.task.has_reference:
        return params
    if not (folder and config.init_from):
        return params | {REFERENCE: base}
    adapter = checkpoints.load_adapter(folder.reference, layout.placed(layout.adapter))
    with jax.set_mesh(layout.devices):
        return params | {REFERENCE: transform.attach(base, adapter, config.adapter)}

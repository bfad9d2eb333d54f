"""The model that preference tuning is measured against: the base, with the adapter that the run started from."""

import jax

from doran_jax.adapters import transform
from doran_jax.runs.folder import RunFolder
from doran_jax.runs.layout import Layout
from doran_jax.tasks.task import REFERENCE
from doran_jax.training import checkpoints
from doran_jax.trees import Tree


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

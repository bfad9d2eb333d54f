"""What each adapted kernel looks like at one moment of training."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
from etils import epath
from jaxtyping import Array

from doran_jax.adapters import magnitude, transform
from doran_jax.adapters.norm import norms_of, squared_column_norms
from doran_jax.config import AdapterConfig
from doran_jax.mesh import replicate
from doran_jax.structs import LowRankKernel
from doran_jax.training import cluster
from doran_jax.training.hooks import Progress
from doran_jax.training.metrics import Journal
from doran_jax.trees import Tree, by_path, parent

RECORDS = 50
LEAST_INTERVAL = 10


class AdapterStats:
    """Writes `layer_statistics` to a JSON Lines file, at step 0 and up to 100 others."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def running(self, progress: Progress) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if cluster.is_leader():
                self.journal = stack.enter_context(contextlib.closing(Journal(self.path, progress.step)))
                progress.before_save.append(self.journal.persist)
            if not progress.step:
                self(progress)
            yield

    def __call__(self, progress: Progress) -> None:
        if progress.step % max(progress.steps // RECORDS, LEAST_INTERVAL) == 0 or progress.is_last:
            measured = layer_statistics(progress.base, progress.adapter, progress.config)
            if measured and cluster.is_leader():
                self.journal.add({"step": progress.step, "kernels": measured})


def layer_statistics(base: Tree, adapter: Tree, config: AdapterConfig) -> dict[str, dict[str, float]]:
    """For each low-rank kernel: its column norms, and its tau and gains if the method has them."""
    weights = by_path(base)
    leaves = adapter.get("kernels", {})
    measured = {
        parent(path): _measure(replace(kernel, w=weights[path]), leaves.get(parent(path), {}), config)
        for path, kernel in transform.emit(weights, adapter, config).items()
        if isinstance(kernel, LowRankKernel)
    }
    return jax.tree.map(float, jax.device_get(measured))


@functools.partial(jax.jit, static_argnums=2)
def _measure(kernel: LowRankKernel, leaves: Tree, config: AdapterConfig) -> dict[str, Array]:
    norms = norms_of(kernel)
    measured = {"least_norm": norms.min(), "mean_norm": norms.mean()}
    if kernel.gain is not None:
        measured |= {"least_gain": kernel.gain.min(), "mean_gain": kernel.gain.mean(), "most_gain": kernel.gain.max()}
        measured["tau"] = jnp.asarray(magnitude.tau_of(leaves, squared_column_norms(kernel.w), config))
    return replicate(measured)

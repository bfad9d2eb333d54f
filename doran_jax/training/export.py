"""`doran export`: a run as a PEFT adapter or a merged model. Both read the base one tensor at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.adapters import low_rank, transform
from doran_jax.files import new_folder
from doran_jax.hub import merged, peft
from doran_jax.hub.pretrained import StoredWeights
from doran_jax.structs import LowRankKernel
from doran_jax.training.runs import Run
from doran_jax.trees import parent


def export(run: Run, kind: str, out: str, dtype: str | None = None) -> None:
    """A merged model has `dtype`, or else its base checkpoint's. A PEFT adapter is float32."""
    pretrained = run.task.pretrained
    weights = StoredWeights(pretrained)
    with new_folder(out) as folder:
        changes = transform.emit(weights, jax.device_get(run.adapter), run.adapter_config)
        settings = run.task.export_extras(folder)
        if kind == "peft":
            _write_peft(folder, run, weights, changes)
        else:
            merged.write_model(folder, pretrained, _merged(weights, changes, dtype), settings)


def _write_peft(folder: Path, run: Run, weights: StoredWeights, changes: dict[str, Any]) -> None:
    factors = {}
    for path, kernel in changes.items():
        magnitude = jax.device_get(low_rank.dora_magnitude(kernel.replace(w=weights[path])))
        factors[parent(path)] = peft.Factors(kernel.a, kernel.b / run.adapter_config.scale, magnitude)
    peft.write_adapter(folder, run.task.pretrained, factors, run.adapter_config)


def _merged(weights: StoredWeights, changes: dict[str, Any], dtype: str | None) -> Iterator[tuple[str, Array]]:
    for path, stored in weights.items():
        value = changes.get(path, stored)
        if isinstance(value, LowRankKernel):
            value = transform.merge(changes[path].replace(w=stored.astype(jnp.float32)))
        yield path, value.astype(dtype or stored.dtype)

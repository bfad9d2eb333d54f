"""`doran export`: a run as a PEFT adapter or a merged model. Both read the base one tensor at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from doran_jax.adapters import low_rank, transform
from doran_jax.errors import require
from doran_jax.files import new_folder
from doran_jax.hub import merged, peft
from doran_jax.hub.pretrained import StoredWeights
from doran_jax.runs.loading import Run
from doran_jax.structs import LowRankKernel, ParallelAdapter, PrefixKV
from doran_jax.trees import parent

NO_EXACT_EXPORT = {
    PrefixKV: "its extra keys and values fold into no weight, and PEFT's prefixes are placed differently",
    ParallelAdapter: "its bottleneck is not linear, so it folds into no weight, and PEFT has no such layer",
}


def export(run: Run, kind: str, out: str, dtype: str | None = None) -> None:
    """A merged model has `dtype`, or else its base checkpoint's. A PEFT adapter is float32."""
    weights = StoredWeights(run.task.pretrained)
    with new_folder(out) as folder:
        changes = transform.emit(weights, jax.device_get(run.adapter), run.adapter_config)
        for change in changes.values():
            reason = NO_EXACT_EXPORT.get(type(change))
            require(not reason, f"A {run.adapter_config.method} run has no exact export: {reason}.")
        settings = run.task.export_extras(folder)
        if kind == "peft":
            _write_peft(folder, run, weights, changes)
        else:
            dtype = dtype or run.task.pretrained.stored_dtype()
            merged.write_weights(folder, run.task.pretrained, _merged(run, weights, changes, dtype))
            settings |= run.task.merged_settings() | {"dtype": dtype, "torch_dtype": dtype}
        if settings:
            merged.write_config(folder, run.task.pretrained, settings)


def _write_peft(folder: Path, run: Run, weights: StoredWeights, changes: dict[str, Any]) -> None:
    factors, head = {}, {path: changes.pop(path) for path in run.task.pretrained.family.head}
    for path, kernel in changes.items():
        require(isinstance(kernel, LowRankKernel), "This run trained whole weights, so use --format merged.")
        magnitude = jax.device_get(low_rank.dora_magnitude(kernel.replace(w=weights[path])))
        factors[parent(path)] = peft.Factors(kernel.a, kernel.b / run.adapter_config.scale, magnitude)
    peft.write_adapter(folder, run.task.pretrained, peft.Adapter(factors, head, run.adapter_config))


def _merged(run: Run, weights: StoredWeights, changes: dict[str, Any], dtype: str) -> Iterator[tuple[str, Array]]:
    for path in dict.fromkeys([*weights, *changes]):
        value = changes[path] if path in changes else weights[path]
        if isinstance(value, LowRankKernel):
            value = transform.merge(changes[path].replace(w=weights[path].astype(jnp.float32)))
        yield path, run.task.merged_weight(path, value).astype(dtype)

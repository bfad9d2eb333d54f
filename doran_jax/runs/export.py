"""`doran export`: a run as a PEFT adapter or a merged model. Both read the base one tensor at a time."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from doran_jax.adapters import low_rank, transform
from doran_jax.adapters.norm import squared_column_norms
from doran_jax.errors import require
from doran_jax.files import new_folder, write_text
from doran_jax.hub import merged, peft
from doran_jax.hub.factors import Factors
from doran_jax.hub.pretrained import StoredWeights
from doran_jax.runs.card import model_card
from doran_jax.runs.loading import Run
from doran_jax.structs import LowRankKernel, ParallelAdapter, PrefixKV
from doran_jax.trees import parent

log = logging.getLogger(__name__)
MOST_ROUNDING_ERROR = 0.1
"""As a share of the update's norm."""
NO_EXACT_EXPORT = {
    PrefixKV: "its extra keys and values fold into no weight, and PEFT's prefixes are placed differently",
    ParallelAdapter: "its bottleneck is not linear, so it folds into no weight, and PEFT has no such layer",
}


def export(run: Run, kind: str, out: str, dtype: str | None = None) -> None:
    """A PEFT adapter is float32. A merged model has `dtype`, or else its base's if that keeps the update."""
    weights = StoredWeights(run.task.pretrained, run.task.config.dtype)
    with new_folder(out) as folder:
        changes = transform.emit(weights, jax.device_get(run.adapter), run.adapter_config)
        for change in changes.values():
            reason = NO_EXACT_EXPORT.get(type(change))
            require(not reason, f"A {run.adapter_config.method} run has no exact export: {reason}.")
        settings = {**run.task.export_extras(folder), **run.task.pretrained.family.export_settings}
        if kind == "peft":
            _write_peft(folder, run, weights, changes)
        else:
            narrow = dtype or run.task.pretrained.stored_dtype()
            error = _rounding_error(weights, changes, narrow)
            if error > MOST_ROUNDING_ERROR:
                outcome = "as asked" if dtype else "so the model is written in float32"
                log.warning(f"Rounding to {narrow} changes the update by {error:.0%} of its size, {outcome}.")
            dtype = dtype or ("float32" if error > MOST_ROUNDING_ERROR else narrow)
            if dtype == "float32":
                settings[merged.NEEDS_FLOAT32] = _rounding_error(weights, changes, "bfloat16") > MOST_ROUNDING_ERROR
            merged.write_weights(folder, run.task.pretrained, _merged(run, weights, changes, dtype))
            settings |= run.task.merged_settings() | {"dtype": dtype, "torch_dtype": dtype, "quantization_config": None}
        if settings:
            merged.write_config(folder, run.task.pretrained, settings)
        write_text(folder / "README.md", model_card(run, kind))


def _write_peft(folder: Path, run: Run, weights: StoredWeights, changes: dict[str, Any]) -> None:
    factors = {}
    head = {path: changes.pop(path) for path in run.task.pretrained.family.head}
    token_rows = jax.device_get(run.adapter.get("token_rows", {}))
    for path, kernel in changes.items():
        if path in token_rows:
            continue
        require(isinstance(kernel, LowRankKernel), "This run trained whole weights, so use --format merged.")
        magnitude = jax.device_get(low_rank.dora_magnitude(kernel.replace(w=weights[path])))
        factors[parent(path)] = Factors(kernel.a, kernel.b / run.adapter_config.scale, magnitude)
    adapter = peft.Adapter(factors, head, token_rows, run.adapter_config)
    peft.write_adapter(
        folder, run.task.pretrained, adapter, lambda module: np.sqrt(squared_column_norms(weights[f"{module}/kernel"]))
    )


def _merged(run: Run, weights: StoredWeights, changes: dict[str, Any], dtype: str) -> Iterator[tuple[str, Array]]:
    for path in dict.fromkeys([*weights, *changes]):
        value = _trained(weights, path, changes[path]) if path in changes else weights[path]
        yield path, run.task.merged_weight(path, value).astype(dtype)


def _trained(weights: StoredWeights, path: str, change: Any) -> Array:
    """In float32."""
    if isinstance(change, transform.WRAPPERS):
        return transform.merge(dataclasses.replace(change, w=weights[path].astype(jnp.float32)))
    return jnp.asarray(change)


def _rounding_error(weights: StoredWeights, changes: dict[str, Any], dtype: str) -> float:
    """What rounding the trained weights to `dtype` would do to their difference from the base, over its norm."""
    squares = np.zeros(2)
    for path in changes.keys() & set(weights) if dtype != "float32" else ():
        trained = _trained(weights, path, changes[path])
        squares += np.asarray(_squared_error_and_update(trained, trained.astype(dtype), weights[path]))
    return math.sqrt(squares[0] / squares[1]) if squares[1] else 0.0


@jax.jit
def _squared_error_and_update(trained: Array, rounded: Array, base: Array) -> Array:
    return jnp.stack([jnp.square(rounded - trained).sum(), jnp.square(trained - base).sum()])

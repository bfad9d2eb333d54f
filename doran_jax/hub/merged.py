"""Writing a model that transformers loads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Array

from doran_jax.files import write_json
from doran_jax.hub.pretrained import Pretrained, is_flipped
from doran_jax.hub.tensors import write_tensors

SHARD_BYTES = 2 * 2**30
NEEDS_FLOAT32 = "doran_needs_float32"
"""In a merged model's config.json: true if bfloat16 would lose much of what it was trained to do."""


def write_weights(folder: Path, pretrained: Pretrained, parameters: Iterable[tuple[str, Array]]) -> None:
    """Streams `(path, array)` pairs into shards, holding one shard at a time."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        write_tensors(folder / f"{len(shards)}.partial", pending)
        shards.append(list(pending))
        pending.clear()

    for path, array in parameters:
        if pending and sum(tensor.nbytes for tensor in pending.values()) + array.nbytes > SHARD_BYTES:
            flush()
        pending[pretrained.family.stored_name(path)] = np.ascontiguousarray(array.T if is_flipped(path) else array)
        total += array.nbytes
    flush()

    names = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    if len(shards) == 1:
        names = ["model.safetensors"]
    else:
        weight_map = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map}
        )
    for index, name in enumerate(names):
        (folder / f"{index}.partial").rename(folder / name)


def write_config(folder: Path, pretrained: Pretrained, settings: dict[str, Any]) -> None:
    """The base's config.json with `settings`, of which None removes one."""
    stale = ("auto_map", "_name_or_path", "num_labels", "problem_type", NEEDS_FLOAT32)
    config = {key: value for key, value in pretrained.config.items() if key not in stale} | settings
    write_json(folder / "config.json", {k: v for k, v in config.items() if k not in settings or v is not None})

"""Writing a model that transformers loads."""

from collections.abc import Iterable, Iterator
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

    for name, array in _stored(pretrained, parameters):
        if pending and sum(tensor.nbytes for tensor in pending.values()) + array.nbytes > SHARD_BYTES:
            flush()
        pending[name] = np.ascontiguousarray(array)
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


def _stored(pretrained: Pretrained, parameters: Iterable[tuple[str, Array]]) -> Iterator[tuple[str, np.ndarray]]:
    """By their names in a checkpoint, with a fused tensor's parts joined."""
    family = pretrained.family
    waiting: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    for path, value in parameters:
        name = pretrained.names[path] if family.is_multimodal else family.stored_name(path)
        array = np.asarray(value).T if is_flipped(path) else np.asarray(value)
        if path not in pretrained.rows:
            yield name, array
            continue
        waiting.setdefault(name, []).append((pretrained.rows[path], array))
        if sum(len(rows) for rows, _ in waiting[name]) == pretrained.fused_size(path):
            order, joined = map(np.concatenate, zip(*waiting.pop(name), strict=True))
            yield name, joined[np.argsort(order)]
    if family.is_multimodal:
        others = pretrained.tensors.shapes.keys() - set(pretrained.names.values())
        yield from ((name, pretrained.tensors.read(name)) for name in sorted(others))


def write_config(folder: Path, pretrained: Pretrained, settings: dict[str, Any]) -> None:
    """The base's config.json with `settings`, of which None removes one."""
    stale = ("auto_map", "_name_or_path", "num_labels", "problem_type", NEEDS_FLOAT32)
    config = {key: value for key, value in pretrained.config.items() if key not in stale} | settings
    write_json(folder / "config.json", {k: v for k, v in config.items() if k not in settings or v is not None})

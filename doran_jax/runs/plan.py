"""`doran plan`: what a run would train and how much memory it would take, without loading weights."""

import dataclasses
import math
from collections import Counter
from typing import Any

import jax

from doran_jax.adapters.masking import trainable
from doran_jax.config import Config
from doran_jax.data.text.sources import needs_download
from doran_jax.ops.capacity import GIB
from doran_jax.runs.batching import row_shapes, total_steps
from doran_jax.runs.layout import Layout
from doran_jax.tasks.registry import make_task
from doran_jax.training.microbatch import peak_bytes

GROUPS = {
    "a": "low-rank factors",
    "b": "low-rank factors",
    "m": "magnitudes",
    "log_tau": "tau",
    **dict.fromkeys(("a_embedding", "w1a", "w2a"), "hypernetworks for A"),
    **dict.fromkeys(("b_embedding", "w1b", "w2b"), "hypernetworks for B"),
}
"""By leaf name. Any other leaf is grouped under its section of the adapter."""


def plan(config: Config) -> dict[str, Any]:
    """The mesh is the one in `config` if that is not a part of the devices present."""
    task = make_task(config)
    asked = math.prod(size or 1 for size in dataclasses.astuple(config.mesh))
    exact = jax.device_count() % asked or all(dataclasses.astuple(config.mesh))
    layout = Layout(task, asked if exact else None)
    data = task.training_data() if config.data.train and not needs_download(config.data.train) else None
    micros = [layout.micro_batch(part) for part in (data.length_classes() if data else [None])]
    micro = max(micros, key=lambda micro: peak_bytes(micro, layout.memory))
    groups: Counter[str] = Counter()
    for path, leaf in trainable(layout.state.adapter).items():
        groups[GROUPS.get(path.rpartition("/")[2], path.partition("/")[0])] += leaf.size
    memory = layout.memory.estimate(micro.rows, micro.length, micro.remat)
    figures = {
        "base_parameters": layout.parameter_counts["base"],
        "trainable_parameters": groups.total(),
        "trainable_share": groups.total() / layout.parameter_counts["all"],
        "groups": dict(groups),
        "mesh": dict(layout.mesh.shape),
        "micro_batch": dataclasses.asdict(micro),
        "bytes_per_device": sum(memory.values()),
        "memory": memory,
        "device_bytes": layout.capacity,
    }
    if data:
        preview = data.preview(layout.sample_batches(data), row_shapes(micros))
        figures |= {"steps": total_steps(task, data), "data": preview}
    return figures


def describe(figures: dict[str, Any]) -> str:
    micro, trained = figures["micro_batch"], figures["trainable_parameters"]
    lines = [
        f"Base model: {figures['base_parameters']:,} parameters",
        f"Trainable: {trained:,} ({figures['trainable_share']:.3%} of all)",
        *(f"  {group:<22}{count:>14,}{count / trained:>8.1%}" for group, count in figures["groups"].items()),
        "Mesh: " + ", ".join(f"{axis} {size}" for axis, size in figures["mesh"].items()),
        f"Micro-batch per device: {micro['rows']} x {micro['length']} tokens" + ", rematerialised" * micro["remat"],
        f"Memory per device: about {figures['bytes_per_device'] / GIB:.2f} of {figures['device_bytes'] / GIB:.2f} GiB",
        *(f"  {purpose:<22}{size / GIB:>10.2f} GiB" for purpose, size in figures["memory"].items()),
    ]
    if "data" not in figures:
        return "\n".join([*lines, "No data is at hand, so this is for the longest rows allowed."])
    data = dict(figures["data"])
    example = data.pop("example", None)
    lines += [f"Data, for {figures['steps']:,} steps:"]
    lines += [f"  {name.replace('_', ' '):<22}{round(value, 2):>14,}" for name, value in data.items()]
    return "\n".join(lines + (["First example, with the loss on ⟦these parts⟧:", example] if example else []))

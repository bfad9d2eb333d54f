"""`doran plan`: what a run would train and how much memory it would take, without loading weights."""

import dataclasses
import math
from collections import Counter
from typing import Any

from doran_jax.adapters.masking import trainable
from doran_jax.config import Config
from doran_jax.data.text.sources import needs_download
from doran_jax.ops import backend
from doran_jax.ops.capacity import GIB, Hardware
from doran_jax.runs import advice, messages, warm_start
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


def plan(config: Config, device: str | None = None, devices: int | None = None) -> dict[str, Any]:
    """For the devices present, or for `devices` of the kind `device`. The mesh flags may also ask for more."""
    task = make_task(warm_start.inherit(config))
    axes = dataclasses.astuple(config.mesh)
    asked = math.prod(size or 1 for size in axes)
    if device:
        hardware = Hardware.named(device, devices or asked, config.compute)
    else:
        hardware = Hardware.present(config.compute)
        if devices or hardware.devices % asked or all(axes):
            hardware = hardware._replace(devices=devices or asked, linked=devices or asked)
    with backend.use(hardware.backend):
        return _figures(Layout(task, hardware))


def _figures(layout: Layout) -> dict[str, Any]:
    task, source = layout.task, layout.task.config.data.train
    data = task.training_data() if source and not needs_download(source) else None
    micros = [layout.micro_batch(part) for part in (data.length_classes() if data else [None])]
    micro = max(micros, key=lambda micro: peak_bytes(micro, layout.memory))
    groups: Counter[str] = Counter()
    for path, leaf in trainable(layout.adapter).items():
        groups[GROUPS.get(path.rpartition("/")[2], path.partition("/")[0])] += leaf.size
    memory = layout.memory.estimate(micro.rows, micro.length, micro.remat, micro.attention)
    longest = micros[-1].length
    evaluation = advice.evaluation_bytes(layout, longest)
    too_large = [name for name, size in evaluation.items() if size > layout.capacity]
    training_fits = sum(memory.values()) <= layout.capacity
    fits = training_fits and not too_large
    fault = (
        f"Training fits, but {' and '.join(too_large)} at this length would not."
        if training_fits
        else "It does not fit."
    )
    figures = {
        "base_parameters": layout.parameter_counts["base"],
        "trainable_parameters": groups.total(),
        "trainable_share": groups.total() / layout.parameter_counts["all"],
        "groups": dict(groups),
        "device": layout.hardware.kind,
        "mesh": dict(layout.mesh.shape),
        "micro_batch": dataclasses.asdict(micro),
        "micro_batches": list(map(dataclasses.asdict, micros)),
        "bytes_per_device": sum(memory.values()),
        "memory": memory,
        "evaluation_bytes": evaluation,
        "device_bytes": layout.capacity,
        "fits": fits,
        "verdict": "It fits." if fits else f"{fault} {advice.cheapest_change(layout, longest)}",
        "notes": [*(task.data_notes() if data else []), *advice.idle_devices(layout, data, micros[0])],
    }
    if data:
        preview = data.preview(layout.sample_batches(data), row_shapes(micros))
        figures |= {"steps": total_steps(task, data), "schedule": messages.schedule(task, data), "data": preview}
    return figures


def describe(figures: dict[str, Any]) -> str:
    trained, mesh = figures["trainable_parameters"], figures["mesh"]
    lines = [
        f"Base model: {figures['base_parameters']:,} parameters",
        f"Trainable: {trained:,} ({figures['trainable_share']:.3%} of all)",
        *(f"  {group:<22}{count:>14,}{count / trained:>8.1%}" for group, count in figures["groups"].items()),
        f"Devices: {math.prod(mesh.values())} x {figures['device']}",
        "Mesh: " + ", ".join(f"{axis} {size}" for axis, size in mesh.items()),
        *(
            f"Micro-batch per device: {micro['rows']} x {micro['length']} tokens" + ", rematerialised" * micro["remat"]
            for micro in figures["micro_batches"]
        ),
        f"Memory per device: about {figures['bytes_per_device'] / GIB:.2f} of {figures['device_bytes'] / GIB:.2f} GiB",
        *(f"  {purpose:<22}{size / GIB:>10.2f} GiB" for purpose, size in figures["memory"].items()),
        "In evaluation:",
        *(f"  {purpose:<22}{size / GIB:>10.2f} GiB" for purpose, size in figures["evaluation_bytes"].items()),
    ]
    return "\n".join([*lines, *_describe_data(figures), *figures["notes"], figures["verdict"]])


def _describe_data(figures: dict[str, Any]) -> list[str]:
    if "data" not in figures:
        return ["No data is at hand, so this is for the longest rows allowed."]
    data = dict(figures["data"])
    example = data.pop("example", None)
    lines = [f"Data, for {figures['schedule']}:"]
    lines += [f"  {name.replace('_', ' '):<22}{round(value, 2):>14,}" for name, value in data.items()]
    return lines + (["First example, with the loss on ⟦these parts⟧:", example] if example else [])

"""What evaluation needs, and what to change when a run does not fit its devices or leaves them idle."""

import copy
import functools
import math
import statistics
from collections.abc import Iterator
from typing import Any

from doran_jax.errors import UserError
from doran_jax.models.sampling import Decoding
from doran_jax.ops.capacity import GIB
from doran_jax.runs.layout import Layout
from doran_jax.tasks.generation import prompt_bytes
from doran_jax.tasks.language_evaluation import PUBLISHED_DECODING
from doran_jax.tasks.training_data import TrainingData
from doran_jax.training import microbatch

SHORTEST_ADVISED = 256
MOST_ADVISED_DEVICES = 1024
BUSY_SHARE = 0.75


def evaluation_bytes(layout: Layout, length: int) -> dict[str, int]:
    """A device's memory for rows of `length`. Decoding takes more prompts at once only where there is room."""
    memory, config = layout.memory, layout.task.config
    resident = sum(memory.fixed[purpose] for purpose in ("weights", "adapter", "scratch", "runtime"))
    tokens = layout.hardware.backend.scoring_tokens // (2 if memory.is_text else 1)
    # Validation scores while the optimizer's state is held.
    needs = {"scoring": resident + memory.fixed["optimizer"] + memory.forward(max(tokens // length, 1), length)}
    if memory.is_text:
        decoding = PUBLISHED_DECODING if "published" in config.eval.protocols else Decoding()
        needs["decoding one prompt"] = resident + prompt_bytes(layout.task.model(), length, decoding)
    return needs


def cheapest_change(layout: Layout, length: int, underestimate: float = 1.0) -> str:
    """Advice in words. `underestimate` is the compiler's figure over the estimate, where that is known."""
    needs = functools.partial(_least_bytes, layout, length, max(underestimate, 1))
    fitting = (words for words, change, count in _changes(layout, length) if needs(change, count) <= layout.capacity)
    if words := next(fitting, None):
        advice = f"The cheapest change that fits is {words}."
    else:
        advice = "No single change makes it fit: use a smaller model, or devices with more memory."
    if _can_quantize(layout):
        int8, nf4 = (needs({"quantize": kind}, layout.hardware.devices) / GIB for kind in ("int8", "nf4"))
        advice += f" It would need about {int8:.1f} GiB with --quantize int8, and {nf4:.1f} with --quantize nf4."
    return advice


def _least_bytes(layout: Layout, length: int, underestimate: float, settings: dict[str, Any], devices: int) -> float:
    """A device's memory after a change, with the smallest micro-batch."""
    task = copy.copy(layout.task)
    task.config = task.config.with_settings(settings)
    task.pretrained = copy.copy(task.pretrained)
    task.pretrained.quantization = task.pretrained.stored_quantization or task.config.quantize
    try:
        changed = Layout(task, layout.hardware._replace(devices=devices))
    except UserError:  # The mesh does not divide the model.
        return math.inf
    if "adapter.method" not in settings:
        changed.adapter, changed.emitted = layout.adapter, layout.emitted
    length = settings.get("data.max_length", length)
    smallest = microbatch.choose({length: [1]}, changed.memory, 0, task.config.compute)
    training = microbatch.peak_bytes(smallest, changed.memory) * underestimate
    return max(training, *evaluation_bytes(changed, length).values())


def _can_quantize(layout: Layout) -> bool:
    return layout.task.pretrained.quantization in (None, "int8") and layout.task.config.adapter.method != "full"


def _changes(layout: Layout, length: int) -> Iterator[tuple[str, dict[str, Any], int]]:
    """Each in words, as settings, and its devices. First those that keep the result, and last more hardware."""
    config, devices = layout.task.config, layout.hardware.devices
    if config.compute.rows or config.compute.remat is False:
        yield "to leave out --compute.rows and --compute.remat", {"compute.rows": None, "compute.remat": None}, devices
    for size in range(layout.mesh.shape["fsdp"] + 1, devices + 1):
        if devices % size == 0:
            yield f"--mesh.fsdp {size} as the only mesh flag", _only_fsdp(size), devices
    if config.dtype != "bfloat16":
        yield "--dtype bfloat16", {"dtype": "bfloat16"}, devices
    for kind in ("int8", "nf4") if _can_quantize(layout) else ():
        yield f"--quantize {kind}", {"quantize": kind}, devices
    while layout.memory.is_text and (length := length // 2) >= SHORTEST_ADVISED:
        yield f"--data.max-length {length}", {"data.max_length": length}, devices
    if config.adapter.method == "full":
        yield "--adapter.method lora, or another adapter", {"adapter.method": "lora"}, devices
    for more in (2**power for power in range(devices.bit_length(), MOST_ADVISED_DEVICES.bit_length())):
        yield f"{more} devices, with --mesh.fsdp {more}", _only_fsdp(more), more


def _only_fsdp(size: int) -> dict[str, Any]:
    return {"mesh.data": None, "mesh.fsdp": size, "mesh.tensor": None}


def idle_devices(layout: Layout, data: TrainingData | None, micro: microbatch.MicroBatch) -> list[str]:
    """A sentence, if a step has too few rows for the devices."""
    if micro.shards == 1:
        return []
    counts = layout.row_counts(data.length_classes()[0] if data else None)
    rows = statistics.mean(counts[min(counts, key=lambda length: abs(length - micro.length))])
    if rows >= BUSY_SHARE * micro.shards:
        return []
    enough = math.ceil(layout.task.config.examples_per_step * micro.shards / rows)
    return [
        f"A step fills about {rows:.0f} of the {micro.shards} rows that the devices take at once, and the rest is "
        f"padding. --batch-size {enough} would fill them."
    ]

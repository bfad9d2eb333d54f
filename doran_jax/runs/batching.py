"""A task's data and loss in the form that `fit` takes."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from doran_jax.adapters import transform
from doran_jax.config import Config
from doran_jax.data.order import Batch, batch_indices, steps_per_epoch
from doran_jax.errors import UserError
from doran_jax.ops import allocator
from doran_jax.ops.attention_trial import beats_portable
from doran_jax.ops.capacity import GIB
from doran_jax.runs import advice
from doran_jax.runs.layout import Layout
from doran_jax.runs.reference import with_reference
from doran_jax.tasks.task import Task
from doran_jax.tasks.training_data import MicroRows, RowShape, TrainingData, TrainingLoss
from doran_jax.training import cluster
from doran_jax.training.microbatch import MicroBatch, peak_bytes
from doran_jax.training.step import trace_micro_step
from doran_jax.trees import Tree

log = logging.getLogger(__name__)


def total_steps(task: Task, data: TrainingData) -> int:
    config = task.config
    epochs = (config.epochs or 1) / config.data.fraction
    return config.steps or math.ceil(round(epochs * steps_per_epoch(len(data), config.examples_per_step), 6))


def row_shapes(micros: Sequence[MicroBatch]) -> list[RowShape]:
    return [RowShape(micro.length, micro.total_rows, micro.row_multiple) for micro in micros]


def traced_micro_step(layout: Layout, micro: MicroBatch, rows: Tree) -> jax.stages.Traced:
    """The gradient of one micro-batch like `rows`, from shapes alone."""
    task = layout.task
    changes = layout.replicated(layout.emitted) | layout.placed(transform.split_whole(layout.adapter)[1])
    loss = TrainingLoss(task.loss, (task.model(micro.remat, micro.attention),))
    base = layout.placed(layout.base)
    with jax.set_mesh(layout.devices):
        return trace_micro_step(loss, with_reference(base, base, layout, None), changes, MicroRows(rows, 0))


def compiled_bytes(layout: Layout, program: jax.stages.Compiled) -> int:
    """A device's memory while a compiled micro-batch runs: the compiler's figure, and what is held beside it."""
    figures: Any = program.memory_analysis()
    results = figures.output_size_in_bytes - figures.alias_size_in_bytes
    # A reference model is the same arrays, given once more.
    given_twice = layout.task.has_reference and layout.task.config.adapter.method != "full"
    arguments = figures.argument_size_in_bytes - given_twice * layout.memory.fixed["weights"]
    return arguments + figures.temp_size_in_bytes + results + layout.memory.beside_the_program


def _needed_bytes(layout: Layout, data: TrainingData, micro: MicroBatch) -> int:
    """The compiler's figure where the back end asks for it and the weights leave any room, or else the estimate."""
    estimate, trusted = peak_bytes(micro, layout.memory), layout.hardware.backend.trusted_share * layout.capacity
    if estimate <= trusted or sum(layout.memory.fixed.values()) > layout.capacity:
        return estimate
    traced = traced_micro_step(layout, micro, data.blank_rows(row_shapes([micro])[0]))
    try:
        with jax.set_mesh(layout.devices):  # As in training, which then finds this program.
            needed = compiled_bytes(layout, traced.lower().compile())
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        needed = int(1.1 * layout.capacity)  # A TPU's compiler refuses, and gives no figure.
    allocator.release_pages()
    return cluster.largest(math.ceil(needed / cluster.MIB)) * cluster.MIB


def _with_faster_attention(layout: Layout, micro: MicroBatch) -> MicroBatch:
    config, arch = layout.task.config, layout.task.pretrained.arch
    kernel = layout.hardware.backend.fused_attention
    if config.compute.attention or not kernel:
        return micro
    fused = dataclasses.replace(micro, attention=kernel)
    if peak_bytes(fused, layout.memory) > layout.capacity:
        return micro
    tensor = layout.mesh.shape["tensor"]
    keys = micro.length + (config.adapter.r if config.adapter.method == "prefix" else 0)
    q_shape = micro.rows, micro.length, arch.heads // tensor, arch.head_size
    kv_shape = micro.rows, arch.kv_heads // tensor, keys, arch.head_size
    wins = beats_portable(kernel, q_shape, kv_shape, layout.memory.is_text, config.dtype)
    return micro if cluster.largest(not wins) else fused


def _fitting_micro_batch(layout: Layout, data: TrainingData) -> MicroBatch:
    """The estimate's choice, stepped down for as long as it turns out not to fit. Every host must call it."""
    micro = _with_faster_attention(layout, layout.micro_batch(data))
    while (needed := _needed_bytes(layout, data, micro)) > layout.capacity:
        estimate = peak_bytes(micro, layout.memory)
        smaller = layout.micro_batch(data, budget=estimate * layout.capacity / needed)
        if peak_bytes(smaller, layout.memory) < estimate:
            micro = _with_faster_attention(layout, smaller)
        elif micro.attention != smaller.attention:
            micro = smaller
        else:
            raise UserError(
                f"Training needs about {needed / GIB:.1f} GiB on each device, which has {layout.capacity / GIB:.1f}. "
                f"{advice.cheapest_change(layout, micro.length, needed / estimate)} "
                "`doran plan` shows where the memory goes, and --compute.device-memory overrules the device's figure."
            )
    return micro


def _stored_micro_batches(layout: Layout, stored: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Those of an earlier start, unless the overrides or the devices have changed since."""
    if not stored:
        return []
    compute = layout.task.config.compute
    micros = [stored["micro_batch"], *stored.get("longer_micro_batches", [])]
    same_overrides = dataclasses.replace(Config.from_dict(stored["config"]).compute, attention=compute.attention)
    if same_overrides != compute or micros[0]["shards"] != layout.memory.shards:
        return []
    fused = layout.hardware.backend.fused_attention
    return [
        micro | {"attention": compute.attention or (fused if fused and micro.get("attention") == fused else "portable")}
        for micro in micros
    ]


@dataclasses.dataclass(frozen=True)
class Batching:
    layout: Layout
    data: TrainingData
    micros: list[MicroBatch]
    """One for each class of row lengths, shortest first."""

    @classmethod
    def choose(cls, layout: Layout, data: TrainingData, stored: dict[str, Any] | None) -> "Batching":
        """Dropout's masks follow the micro-batches, so a run keeps its own for as long as they fit."""
        micros = [MicroBatch(**fields) for fields in cluster.from_leader(_stored_micro_batches(layout, stored))]
        if not micros or any(_needed_bytes(layout, data, micro) > layout.capacity for micro in micros):
            micros = [_fitting_micro_batch(layout, part) for part in data.length_classes()]
        for note in advice.idle_devices(layout, data, micros[0]):
            log.warning(note)
        return cls(layout, data, micros)

    @property
    def record(self) -> dict[str, Any]:
        first, *longer = map(dataclasses.asdict, self.micros)
        return {"micro_batch": first, "longer_micro_batches": longer}

    @property
    def loss(self) -> TrainingLoss:
        task = self.layout.task
        return TrainingLoss(task.loss, tuple(task.model(micro.remat, micro.attention) for micro in self.micros))

    def __call__(self, step: int) -> Batch:
        config, shapes = self.layout.task.config, row_shapes(self.micros)
        if step == 1:  # It ends on a whole micro-batch, so that the first loss waits for one compilation, not two.
            shapes = [shape._replace(multiple=shape.rows) for shape in shapes]
        indices = batch_indices(len(self.data), config.examples_per_step, config.seed, step)
        return self.data.batch(indices, step, shapes, self._local_shards)

    @property
    def _local_shards(self) -> np.ndarray:
        hosts = np.vectorize(lambda device: device.process_index)(self.layout.devices.devices)
        return (hosts == jax.process_index()).any(-1).reshape(-1)
